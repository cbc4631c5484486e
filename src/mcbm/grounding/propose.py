"""Which names are worth having: those that are true where the black box's latents fire."""

import torch
from torch import Tensor

from mcbm import progress
from mcbm.concepts.class_names import ClassNames
from mcbm.concepts.detectors import explained
from mcbm.concepts.latents import Looks
from mcbm.concepts.names import Candidate
from mcbm.data.sampling import training_sample
from mcbm.features.place import Place
from mcbm.grounding.scorer import PhraseScorer
from mcbm.recipe import RECIPE
from mcbm.store.stages import stage

_LATENT_PHOTOS = 2048


@stage("places")
def place_quality(latents: Looks) -> Tensor:
    """Return how well each of the features' `places` predicts each latent: (places, J)."""
    seen = latents.features
    rows = training_sample(seen.dataset, _LATENT_PHOTOS)
    codes = latents.codes.of_rows(rows)
    return torch.stack([explained(seen.read(rows, place), codes) for place in seen.places])


@stage("names")
def propose_phrases(
    latents: Looks, quality: Tensor, scorer: PhraseScorer, class_names: ClassNames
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
    strengths, tops = latents.codes.of_rows(rows).topk(
        min(RECIPE.naming.top_photos, len(rows)), dim=0
    )
    for j, (strength, top) in enumerate(zip(strengths.T, tops.T, strict=True)):
        chance = strength @ chances[top] / strength.sum().clamp_min(1e-9)
        fit = chance * (chance - usual) * quality[where, j].clamp_min(0.01) ** 2
        fit, order = fit.masked_fill(chance < RECIPE.naming.named_from, 0).sort(
            descending=True, stable=True
        )
        for rank, k in enumerate(order[fit > 0][: RECIPE.naming.per_pattern].tolist()):
            candidates[k].latents.append(j)
            candidates[k].leads.extend([j] * (rank == 0))
    wanted = [
        candidate
        for candidate in candidates
        if candidate.latents or len(vocabulary) <= RECIPE.naming.short
    ]
    return sorted(wanted, key=lambda candidate: candidate.latents[:1] or [latents.codes.units])
