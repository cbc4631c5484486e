"""Ridge regressions from regions' features, of which named concepts are made."""

from collections.abc import Sequence

import torch
from torch import Tensor

from mcbm import maths
from mcbm.features.feature_set import FeatureSet
from mcbm.features.place import PHOTO, Place
from mcbm.model.layer import Layer, Probes

_RIDGE = 2.5  # for features of about unit length
MOST_COMPARED = 2048
"""Rows, on which regions are compared."""


def regress(x: Tensor, y: Tensor, strength: float = 1.0, regions: int = 1) -> maths.Ridge:
    """Fit a ridge regression. Each region's first feature is an intercept, and hardly penalised."""
    penalty = torch.full(x.shape[1:], strength * _RIDGE, dtype=torch.float64)
    penalty[:: len(penalty) // regions] /= 100
    return maths.ridge(x, y, penalty)


def explained(x: Tensor, y: Tensor) -> Tensor:
    """Return the share of each column's variance that a ridge probe predicts, cross-validated."""
    error = (regress(x, y).left_out - y).square().mean(0)
    return 1 - error / y.var(0, correction=0).clamp_min(1e-12)


def layer_of(features: FeatureSet, place: Place, weight: Tensor) -> Layer:
    """Return the concepts that are probes of what a place reads, with the weight (K, F)."""
    one = torch.ones(len(weight))
    if place == PHOTO:
        mean, scale = features.pooled_moments
        slopes = weight[:, 1:] / scale
        return Layer(slopes, weight[:, 0] - slopes @ mean, one, -one, one)
    unused = torch.zeros(len(weight), features.ids.width)
    return Layer(unused, 0 * one, one, -one, one, probes=[Probes.of(place, weight)])


def best_places(seen: FeatureSet, rows: Tensor, y: Tensor) -> tuple[list[Place], Tensor]:
    """Return the region that predicts each column of y best, or else the whole photo.

    With them comes each row as that place's probe predicts it from the other rows.
    """
    places = seen.places
    left_out = torch.stack([regress(seen.read(rows, place), y).left_out for place in places])
    best = (left_out - y).square().sum(1).argmin(0)
    return [places[k] for k in best.tolist()], left_out.gather(0, best.expand(1, *y.shape))[0]


def summed(features: FeatureSet, places: Sequence[Place], weight: Tensor) -> Layer:
    """Return the concepts that are linear in what several places read, side by side."""
    blocks = weight.chunk(len(places), dim=1)
    layer = layer_of(features, places[0], blocks[0])
    for place, block in zip(places[1:], blocks[1:], strict=True):
        layer = layer.minus(layer_of(features, place, block), -torch.eye(len(weight)))
    return layer
