"""The two kinds of concept: a detector for each name, and a pattern for each latent."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from mcbm import progress
from mcbm.annotators.embedding.vocabulary import ANYTHING
from mcbm.concepts import probes
from mcbm.concepts.labels import Labels
from mcbm.concepts.latents import Latents
from mcbm.data.text import fold
from mcbm.discovery.codes import Codes
from mcbm.discovery.sae import Sae
from mcbm.features.feature_set import FeatureSet
from mcbm.grounding.costs import costs_of, word_costs
from mcbm.grounding.score import PRESENT, Scored, sharing_inputs
from mcbm.model.concept import Concept, region_title
from mcbm.model.layer import WORD_SOFTNESS, Layer, described
from mcbm.store.records import key
from mcbm.store.stages import stage

_PATTERN_SOFTNESS = 0.25
_TYPICAL_ODDS = 3.0  # the log-odds that a latent is there, where it fires as it usually does


@stage("layer", version=2)
def learn_detectors(seen: FeatureSet, names: list[Scored], keep: Tensor | None) -> Layer:
    """Regress each name's labels on its regions. With those out of sight it is 0, and absent."""
    progress.say("Fitting a concept layer.")
    parts, order = [], []
    for members, first, x, y in sharing_inputs(seen, names):
        kept = slice(None) if keep is None else keep[first.rows]
        weight = probes.regress(x[kept], y[kept], first.ridge, len(first.reads)).weight.T
        known = Labels.of_rows(torch.arange(len(y)), (y > PRESENT).float())
        part = described(probes.summed(seen, first.reads, weight), seen.vectors[first.rows], known)
        costs = word_costs(y, seen, first.rows) if first.everywhere else costs_of(part, seen)
        parts.append(replace(part, costs=costs))
        order += members
    layer = Layer.joined(parts).take(torch.tensor(order).argsort()).standardised(seen.train)
    return replace(layer, softness=torch.full_like(layer.bias, WORD_SOFTNESS))


def named_concept(scored: Scored, admitted: bool, region_names: Sequence[str | None]) -> Concept:
    phrase, (region, *others) = scored.candidate.phrase, scored.reads
    concept = Concept(phrase.text, scored.candidate.latents, admitted=admitted)
    if region is None or others:
        return concept
    if scored.candidate.given:
        return replace(concept, region=region)
    of_region = phrase.thing in ANYTHING or fold(phrase.thing) == fold(region_names[region] or "")
    look = phrase.word if of_region and phrase.thing else f"{phrase.text} in"
    return replace(concept, region=region, look=look)


def pattern_layer(sae: Sae, train: Tensor) -> Layer:
    """A pattern is its latent before the ReLU, and so is present exactly where that fires."""
    counts, sums = Codes.of(sae, train, train.device).totals(slice(0, len(train)))
    typical = (sums / counts.clamp_min(1)).float().clamp_min(1e-6)
    softness = torch.full_like(typical, _PATTERN_SOFTNESS)
    linear = sae.encoder, sae.bias - sae.encoder @ sae.centre
    layer = Layer(*linear, typical, -typical, _TYPICAL_ODDS / typical, softness=softness)
    return layer.standardised(train)


def pattern_concept(
    latents: Latents, latent: int, region: int, region_names: Sequence[str | None]
) -> Concept:
    look, own = f"pattern {latent + 1} in", key(latents.sae.encoder[latent])
    name = f"{look} {region_title(region_names, region)}"
    return Concept(name, [latent], region=region, look=look, kind="pattern", id=own)
