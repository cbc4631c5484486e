"""Regions and windows: masks over a photo's cells, and the features pooled inside them."""

import math
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor, nn
from torch.nn import functional

from mcbm.features.cells import COLOURS
from mcbm.fields import added

WINDOW_COUNT = 49
"""Overlapping squares that cover the crop, in which patterns and detectors of phrases look."""
_WINDOW = 3 / 16  # of the crop's side
_PATCH = 5 / 16  # a window, and its neighbours up to their middles
_TEMPERATURE = 0.05
_FULLY_VISIBLE = 1 / 128  # of the crop
_COLOUR_WEIGHT = 2.0  # gives the colours about the variance of the unit-length tokens


@dataclass(frozen=True)
class Regions:
    """J clusters of tokens, and R regions that are each a union of clusters."""

    mean: Tensor
    """(channels,)"""
    projection: Tensor
    """(channels, E), from centred cells to tokens."""
    centres: Tensor
    """(J, E), of unit length."""
    members: Tensor
    """(R, J), 1 or 0."""
    typical: Tensor
    """(R, E), each region's average token."""
    windows: int = added(0)
    """How many windows' features follow the regions'."""

    @property
    def shape(self) -> tuple[int, int]:
        """The shape of one photo's region features."""
        return len(self.members), 1 + self.centres.shape[1] + len(COLOURS)

    @property
    def stored_shape(self) -> tuple[int, int]:
        return self.shape[0] + self.windows, self.shape[1]


class RegionPool(nn.Module):
    """Maps cells (N, H, W, channels) to features (N, R + windows, 1 + E + colours).

    A region's first feature is its visibility, from 0 to 1. The others are multiplied by it, so a
    region that is out of sight has only zeros.
    """

    mean: Tensor
    projection: Tensor
    centres: Tensor
    members: Tensor
    typical: Tensor

    def __init__(self, regions: Regions) -> None:
        super().__init__()
        for name in ("mean", "projection", "centres", "members", "typical"):
            self.register_buffer(name, getattr(regions, name))
        self.windows, self.stored_shape = regions.windows, regions.stored_shape

    def tokens(self, cells: Tensor) -> Tensor:
        """Return (N, cells, E)."""
        centred = cells.flatten(1, 2)[..., : -len(COLOURS)] - self.mean.float()
        return centred @ self.projection.float()

    def masks(self, cells: Tensor) -> Tensor:
        """Return how far each cell belongs to each region: (N, R, cells)."""
        return PooledCells(self, cells).masks

    def masks_of(self, cells: Tensor) -> Tensor:
        """Like `masks`, for any number of photos, as (N, R, H, W)."""
        masks = torch.cat([self.masks(part) for part in cells.split(64)])
        return masks.unflatten(2, cells.shape[1:3])

    def forward(self, cells: Tensor) -> Tensor:
        pooled = PooledCells(self, cells)
        return torch.cat([pooled.regions, pooled.windows], 1) if self.windows else pooled.regions


class PooledCells:
    """A batch of cells (N, H, W, channels), and what is pooled from them, each computed once."""

    def __init__(self, pool: RegionPool, cells: Tensor) -> None:
        self.pool, self.cells = pool, cells
        self.tokens, self.colours = pool.tokens(cells), cells.flatten(1, 2)[..., -len(COLOURS) :]

    @cached_property
    def masks(self) -> Tensor:
        cosines = functional.normalize(self.tokens, dim=2) @ self.pool.centres.float().T
        return self.pool.members.float() @ (cosines / _TEMPERATURE).softmax(2).mT

    @cached_property
    def _means(self) -> tuple[Tensor, ...]:
        weights = self.masks / self.masks.sum(2, keepdim=True).clamp_min(1e-9)
        token, colour = weights @ self.tokens - self.pool.typical.float(), weights @ self.colours
        norm = token.square().sum(2, keepdim=True).clamp_min(1e-12).sqrt()
        root = colour.clamp_min(1e-6).sqrt() / _COLOUR_WEIGHT
        return visibility(self.masks)[..., None], weights, token, colour, norm, root

    @property
    def regions(self) -> Tensor:
        """(N, R, F)"""
        visible, _, token, colour, norm, root = self._means
        return visible * torch.cat([torch.ones_like(visible), token / norm, colour / root], dim=2)

    @cached_property
    def windows(self) -> Tensor:
        """(N, windows, F)"""
        return self.inside(window_weights(self.cells))

    def inside(self, weights: Tensor) -> Tensor:
        """Return features (N, B, F) in the form of a region's, for weights (B or N x B, cells)."""
        token = functional.normalize(weights @ self.tokens, dim=2)
        colour = _COLOUR_WEIGHT * (weights @ self.colours).clamp_min(1e-6).sqrt()
        return torch.cat([torch.ones_like(token[..., :1]), token, colour], 2)

    def by_cell(self, region: int) -> Tensor:
        """Return each cell's part of a region's features: (N, cells, F), which sum to them."""
        visible, weights, _, _, norm, root = (x[:, region, None] for x in self._means)
        centred = (self.tokens - self.pool.typical[region].float()) / norm
        columns = [torch.ones_like(centred[..., :1]), centred, self.colours / root]
        return visible * weights.mT * torch.cat(columns, dim=2)


def box_weights(boxes: Tensor, cells: Tensor) -> Tensor:
    """Return (B, cells): how much of each box (B, 4), in fractions of the crop, is in a cell."""

    def covered(start: Tensor, end: Tensor, count: int) -> Tensor:
        edges = torch.arange(count + 1) / count
        inside = edges[1:].minimum(end[:, None]) - edges[:-1].maximum(start[:, None])
        return inside.relu() / (end - start)[:, None]

    left, top, right, bottom = boxes.unbind(1)
    rows, columns = covered(top, bottom, cells.shape[1]), covered(left, right, cells.shape[2])
    return (rows[:, :, None] * columns[:, None]).flatten(1).to(cells.device)


def _window_boxes() -> Tensor:
    side = math.isqrt(WINDOW_COUNT)
    starts = [(1 - _WINDOW) * step / (side - 1) for step in range(side)]
    return torch.tensor([[x, y, x + _WINDOW, y + _WINDOW] for y in starts for x in starts])


def window_centres() -> Tensor:
    """Return (windows, 2): x and y, as fractions of the crop."""
    return _window_boxes()[:, :2] + _WINDOW / 2


def patch_around(points: Tensor) -> Tensor:
    """Return the boxes (N, 4) that show the windows at these points (N, 2), inside the crop."""
    starts = (points - _PATCH / 2).clamp(0, 1 - _PATCH)
    return torch.cat([starts, starts + _PATCH], dim=1)


def window_weights(cells: Tensor) -> Tensor:
    return box_weights(_window_boxes(), cells)


def visibility(masks: Tensor) -> Tensor:
    """From masks (..., cells), say from 0 to 1 whether each region is in sight."""
    return (masks.mean(-1) / _FULLY_VISIBLE).clamp(max=1)


def colours_in(features: Tensor) -> Tensor:
    """Read each colour's share back from region features: (..., colours)."""
    roots = features[..., -len(COLOURS) :] / features[..., :1].clamp_min(1e-6)
    return (roots / _COLOUR_WEIGHT).square()
