"""Regions and windows: masks over a photo's cells, and the features pooled inside them."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional

from mcbm.features.cells import COLOURS
from mcbm.fields import added

WINDOWS = 49
"""Overlapping squares that cover the crop, in which detectors of phrases look."""
_WINDOW = 3 / 16  # of the crop's side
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
        self.windows = regions.windows

    def tokens(self, cells: Tensor) -> Tensor:
        """Return (N, cells, E)."""
        centred = cells.flatten(1, 2)[..., : -len(COLOURS)] - self.mean.float()
        return centred @ self.projection.float()

    def masks(self, cells: Tensor) -> Tensor:
        """Return how far each cell belongs to each region: (N, R, cells)."""
        return self._masks(self.tokens(cells))

    def _masks(self, tokens: Tensor) -> Tensor:
        cosines = functional.normalize(tokens, dim=2) @ self.centres.float().T
        return self.members.float() @ (cosines / _TEMPERATURE).softmax(2).mT

    def _pooled(self, cells: Tensor) -> tuple[Tensor, ...]:
        tokens, colours = self.tokens(cells), cells.flatten(1, 2)[..., -len(COLOURS) :]
        masks = self._masks(tokens)
        weights = masks / masks.sum(2, keepdim=True).clamp_min(1e-9)
        token, colour = weights @ tokens - self.typical.float(), weights @ colours
        norm = token.square().sum(2, keepdim=True).clamp_min(1e-12).sqrt()
        root = colour.clamp_min(1e-6).sqrt() / _COLOUR_WEIGHT
        return visibility(masks)[..., None], weights, token, colour, norm, root

    def forward(self, cells: Tensor) -> Tensor:
        visible, _, token, colour, norm, root = self._pooled(cells)
        scaled = visible * torch.cat([torch.ones_like(visible), token / norm, colour / root], dim=2)
        return torch.cat([scaled, self.in_windows(cells)], dim=1) if self.windows else scaled

    def in_windows(self, cells: Tensor) -> Tensor:
        return self.inside(cells, window_weights(cells, self.windows or WINDOWS))

    def inside(self, cells: Tensor, weights: Tensor) -> Tensor:
        """Return features (N, B, F) in the form of a region's, for weights (B or N x B, cells)."""
        token = functional.normalize(weights @ self.tokens(cells), dim=2)
        colour = (weights @ cells.flatten(1, 2)[..., -len(COLOURS) :]).clamp_min(1e-6)
        return torch.cat(
            [torch.ones_like(token[..., :1]), token, _COLOUR_WEIGHT * colour.sqrt()], 2
        )

    def by_cell(self, cells: Tensor, regions: Sequence[int]) -> Iterator[Tensor]:
        """Yield each cell's part of each region's features: (N, cells, F), which sum to them."""
        tokens, colours = self.tokens(cells), cells.flatten(1, 2)[..., -len(COLOURS) :]
        pooled, ones = self._pooled(cells), torch.ones_like(tokens[..., :1])
        for region in regions:
            visible, weights, _, _, norm, root = (x[:, region, None] for x in pooled)
            columns = [ones, (tokens - self.typical[region].float()) / norm, colours / root]
            yield visible * weights.mT * torch.cat(columns, dim=2)


def box_weights(boxes: Tensor, cells: Tensor) -> Tensor:
    """Return (B, cells): how much of each box (B, 4), in fractions of the crop, is in a cell."""

    def covered(start: Tensor, end: Tensor, count: int) -> Tensor:
        edges = torch.arange(count + 1) / count
        inside = edges[1:].minimum(end[:, None]) - edges[:-1].maximum(start[:, None])
        return inside.relu() / (end - start)[:, None]

    left, top, right, bottom = boxes.unbind(1)
    rows, columns = covered(top, bottom, cells.shape[1]), covered(left, right, cells.shape[2])
    return (rows[:, :, None] * columns[:, None]).flatten(1).to(cells.device)


def window_weights(cells: Tensor, count: int) -> Tensor:
    side = math.isqrt(count)
    starts = [(1 - _WINDOW) * step / (side - 1) for step in range(side)]
    boxes = [[x, y, x + _WINDOW, y + _WINDOW] for y in starts for x in starts]
    return box_weights(torch.tensor(boxes), cells)


def visibility(masks: Tensor) -> Tensor:
    """From masks (..., cells), say from 0 to 1 whether each region is in sight."""
    return (masks.mean(-1) / _FULLY_VISIBLE).clamp(max=1)


def colours_in(features: Tensor) -> Tensor:
    """Read each colour's share back from region features: (..., colours)."""
    roots = features[..., -len(COLOURS) :] / features[..., :1].clamp_min(1e-6)
    return (roots / _COLOUR_WEIGHT).square()
