"""Where in a photo a concept's value comes from."""

import torch
from torch import Tensor

from mcbm.features.regions import PooledCells
from mcbm.model.layer import ConceptLayer
from mcbm.runtime.maps import nearness

_NIL = 1e-4


def cell_maps(layer: ConceptLayer, pooled: PooledCells) -> Tensor:
    """Return what each cell adds to each concept's value: (N, K, H, W).

    A map sums to the value, less what the concept is when nothing of it is in sight.
    """
    maps = torch.zeros_like(pooled.tokens[..., :1]).repeat(1, 1, len(layer.bias))
    if (probes := layer.probes) is not None:
        parts = torch.cat([place.maps(pooled, w.float()) for place, w in probes.by_place()], 2)
        active = ~probes.rectified | (parts.sum(1, keepdim=True) > 0)
        parts = parts * active * probes.scale.float()
        maps = maps.scatter_add(2, probes.concept.expand_as(parts), parts)
    if layer.bend is not None:  # Every cell's part is scaled as the bend scales their sum.
        total, bias = maps.sum(1, keepdim=True), layer.bias.float()
        total = total.where(total.abs() > _NIL, _NIL)
        maps = maps * (layer.bent(bias + total) - layer.bent(bias)) / total
    return maps.mT.unflatten(2, pooled.cells.shape[1:3])


def with_whole_photo(maps: Tensor, layer: ConceptLayer, values: Tensor) -> Tensor:
    """Share what concepts read from the whole photo evenly among the cells."""
    rest = (values - layer.absent - maps.sum((2, 3))) * (layer.weight.abs().sum(1) > 0)
    return maps + rest[..., None, None] / (maps.shape[2] * maps.shape[3])


def lit(maps: Tensor) -> Tensor:
    """Scale the positive part of maps (N, H, W) to a top of 1."""
    return maps.relu() / maps.amax((1, 2), keepdim=True).clamp_min(1e-12)


def peaks(maps: Tensor) -> Tensor:
    """Like the runtime's `peak`, for many maps (..., H, W) that are nowhere below zero."""
    points, near = (torch.from_numpy(x).float() for x in nearness(maps.shape[-2:]))
    weights = maps.flatten(-2)
    weights = weights * near[(weights @ near).argmax(-1)]
    return (weights @ points / weights.sum(-1, keepdim=True)).flip(-1)
