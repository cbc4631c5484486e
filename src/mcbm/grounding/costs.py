"""What the head pays to count a concept for a class, and against it."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from mcbm import maths
from mcbm.concepts.sampling import training_sample
from mcbm.features.feature_set import FeatureSet
from mcbm.model.concept import Concept
from mcbm.model.layer import ConceptLayer, Layer
from mcbm.recipe import RECIPE

_PHOTOS_PER_CLASS = 20


def word_costs(chances: Tensor, seen: FeatureSet, rows: Tensor, telling: bool = False) -> Tensor:
    """Return (K, 2, C), from each name's chances (rows, K) on a fair sample of every class.

    The less often a name is true of a class, the more it costs to cite. It may count against a
    class only if it is rare there, and usual for another. If names must be `telling`, no class
    cites one that is about as usual in all of them, since that would only fit noise.
    """
    data, used = seen.dataset, seen.dataset.used[rows]
    rates = maths.class_means(chances[used], data.labels[rows[used]], len(data.classes)).T
    usual = rates > RECIPE.prices.usual
    if telling:
        usual &= (
            rates.amax(1, keepdim=True) - rates.amin(1, keepdim=True) >= RECIPE.prices.more_usual
        )
    against = torch.where(
        (rates < RECIPE.prices.rare) & usual.any(1, keepdim=True), RECIPE.prices.against, torch.inf
    )
    return torch.stack([torch.where(usual, rates**-2, torch.inf), against], dim=1)


def costs_of(layer: Layer, seen: FeatureSet) -> Tensor:
    """Like `word_costs`, by where the concepts themselves are present."""
    count = max(maths.CHUNK, _PHOTOS_PER_CLASS * len(seen.dataset.classes))
    rows, border = training_sample(seen.dataset, count), ConceptLayer(layer).border
    present = [layer(seen.vectors[part]) > border for part in rows.split(maths.CHUNK)]
    return word_costs(torch.cat(present).float(), seen, rows)


def costs_after_relabelling(
    layer: Layer, concepts: Sequence[Concept], before: FeatureSet, after: FeatureSet
) -> Layer:
    """Move each name's costs as far as other labels for the photos move those of `costs_of`."""
    if layer.softness is None or torch.equal(before.dataset.labels, after.dataset.labels):
        return layer
    assert layer.costs is not None
    old, new = costs_of(layer, before), costs_of(layer, after)
    moved = torch.where((old + new).isfinite(), layer.costs * new / old, new)
    patterns = torch.tensor([concept.is_pattern for concept in concepts])[:, None, None]
    return replace(layer, costs=torch.where(patterns | (old == new), layer.costs, moved))


def pattern_costs(patterns: int, classes: int, cost: float) -> Tensor:
    """Return patterns' costs in the head. None counts against a class, as that explains nothing."""
    by_sign = torch.tensor([cost, torch.inf])
    return by_sign[None, :, None].repeat(patterns, 1, classes)
