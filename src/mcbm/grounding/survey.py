"""Where concepts lie in a sample of training photos, by their own maps."""

from dataclasses import dataclass

import torch
from torch import Tensor

from mcbm.features.feature_set import FeatureSet
from mcbm.features.place import Place
from mcbm.features.regions import PooledCells, window_weights
from mcbm.model.layer import ConceptLayer, Layer
from mcbm.model.maps import cell_maps, peaks

_AT_ONCE = 32  # photos


@dataclass(frozen=True)
class Survey:
    present: Tensor
    """(N, K)"""
    peaks: Tensor
    """(N, K, 2), as fractions of the crop; NaN for a concept that has no map."""
    matters: Tensor
    """(K,) how much the cells of its map matter to the black box, against an average cell."""
    inside: Tensor
    """(K, R) how often its peak lies in each region."""
    areas: Tensor
    """(R,) each region's share of the crop."""

    @classmethod
    def of(cls, seen: FeatureSet, layer: Layer, gated: Place) -> "Survey":
        """Measure each concept on the photos in which it is present."""
        (rows, all_cells), module = seen.surveyed, ConceptLayer(layer)
        present = layer(seen.vectors[rows]) > module.border
        points, matters, inside, areas = [], [], [], []
        for cells, has in zip(all_cells.split(_AT_ONCE), present.split(_AT_ONCE), strict=True):
            pooled = PooledCells(seen.pool, cells)
            maps = cell_maps(module, pooled).relu()
            maps = maps / maps.sum((2, 3), keepdim=True)
            shares = maps.flatten(2).nan_to_num() * has[..., None]
            weights = window_weights(cells)
            gate = gated.matters(pooled.windows) @ (weights / weights.sum(0))
            points.append(peaks(maps))
            matters.append(torch.einsum("nkc,nc->k", shares, gate / gate.mean(1, keepdim=True)))
            sides = torch.tensor(cells.shape[2:0:-1])
            x, y = (points[-1].nan_to_num() * sides).long().unbind(2)
            at_peak = pooled.masks.mT[torch.arange(len(cells))[:, None], y * sides[0] + x]
            inside.append((at_peak * has[..., None]).sum(0))
            areas.append(pooled.masks.mean(2))
        count = present.sum(0).clamp_min(1)
        means = torch.stack(matters).sum(0) / count, torch.stack(inside).sum(0) / count[:, None]
        mattering = means[0] if gated.gate else torch.ones_like(means[0])
        return cls(present, torch.cat(points), mattering, means[1], torch.cat(areas).mean(0))

    def take(self, concepts: list[int]) -> "Survey":
        by_photo = self.present[:, concepts], self.peaks[:, concepts]
        return Survey(*by_photo, self.matters[concepts], self.inside[concepts], self.areas)
