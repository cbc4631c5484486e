"""From latents to named concepts: propose, try out, choose and merge."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from itertools import chain

import scipy
import torch
from torch import Tensor
from torch.nn import functional

from mcbm import maths, progress
from mcbm.annotators.held_out import HeldOut
from mcbm.annotators.respondent import Proposal, Respondent
from mcbm.annotators.task import Task
from mcbm.concepts.class_names import ClassNames
from mcbm.concepts.latents import Latents, Looks
from mcbm.concepts.names import Proposed
from mcbm.data.sampling import glimpse
from mcbm.features.feature_set import FeatureSet
from mcbm.recipe import RECIPE
from mcbm.runtime.names import fold
from mcbm.store.stages import stage
from mcbm.words.embedder import Embedder

_Groups = dict[str, list[int]]
"""Each name's latents."""


@stage("fit")
def has_words(seen: FeatureSet, namer: Respondent) -> bool:
    rows = glimpse(seen.dataset)
    return namer.has_words_for(rows, seen.dataset.labels[rows])


def name_patterns(task: Task, namer: Respondent) -> Proposed:
    names, unanswered = task.cached(_several_each)(task.looks, namer, task.class_names)
    candidates = []
    for name in dict.fromkeys(chain(*names)):
        looks = [j for j, suggested in enumerate(names) if name in suggested]
        leads = [j for j in looks if names[j][0] == name]
        candidates.append(replace(task.candidate(name, looks), leads=leads))
    return Proposed(candidates, unanswered)


@stage("names")
def _several_each(
    looks: Looks, namer: Respondent, class_names: ClassNames
) -> tuple[list[list[str]], dict[str, int]]:
    """Return each look's names, best first. Those that mean the same get the first's spelling."""
    progress.say(f"Naming {looks.codes.units} latents.")
    names = [[p.name for p in offered] for offered in namer.suggest(looks.examples, class_names)]
    first = {fold(name): name for name in reversed(list(chain(*names)))}
    texts = list(dict.fromkeys(first[fold(name)] for name in chain(*names)))
    same = dict(zip(map(fold, texts), _merged(texts, namer), strict=True))
    return [
        list(dict.fromkeys(same[fold(n)] for n in row)) for row in names
    ], namer.take_unanswered()


def name_latents(task: Task, namer: Respondent) -> Proposed:
    assert isinstance(task.looks, Latents)
    groups, unanswered = task.cached(_one_each)(task.looks, namer, task.checker, task.class_names)
    return Proposed([task.candidate(*group) for group in groups.items()], unanswered)


@stage("names")
def _one_each(
    latents: Latents, namer: Respondent, checker: Embedder | None, class_names: ClassNames
) -> tuple[_Groups, dict[str, int]]:
    progress.say(f"Naming {len(latents.sae.bias)} latents.")
    groups, merged = _name(latents, namer, checker, class_names), defaultdict[str, list[int]](list)
    for members, name in zip(groups.values(), _merged(list(groups), namer), strict=True):
        merged[name] += members
    return dict(merged), namer.take_unanswered()


def _merged(names: list[str], namer: Respondent) -> list[str]:
    """Replace each name by the first that means the same."""
    embedded = namer.embed_names(names) if len(names) > 1 else None
    return [names[leader] for leader in first_alike(*embedded)] if embedded else names


def _name(
    latents: Latents,
    namer: Respondent,
    checker: Embedder | None,
    forbidden: Callable[[str], bool],
) -> _Groups:
    """Name the latents, which come most influential first. Equal names make one concept."""
    held_out, decoder = HeldOut(latents), latents.sae.decoder
    examples = held_out.examples
    proposals = namer.suggest(examples, forbidden)
    if checker is not None:
        passed = _try_out(dict(enumerate(proposals)), checker, held_out)
        failed = [j for j, names in passed.items() if proposals[j] and not names]
        if failed and namer.embedder is None:  # An image-text model has offered all it has.
            again = [replace(examples[j], rejected=[p.name for p in proposals[j]]) for j in failed]
            second = dict(zip(failed, namer.suggest(again, forbidden), strict=True))
            passed |= _try_out(second, checker, held_out)
        needed = max(8, RECIPE.paper.indispensable * len(examples))
        proposals = [
            passed[j] or (names if j < needed else []) for j, names in enumerate(proposals)
        ]
    if dropped := sum(not names for names in proposals):
        progress.say(
            f"{dropped} of {len(examples)} latents got no name that fits, and are dropped."
        )

    leaders = first_alike(functional.normalize(decoder), RECIPE.paper.twins)
    twins = {j: lead for j, lead in enumerate(leaders) if lead != j and _agree(proposals, j, lead)}
    chosen = _choose({j: names for j, names in enumerate(proposals) if names and j not in twins})
    chosen |= {j: chosen[lead] for j, lead in twins.items()}
    groups: _Groups = defaultdict(list)
    spelling: dict[str, str] = {}
    for latent, name in sorted(chosen.items()):
        groups[spelling.setdefault(fold(name), name)].append(latent)
    return dict(groups)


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
    proposals: dict[int, list[Proposal]], checker: Embedder, held_out: HeldOut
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
        passed[latent] = [
            p for i, p in enumerate(offered) if not aucs or aucs[i] >= RECIPE.paper.passes
        ]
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
            if proposal.fit >= RECIPE.paper.nearly_as_good * offered[0].fit > 0:
                fits[row, column[proposal.name]] = proposal.fit
    latents = list(proposals)
    for row, col in zip(*scipy.optimize.linear_sum_assignment(fits, maximize=True), strict=True):
        if fits[row, col] > 0:
            chosen[latents[row]] = names[col]
    return chosen
