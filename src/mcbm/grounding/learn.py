"""A detector for each name."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn import functional

from mcbm import maths, progress
from mcbm.concepts import probes
from mcbm.concepts.labels import Labels
from mcbm.features.feature_set import FeatureSet
from mcbm.features.place import WINDOWS
from mcbm.grounding.costs import costs_of, word_costs
from mcbm.grounding.looks import part_of
from mcbm.grounding.score import PRESENT, Scored, in_windows, sharing_inputs
from mcbm.model.concept import Concept
from mcbm.model.layer import WORD_SOFTNESS, Layer, described
from mcbm.store.stages import stage

_WINDOW_RIDGE, _PASSES = 2e-6, 60


@stage("layer", version=3)
def learn_detectors(seen: FeatureSet, names: list[Scored], keep: Tensor | None) -> Layer:
    """Regress each name's labels on its regions or windows. Out of sight it is 0, and absent."""
    progress.say("Fitting a concept layer.")
    fitted, parts = [], []
    for members, first, x, y in sharing_inputs(seen, names):
        kept = slice(None) if keep is None else keep[first.rows]
        weight = probes.regress(x[kept], y[kept], first.ridge, len(first.reads)).weight.T
        fitted.append((members, probes.summed(seen, first.reads, weight)))
    if loose := in_windows(names):
        fitted.append((loose, _window_detectors(seen, [names[k] for k in loose], keep)))
    for members, part in fitted:
        first, y = names[members[0]], torch.stack([names[k].chances for k in members], dim=1)
        known = Labels.of_rows(torch.arange(len(y)), (y > PRESENT).float())
        part = described(part, seen.vectors[first.rows], known)
        costs = word_costs(y, seen, first.rows) if first.everywhere else costs_of(part, seen)
        for cost, k in zip(costs, members, strict=True):
            if (classes := names[k].classes) is not None:
                cost[0, ~classes] = torch.inf
        parts.append(replace(part, costs=costs))
    order = torch.tensor([k for members, _ in fitted for k in members]).argsort()
    layer = Layer.joined(parts).take(order).standardised(seen.train)
    return replace(layer, softness=torch.full_like(layer.bias, WORD_SOFTNESS))


def _window_detectors(seen: FeatureSet, names: list[Scored], keep: Tensor | None) -> Layer:
    """Fit a logistic regression to each name's windows, so that the model needs no rival words."""
    y = torch.stack([name.in_windows for name in names if name.in_windows is not None], dim=2)
    rows = names[0].rows[: len(y)]
    kept = slice(None) if keep is None else keep[rows]
    x, y = (
        seen.read(rows[kept], WINDOWS)[..., 1:].flatten(0, 1),
        y[kept].flatten(0, 1).to(seen.device),
    )

    def loss(part: slice, logits: Tensor) -> tuple[Tensor, Tensor]:
        return (functional.softplus(logits) - y[part] * logits).sum(), logits.sigmoid() - y[part]

    whitener = maths.Whitener(x, seen.device)
    weight, bias = whitener.fit(x, len(names), loss, _WINDOW_RIDGE, _PASSES, curvature=0.02)
    return probes.layer_of(seen, WINDOWS, torch.cat([bias[:, None], weight], dim=1))


def named_concept(scored: Scored, admitted: bool, region_names: Sequence[str | None]) -> Concept:
    phrase, (place, *others) = scored.candidate.phrase, scored.reads
    concept = Concept(phrase.text, scored.candidate.latents, admitted=admitted)
    if (region := place.region) is None or others:
        return concept
    follows = part_of(phrase, region_names) == region and not scored.candidate.given
    return replace(concept, region=region, look=phrase.word if follows else None)
