"""Where in a photo a concept's value comes from."""

import torch
from torch import Tensor
from torch.nn import functional

from mcbm.features.regions import RegionPool, window_weights
from mcbm.model.layer import BEST_WINDOWS, ConceptLayer

_NIL = 1e-4


def region_maps(layer: ConceptLayer, pool: RegionPool, cells: Tensor) -> Tensor:
    """Return what each cell adds to each concept's value: (N, K, H, W).

    A map sums to the value, less what the concept is when nothing of it is in sight.
    """
    maps = torch.zeros_like(cells.flatten(1, 2)[..., :1]).repeat(1, 1, len(layer.bias))
    if (probes := layer.probes) is not None:
        by_cell = pool.by_cell(cells, [region for region in probes.regions if region >= 0])
        blocks = zip(probes.regions, probes.weight.float().split(probes.counts), strict=True)
        parts = torch.cat(
            [next(by_cell) @ w.T if r >= 0 else _in_windows(pool, cells, w) for r, w in blocks], 2
        )
        active = ~probes.rectified | (parts.sum(1, keepdim=True) > 0)
        parts = parts * active * probes.scale.float()
        maps = maps.scatter_add(2, probes.concept.expand_as(parts), parts)
    if layer.bend is not None:  # Every cell's part is scaled as the bend scales their sum.
        total, bias = maps.sum(1, keepdim=True), layer.bias.float()
        total = total.where(total.abs() > _NIL, _NIL)
        maps = maps * (layer.bent(bias + total) - layer.bent(bias)) / total
    return maps.mT.unflatten(2, cells.shape[1:3])


def _in_windows(pool: RegionPool, cells: Tensor, weight: Tensor) -> Tensor:
    """Share the best windows' chances among their cells: (N, cells, probes)."""
    chances = (pool.in_windows(cells) @ weight.T).sigmoid()
    best, where = chances.topk(BEST_WINDOWS, dim=1)
    counted = torch.zeros_like(chances).scatter(1, where, best / BEST_WINDOWS)
    return window_weights(cells, pool.windows).T @ counted


def with_whole_photo(maps: Tensor, salient: Tensor, layer: ConceptLayer, values: Tensor) -> Tensor:
    """Share what concepts read from the whole photo among the cells, by saliency (N, K, h, w)."""
    weights = functional.interpolate(salient, maps.shape[2:], mode="bilinear")
    weights = weights.relu() + _NIL
    rest = (values - layer.absent - maps.sum((2, 3))) * (layer.weight.abs().sum(1) > 0)
    return maps + rest[..., None, None] * weights / weights.sum((2, 3), keepdim=True)


def lit(maps: Tensor) -> Tensor:
    """Scale the positive part of maps (N, H, W) to a top of 1."""
    return maps.relu() / maps.amax((1, 2), keepdim=True).clamp_min(1e-12)
