"""Which names are worth having: those that are true where the black box's latents fire."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import chain

import torch
from torch import Tensor

from mcbm import progress
from mcbm.annotators.embedding.vocabulary import Phrase
from mcbm.annotators.roles import Namer
from mcbm.concepts import probes
from mcbm.concepts.class_names import ClassNames
from mcbm.concepts.latents import Units
from mcbm.concepts.naming import first_alike
from mcbm.concepts.sampling import training_sample
from mcbm.features.place import Place
from mcbm.grounding.scorer import PhraseScorer
from mcbm.runtime.names import fold
from mcbm.store.stages import stage

_TOP_PHOTOS = 20
_NAMES_PER_LATENT = 24
_LATENT_PHOTOS = 2048
_SHORT = 100  # phrases
_NAMED_FROM = 0.25  # the phrase's chance on the latent's top photos


@dataclass(frozen=True)
class Candidate:
    phrase: Phrase
    places: list[Place]
    """Those that it is read in. An empty list leaves that to its labels."""
    latents: list[int] = field(default_factory=list)
    """Those that proposed it."""
    leads: list[int] = field(default_factory=list)
    """Those whose best name it is."""
    given: bool = False
    """A person asked for it, so it becomes a concept even if its name is not admitted."""


@stage("places", version=2)
def place_quality(latents: Units) -> Tensor:
    """Return how well each of the features' `places` predicts each latent: (places, J)."""
    seen = latents.features
    rows = training_sample(seen.dataset, _LATENT_PHOTOS)
    codes = latents.codes.of_rows(rows)
    return torch.stack([probes.explained(seen.read(rows, place), codes) for place in seen.places])


@stage("names", version=5)
def propose_phrases(
    latents: Units, quality: Tensor, scorer: PhraseScorer, class_names: ClassNames
) -> list[Candidate]:
    """Let each latent propose the phrases that are both usual and raised on its top photos.

    A short vocabulary is worth trying whole.
    """
    progress.say(f"Naming {latents.codes.units} latents.")
    vocabulary, rows = scorer.vocabulary, scorer.rows
    phrases = scorer.possible(vocabulary, class_names)
    places, chances = list(map(scorer.place, phrases)), scorer.chances(phrases)
    candidates = [Candidate(p, [place]) for p, place in zip(phrases, places, strict=True)]
    usual, where = chances.mean(0), [scorer.seen.places.index(Place.of(p.region)) for p in places]
    strengths, tops = latents.codes.of_rows(rows).topk(min(_TOP_PHOTOS, len(rows)), dim=0)
    for j, (strength, top) in enumerate(zip(strengths.T, tops.T, strict=True)):
        chance = strength @ chances[top] / strength.sum().clamp_min(1e-9)
        fit = chance * (chance - usual) * quality[where, j].clamp_min(0.01) ** 2
        fit, order = fit.masked_fill(chance < _NAMED_FROM, 0).sort(descending=True, stable=True)
        for rank, k in enumerate(order[fit > 0][:_NAMES_PER_LATENT].tolist()):
            candidates[k].latents.append(j)
            candidates[k].leads.extend([j] * (rank == 0))
    wanted = [
        candidate for candidate in candidates if candidate.latents or len(vocabulary) <= _SHORT
    ]
    return sorted(wanted, key=lambda candidate: candidate.latents[:1] or [latents.codes.units])


@dataclass(frozen=True)
class Proposed:
    names: list[list[str]]
    """Each latent's, best first."""
    unanswered: dict[str, int]


@stage("names", version=1)
def ask_names(latents: Units, namer: Namer, class_names: ClassNames) -> Proposed:
    """Names that mean the same get the spelling of the first."""
    progress.say(f"Naming {latents.codes.units} latents.")
    # People's own names are refused only if they are a class's.
    forbidden = class_names if namer.concepts is None else class_names.is_class
    names = [
        [proposal.name for proposal in proposals]
        for proposals in namer.propose(latents.examples, forbidden)
    ]
    first = {fold(name): name for name in reversed(list(chain(*names)))}
    texts = list(dict.fromkeys(first[fold(name)] for name in chain(*names)))
    if len(texts) > 1 and (embedded := namer.embed_names(texts)):
        leaders = zip(texts, first_alike(*embedded), strict=True)
        first = {fold(text): texts[leader] for text, leader in leaders}
    merged = [
        list(dict.fromkeys(first[fold(name)] for name in latent_names)) for latent_names in names
    ]
    return Proposed(merged, namer.take_unanswered())


def best_names(candidates: Sequence[Candidate]) -> list[Candidate]:
    """Keep each latent's best name only, for a labeller that is paid by the concept."""
    return sorted(
        (candidate for candidate in candidates if candidate.leads),
        key=lambda candidate: candidate.leads[0],
    )
