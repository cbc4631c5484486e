"""Which names are worth having: those that are true where the black box's latents fire."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from mcbm import progress
from mcbm.annotators.embedding.vocabulary import Phrase
from mcbm.concepts import probes
from mcbm.concepts.class_names import ClassNames
from mcbm.concepts.latents import Latents
from mcbm.concepts.sampling import training_sample
from mcbm.features.feature_set import FeatureSet
from mcbm.grounding.looks import LookScorer
from mcbm.store.stages import stage

_TOP_PHOTOS = 20
_NAMES_PER_LATENT = 12
_LATENT_PHOTOS = 2048
_NAMED_FROM = 0.25  # the look's chance on the latent's top photos


@dataclass(frozen=True)
class Candidate:
    phrase: Phrase
    regions: list[int | None]
    """Those that it could be true of. None is the whole photo."""
    latents: list[int] = field(default_factory=list)
    """Those that proposed it."""
    leads: list[int] = field(default_factory=list)
    """Those whose best name it is."""
    given: bool = False
    """A person asked for it, so it becomes a concept even if its name is not admitted."""


@stage("places", version=1)
def region_quality(latents: Latents, seen: FeatureSet) -> Tensor:
    """Return how well each region, and last the whole photo, predicts each latent: (R + 1, J)."""
    assert seen.regions is not None
    rows = training_sample(seen.dataset, _LATENT_PHOTOS)
    codes, everywhere = latents.codes.of_rows(rows), [*range(seen.regions.shape[0]), None]
    return torch.stack([probes.explained(probes.inputs(seen, rows, r), codes) for r in everywhere])


@stage("names", version=2)
def propose_looks(
    latents: Latents, quality: Tensor, scorer: LookScorer, class_names: ClassNames
) -> list[Candidate]:
    """Let each latent propose the looks that are both usual and raised on its top photos."""
    seen, rows = scorer.features, scorer.rows
    progress.say(f"Naming {latents.codes.units} latents.")
    looks = scorer.place([p for p in scorer.embedder.vocabulary.phrases if not class_names(p.text)])
    where = torch.tensor([len(quality) - 1 if r is None else r for _, r in looks], dtype=torch.long)
    chances = scorer.chances(looks) * seen.visibility(rows, [r for _, r in looks])
    usual, found = chances.mean(0), dict[Phrase, Candidate]()
    strengths, tops = latents.codes.of_rows(rows).topk(min(_TOP_PHOTOS, len(rows)), dim=0)
    for j, (strength, top) in enumerate(zip(strengths.T, tops.T, strict=True)):
        chance = strength @ chances[top] / strength.sum().clamp_min(1e-9)
        fit = chance * (chance - usual) * quality[where, j].clamp_min(0.01) ** 2
        fit, order = fit.masked_fill(chance < _NAMED_FROM, 0).sort(descending=True, stable=True)
        ranked = dict.fromkeys(looks[k][0] for k in order[fit > 0].tolist())
        for rank, phrase in enumerate(list(ranked)[:_NAMES_PER_LATENT]):
            if phrase not in found:
                found[phrase] = Candidate(phrase, [r for own, r in looks if own == phrase])
            found[phrase].latents.append(j)
            found[phrase].leads.extend([j] * (rank == 0))
    return list(found.values())


def best_names(candidates: Sequence[Candidate]) -> list[Candidate]:
    """Keep each latent's best name only, for a labeller that is paid by the concept."""
    return sorted((own for own in candidates if own.leads), key=lambda own: own.leads[0])
