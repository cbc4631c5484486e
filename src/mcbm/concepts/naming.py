"""From latents to named concepts: propose, try out, choose and merge."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, replace

import scipy
import torch
from torch import Tensor
from torch.nn import functional

from mcbm import maths, progress
from mcbm.annotators.embedding.annotator import EmbeddingAnnotator
from mcbm.annotators.roles import Namer, Proposal
from mcbm.concepts.class_names import ClassNames
from mcbm.concepts.held_out import HeldOut
from mcbm.concepts.latents import Groups, Latents
from mcbm.concepts.sampling import glimpse
from mcbm.errors import some
from mcbm.features.feature_set import FeatureSet
from mcbm.runtime.errors import McbmError
from mcbm.runtime.names import fold
from mcbm.store.stages import stage

_PASS = 0.65  # ROC-AUC on the trial sample
_NEARLY_AS_GOOD = 0.7  # of the best proposal's fit
_INDISPENSABLE = 1 / 3  # the share of latents, by influence, kept even under a poor name
_TWINS = 0.9  # cosine of two decoder rows


@dataclass(frozen=True)
class Named:
    groups: Groups
    unanswered: dict[str, int]


@stage("fit", version=2)
def has_words(seen: FeatureSet, namer: Namer) -> bool:
    rows = glimpse(seen.dataset)
    return namer.has_words_for(rows, seen.dataset.labels[rows])


@stage("names", version=1)
def name_latents(
    latents: Latents, namer: Namer, checker: EmbeddingAnnotator | None, class_names: ClassNames
) -> Named:
    progress.say(f"Naming {len(latents.sae.bias)} latents.")
    if namer.concepts is not None:  # People's own names are refused only if they are a class's.
        return Named(_name(latents, namer, None, class_names.is_class), {})
    groups = _name(latents, namer, checker, class_names)
    if len(groups) > 1 and (embedded := namer.embed_names(list(groups))):
        groups = merge_alike(groups, *embedded)
    lost = namer.take_unanswered()
    if not groups:
        raise McbmError(
            f"No latent got a name ({some(lost) or 'nothing fits'}). Try another --namer; "
            "if replies are cut off, raise --llm.max-tokens."
        )
    return Named(groups, lost)


def _name(
    latents: Latents,
    namer: Namer,
    checker: EmbeddingAnnotator | None,
    forbidden: Callable[[str], bool],
) -> Groups:
    """Name the latents, which come most influential first. Equal names make one concept."""
    held_out, decoder = HeldOut(latents), latents.sae.decoder
    examples = held_out.examples
    proposals = namer.propose(examples, forbidden)
    if checker is not None:
        passed = _try_out(dict(enumerate(proposals)), checker, held_out)
        failed = [j for j, names in passed.items() if proposals[j] and not names]
        if failed and namer.generative:
            again = [replace(examples[j], rejected=[p.name for p in proposals[j]]) for j in failed]
            second = dict(zip(failed, namer.propose(again, forbidden), strict=True))
            passed |= _try_out(second, checker, held_out)
        needed = max(8, _INDISPENSABLE * len(examples))
        proposals = [
            passed[j] or (names if j < needed else []) for j, names in enumerate(proposals)
        ]
    if dropped := sum(not names for names in proposals):
        progress.say(
            f"{dropped} of {len(examples)} latents got no name that fits, and are dropped."
        )

    leaders = first_alike(functional.normalize(decoder), _TWINS)
    twins = {j: lead for j, lead in enumerate(leaders) if lead != j and _agree(proposals, j, lead)}
    chosen = _choose({j: names for j, names in enumerate(proposals) if names and j not in twins})
    chosen |= {j: chosen[lead] for j, lead in twins.items()}
    groups: Groups = defaultdict(list)
    spelling: dict[str, str] = {}
    for latent, name in sorted(chosen.items()):
        groups[spelling.setdefault(fold(name), name)].append(latent)
    return dict(groups)


def merge_alike(groups: Groups, embeddings: Tensor, threshold: float) -> Groups:
    """Merge concepts whose names' embeddings are closer than the threshold."""
    names = list(groups)
    merged: Groups = defaultdict(list)
    for name, lead in zip(names, first_alike(embeddings, threshold), strict=True):
        merged[names[lead]] += groups[name]
    return dict(merged)


def first_alike(units: Tensor, threshold: float) -> list[int]:
    """Return each unit vector's leader: the first earlier leader that is close, or itself.

    Comparing with leaders only keeps a chain of small steps from joining unlike things.
    """
    leads = torch.zeros(len(units), dtype=torch.bool)
    leaders = []
    for part in maths.chunks(len(units), 512):
        for row, close in enumerate(units[part] @ units.T > threshold, start=part.start):
            alike = (close & leads).nonzero()
            leads[row] = not len(alike)
            leaders.append(int(alike[0]) if len(alike) else row)
    return leaders


def _agree(proposals: list[list[Proposal]], latent: int, other: int) -> bool:
    names = {proposal.name for proposal in proposals[latent]}
    return bool(proposals[other]) and proposals[other][0].name in names


def _try_out(
    proposals: dict[int, list[Proposal]], checker: EmbeddingAnnotator, held_out: HeldOut
) -> dict[int, list[Proposal]]:
    """Keep the proposals that also pick out other photos of their latent."""
    names = sorted({proposal.name for names in proposals.values() for proposal in names})
    if not names:
        return proposals
    scorer, column = checker.scorer(names), {name: i for i, name in enumerate(names)}
    passed = {}
    for latent, offered in proposals.items():
        # What fits the top photos far worse than the best is no name, however it does here.
        offered = [p for p in offered if p.fit >= min(offered[0].fit, offered[0].fit / 2)]
        sample = held_out.trial(latent)
        columns = torch.tensor([column[p.name] for p in offered], dtype=torch.long)
        aucs = sample.aucs(scorer.take(columns)(checker.embeddings[sample.rows])) if offered else []
        passed[latent] = [p for i, p in enumerate(offered) if not aucs or aucs[i] >= _PASS]
    return passed


def _choose(proposals: dict[int, list[Proposal]]) -> dict[int, str]:
    """Give latents different names where one nearly as good is free, and else their best.

    Otherwise every black bird's latent would become "black plumage", and be merged into one.
    """
    chosen = {latent: names[0].name for latent, names in proposals.items()}
    names = sorted({proposal.name for offered in proposals.values() for proposal in offered})
    column = {name: i for i, name in enumerate(names)}
    fits = torch.zeros(len(proposals), len(names)).numpy()
    for row, offered in enumerate(proposals.values()):
        for proposal in offered:
            if proposal.fit >= _NEARLY_AS_GOOD * offered[0].fit > 0:
                fits[row, column[proposal.name]] = proposal.fit
    latents = list(proposals)
    for row, col in zip(*scipy.optimize.linear_sum_assignment(fits, maximize=True), strict=True):
        if fits[row, col] > 0:
            chosen[latents[row]] = names[col]
    return chosen
