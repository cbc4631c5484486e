"""Places in photos that a person has seen or pointed at, and where concepts peak."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from mcbm.backbones.preprocess import Preprocess
from mcbm.data.dataset import Dataset
from mcbm.features.feature_set import FeatureSet
from mcbm.features.place import WINDOWS
from mcbm.features.regions import WINDOW_COUNT, PooledCells, Regions, patch_around, window_weights
from mcbm.model.layer import ConceptLayer, Layer
from mcbm.model.maps import cell_maps, peaks
from mcbm.runtime.errors import McbmError

Point = tuple[float, float]
_GRID = torch.empty(0, 16, 16)  # of cells, on which the windows are laid out


@dataclass(frozen=True)
class Spot:
    """It holds for any backbone, since it says nothing of a crop."""

    digest: str
    point: Point | None = None
    """As fractions of the upright photo. None stands for all of it."""
    size: tuple[int, int] = (1, 1)
    """Of the photo."""

    @classmethod
    def at(cls, dataset: Dataset, row: int, point: Point) -> "Spot":
        return cls(dataset.photos.digests[row], point, dataset.photos.open(row, 256).size)

    @classmethod
    def of_crop(cls, dataset: Dataset, row: int, point: Tensor, view: Preprocess) -> "Spot":
        """`point` is in fractions of the crop, or NaN."""
        if point.isnan().any():
            return cls(dataset.photos.digests[row])
        spot = cls.at(dataset, row, (0, 0))
        start, end = spot._crop(view)
        x, y = (start + point * (end - start)).tolist()
        return cls(spot.digest, (round(x, 3), round(y, 3)), spot.size)

    def _crop(self, view: Preprocess) -> Tensor:
        return torch.tensor(view.box(self.size), dtype=torch.float32).view(2, 2)

    def in_crop(self, view: Preprocess) -> Tensor:
        start, end = self._crop(view)
        return (torch.tensor(self.point or (torch.nan,) * 2) - start) / (end - start)

    def box(self, view: Preprocess) -> list[float]:
        """Return the patch around it: left, top, right and bottom, as fractions of the photo."""
        if self.point is None:
            return [0.0, 0.0, 1.0, 1.0]
        (start, end), inner = self._crop(view), patch_around(self.in_crop(view)[None]).view(2, 2)
        return [round(x, 4) for x in (start + inner * (end - start)).clamp(0, 1).flatten().tolist()]


def located(spots: Sequence[Spot], seen: FeatureSet, view: Preprocess) -> tuple[Tensor, Tensor]:
    """Return each spot's row, or -1 if it is not learned from; and its point in the crop."""
    data = seen.dataset
    row_of = {d: row for row, d in enumerate(data.photos.digests) if d not in data.hidden}
    rows = torch.tensor([row_of.get(data.now(spot.digest), -1) for spot in spots], dtype=torch.long)
    return rows, torch.stack([spot.in_crop(view) for spot in spots])


def peaks_of(concept: Layer, seen: FeatureSet, rows: Tensor) -> Tensor:
    """Return where one concept's map is highest, (rows, 2) in the crop; NaN if it has none."""
    if not concept.probes:
        return torch.full((len(rows), 2), torch.nan)
    if any(group.place.kind != "windows" for group in concept.probes):
        maps = cell_maps(ConceptLayer(concept), PooledCells(seen.pool, seen.cells(rows)))
        return peaks(maps[:, 0].relu())
    windows = seen.read(rows, WINDOWS)  # They are at hand, where cells take long to read.
    parts = torch.stack([p.place.counted(windows, p.weight) @ p.scale for p in concept.probes])
    return peaks((parts.sum(0) @ window_weights(_GRID)).relu().unflatten(1, _GRID.shape[1:]))


def in_windows(layer: Layer, seen: FeatureSet, rows: Tensor, gated: bool = True) -> Tensor:
    """Return how strongly each window shows each concept, (rows, windows, K), from 0 to 1."""
    strength = torch.zeros(len(rows), WINDOW_COUNT, len(layer.bias))
    for group in (group for group in layer.probes if group.place.kind == "windows"):
        chances = (group.place if gated else WINDOWS).chances(
            seen.read(rows, WINDOWS), group.weight
        )
        where = group.concept.expand_as(chances)
        strength.scatter_reduce_(2, where, chances * (group.scale > 0), "amax")
    return strength


def pointed_at(
    dataset: Dataset, regions: Regions | None, row: int, point: Point, view: Preprocess
) -> Spot:
    """Return a person's point, if the model can read that place."""
    path = dataset.photos.paths[row]
    if not (regions and regions.windows):
        raise McbmError("A point needs a run that reads windows. Fit it again with --grounding on.")
    if len(point) != 2 or not all(0 <= x <= 1 for x in point):
        raise McbmError(f"The point in {path} must be x and y from 0 to 1, as fractions of it.")
    spot = Spot.at(dataset, row, (float(point[0]), float(point[1])))
    if (spot.in_crop(view) - 0.5).abs().max() > 0.5:
        raise McbmError(
            f"The point in {path} lies outside the crop that the model sees. Answer without a "
            "point, or fit with --preprocess.resize 0."
        )
    return spot
