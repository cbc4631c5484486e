"""The baselines' stages. Each offers a few settings, and validation photos choose among them."""

from dataclasses import replace

from mcbm import progress
from mcbm.concepts.draft import Draft
from mcbm.errors import McbmError
from mcbm.pipeline.baselines.dn import DiscoverThenName
from mcbm.pipeline.baselines.lf import LabelFree
from mcbm.pipeline.baselines.method import Method
from mcbm.pipeline.baselines.vlg import Grounded
from mcbm.pipeline.finishing import Heads
from mcbm.pipeline.workspace import View, Workspace

_LEAKAGE = (
    "Class-conditioned labels leak the class into its concepts: this model is as accurate with "
    "random words, so its explanations cannot be trusted. Use vlg-ca for a fair comparison."
)


def learn(work: Workspace) -> tuple[View, Draft]:
    settings = work.settings
    method = for_method(work)
    if settings.random_words and not isinstance(method, Grounded):
        raise McbmError("--random-words is for the methods mcbm, vlg and vlg-ca.")
    if settings.method == "vlg":
        progress.warn(_LEAKAGE)
    view = method.view
    heads = Heads(
        work.shared.folder, settings, work.dataset, view.features, view.ids.first, work.replicate
    )
    drafts = [draft for draft in method.drafts() if draft.concepts]
    if not drafts:
        raise McbmError(f"No concept of {settings.method} is left after its filters. Give others.")
    best = max(drafts, key=lambda draft: heads(draft.layer, [settings.ncc])[0].validation_accuracy)
    return view, replace(best, lens=work.lens if view is work.view else None)


def for_method(work: Workspace) -> Method:
    kinds: dict[str, type[Method]] = {
        "lf": LabelFree,
        "dn": DiscoverThenName,
        "vlg": Grounded,
        "vlg-ca": Grounded,
    }
    return kinds[work.settings.method](work)
