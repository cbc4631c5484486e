"""What the head pays to count a concept for a class, and against it."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from mcbm import maths
from mcbm.data.sampling import training_sample
from mcbm.features.feature_set import FeatureSet
from mcbm.model.concept import Concept
from mcbm.model.heads import only_for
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
    rows, present = _presence(layer, seen)
    return word_costs(present, seen, rows)


def _presence(layer: Layer, seen: FeatureSet) -> tuple[Tensor, Tensor]:
    count = max(maths.CHUNK, _PHOTOS_PER_CLASS * len(seen.dataset.classes))
    rows, border = training_sample(seen.dataset, count), ConceptLayer(layer).border
    present = [layer(seen.vectors[part]) > border for part in rows.split(maths.CHUNK)]
    return rows, torch.cat(present).float()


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


def beside_normal(layer: Layer, concepts: Sequence[Concept], seen: FeatureSet) -> Layer:
    """With a normal class, a concept speaks only for classes that have it more often than that.

    A name need not be usual there, since a defect is a reason also when it is a rare one.
    """
    if (normal := (data := seen.dataset).normal) is None:
        return layer
    rows, present = _presence(layer, seen)
    rates = maths.class_means(present, data.labels[rows], len(data.classes)).T
    often = rates >= (rates.amax(1, keepdim=True) / 2).clamp_max(RECIPE.prices.usual)
    costs = only_for(len(concepts), len(data.classes), 1)
    if layer.costs is not None:
        patterns = [k for k, concept in enumerate(concepts) if concept.is_pattern]
        costs[patterns, 0], often[patterns] = layer.costs[patterns, 0], True
    costs[:, 0] = costs[:, 0].where(often & (rates > rates[:, [normal]]), torch.inf)
    return replace(layer, costs=costs)
