"""Ridge regressions from regions' features, of which named concepts are made."""

from collections.abc import Sequence

import torch
from torch import Tensor

from mcbm import maths
from mcbm.features.feature_set import FeatureSet
from mcbm.model.layer import Layer, Probes

_RIDGE = 2.5  # for features of about unit length
MOST_COMPARED = 2048
"""Rows, on which regions are compared."""


def inputs(features: FeatureSet, rows: Tensor, region: int | None) -> Tensor:
    """Return a region's features. The whole photo's are given the same form, always in sight."""
    if region is not None:
        return features.region(rows, region)
    mean, scale = features.pooled_moments
    return torch.cat([torch.ones(len(rows), 1), (features.pooled[rows] - mean) / scale], dim=1)


def regress(x: Tensor, y: Tensor, strength: float = 1.0, regions: int = 1) -> maths.Ridge:
    """Fit a ridge regression. Each region's first feature is an intercept, and hardly penalised."""
    penalty = torch.full(x.shape[1:], strength * _RIDGE, dtype=torch.float64)
    penalty[:: len(penalty) // regions] /= 100
    return maths.ridge(x, y, penalty)


def explained(x: Tensor, y: Tensor) -> Tensor:
    """Return the share of each column's variance that a ridge probe predicts, cross-validated."""
    error = (regress(x, y).left_out - y).square().mean(0)
    return 1 - error / y.var(0, correction=0).clamp_min(1e-12)


def layer_of(features: FeatureSet, region: int | None, weight: Tensor) -> Layer:
    """Return the concepts that are linear in a region's `inputs`, with the weight (K, F)."""
    count, one = len(weight), torch.ones(len(weight))
    if region is None:
        mean, scale = features.pooled_moments
        slopes = weight[:, 1:] / scale
        return Layer(slopes, weight[:, 0] - slopes @ mean, one, -one, one)
    where = torch.full((count,), region)
    probes = Probes(torch.arange(count), where, weight, one < 0, one)
    return Layer(torch.zeros(count, features.ids.width), 0 * one, one, -one, one, probes=probes)


def best_regions(seen: FeatureSet, rows: Tensor, y: Tensor) -> tuple[list[int | None], Tensor]:
    """Return the region that predicts each column of y best, or None for the whole photo.

    With them comes each row as that region's probe predicts it from the other rows.
    """
    assert seen.regions is not None
    everywhere = [None, *range(seen.regions.shape[0])]
    left_out = torch.stack([regress(inputs(seen, rows, r), y).left_out for r in everywhere])
    best = (left_out - y).square().sum(1).argmin(0)
    return [everywhere[k] for k in best.tolist()], left_out.gather(0, best.expand(1, *y.shape))[0]


def summed(features: FeatureSet, regions: Sequence[int | None], weight: Tensor) -> Layer:
    """Return the concepts that are linear in several regions' `inputs`, side by side."""
    blocks = weight.chunk(len(regions), dim=1)
    layer = layer_of(features, regions[0], blocks[0])
    for region, block in zip(regions[1:], blocks[1:], strict=True):
        layer = layer.minus(layer_of(features, region, block), -torch.eye(len(weight)))
    return layer
