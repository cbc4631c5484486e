"""What a detector reads, how it pools that into one value, and its map."""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from mcbm.features.regions import WINDOW_COUNT, PooledCells, window_weights

BEST_WINDOWS = 3
_GATE_SLOPE, _GATE_FROM = 3.0, 0.7  # in deviations among one photo's windows


@dataclass(frozen=True)
class Place:
    """The whole photo, one region, or the windows."""

    kind: Literal["photo", "region", "windows"]
    region: int | None = None
    gate: tuple[float, ...] | None = None
    """Weights that score how much a window matters. If given, a window counts only that much."""

    @classmethod
    def of(cls, region: int | None) -> "Place":
        """Return the place of a concept's `region`, which is None for the whole photo."""
        return PHOTO if region is None else cls("region", region)

    @property
    def order(self) -> int:
        """Sorts places: the windows first, then the regions by their numbers."""
        return -1 if self.region is None else self.region

    def read(self, located: Tensor) -> Tensor:
        """Pick from what `RegionPool` gives: a region's (N, F), or the windows' (N, windows, F)."""
        return located[:, -WINDOW_COUNT:] if self.region is None else located[:, self.region]

    def matters(self, windows: Tensor, focus: float = 0) -> Tensor:
        """Return how far each window counts, from 0 to 1: (N, windows)."""
        if self.gate is None:
            return torch.ones_like(windows[..., 0])
        return gate_of(windows, windows.new_tensor(self.gate), focus)

    def chances(self, windows: Tensor, weight: Tensor) -> Tensor:
        """Return (N, windows, probes), for probes with the weight (probes, F)."""
        return (windows @ weight.T).sigmoid() * self.matters(windows)[..., None]

    def outputs(self, inputs: Tensor, weight: Tensor) -> Tensor:
        """Return (N, probes), from what `read` gives."""
        if self.kind == "windows":
            return best_windows(self.chances(inputs, weight))
        return inputs @ weight.T

    def maps(self, pooled: PooledCells, weight: Tensor) -> Tensor:
        """Return each cell's part of `outputs`, which they sum to: (N, cells, probes)."""
        if self.region is not None:
            return pooled.by_cell(self.region) @ weight.T
        return window_weights(pooled.cells).T @ self.counted(pooled.windows, weight)

    def counted(self, windows: Tensor, weight: Tensor) -> Tensor:
        """Return each window's part of `outputs`: (N, windows, probes)."""
        chances = self.chances(windows, weight)
        best, where = chances.topk(BEST_WINDOWS, dim=1)
        return torch.zeros_like(chances).scatter(1, where, best / BEST_WINDOWS)


PHOTO, WINDOWS = Place("photo"), Place("windows")


def gate_of(windows: Tensor, weight: Tensor, focus: float = 0) -> Tensor:
    """Open the gate for the windows (N, windows, F) that score well above their photo's mean.

    With a `focus`, a window must also reach that share of the best window's score.
    """
    scores = windows @ weight
    scores = scores - scores.mean(1, keepdim=True)
    scores = scores / scores.square().mean(1, keepdim=True).clamp_min(1e-8).sqrt()
    needed = (focus * scores.amax(1, keepdim=True)).clamp_min(_GATE_FROM)
    return (_GATE_SLOPE * (scores - needed)).sigmoid()


def best_windows(chances: Tensor) -> Tensor:
    """From chances (N, windows, K), return each photo's (N, K)."""
    return chances.topk(BEST_WINDOWS, dim=1).values.mean(1)
