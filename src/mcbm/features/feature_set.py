"""A data set with its features."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from mcbm import maths
from mcbm.data.dataset import Dataset
from mcbm.features.extract import Extractor, FeatureIds, channel_of
from mcbm.features.place import PHOTO, Place
from mcbm.features.precision import settle_precision
from mcbm.features.regions import PooledCells, RegionPool, Regions, box_weights
from mcbm.store.cache import scratch
from mcbm.store.records import key


@dataclass(frozen=True)
class FeatureSet:
    dataset: Dataset
    vectors: Tensor
    """One memory-mapped row per photo: the pooled features, then any regions' and windows'."""
    ids: FeatureIds
    device: torch.device
    extractor: Callable[[], Extractor]
    """Opens the backbone, which cached features do not need."""
    regions: Regions | None = None

    @classmethod
    def of(cls, extract: Extractor, dataset: Dataset, exact_from: int | None) -> "FeatureSet":
        """Rows from `exact_from` on get the precision of `predict`."""
        settle_precision(extract, dataset)
        vectors = extract(dataset.photos, exact_from=exact_from)
        ids = extract.ids(dataset.photos, exact_from)
        return cls(dataset, vectors, ids, extract.backbone.device, lambda: extract)

    def with_regions(self, regions: Regions | None) -> "FeatureSet":
        if regions is None:
            return self
        photos, width, region_width = (
            self.dataset.photos,
            self.ids.width,
            math.prod(regions.stored_shape),
        )
        vectors = scratch(len(photos), width + region_width)
        vectors[:, :width] = self.pooled
        self.extractor()(
            photos, regions, self.ids.border, vectors[:, width:].unflatten(1, regions.stored_shape)
        )
        ids = replace(self.ids, regions=channel_of(regions), region_width=region_width)
        return replace(self, vectors=vectors, ids=ids, regions=regions)

    @cached_property
    def cache_key(self) -> str:
        data, ids = self.dataset, self.ids
        exact = (ids.rest, ids.border) if ids.border < len(data.photos) else None
        encoders = (ids.first, exact) if ids.first != ids.rest else (ids.first, None)
        return key(encoders, ids.regions, data.photos.ids, data.labels, data.n_train, data.n_val)

    @cached_property
    def seen(self) -> "FeatureSet":
        """This set without its test photos: all that fitting may look at."""
        data, rows = self.dataset, self.dataset.seen
        data = replace(data, photos=data.photos.take(range(rows.stop)), labels=data.labels[rows])
        return replace(self, dataset=data, vectors=self.vectors[rows])

    @property
    def train(self) -> Tensor:
        return self.vectors[self.dataset.train]

    @property
    def test(self) -> Tensor:
        return self.vectors[self.dataset.test]

    @property
    def pooled(self) -> Tensor:
        return self.vectors[:, : self.ids.width]

    @cached_property
    def pooled_moments(self) -> tuple[Tensor, Tensor]:
        """The training photos' mean, and their typical distance from it."""
        mean, spread = maths.moments(self.pooled.__getitem__, self.dataset.n_train)
        return mean, spread.norm().clamp_min(1e-12)

    @cached_property
    def pool(self) -> RegionPool:
        """What leads from cells to regions and windows. Only a grounded set has it."""
        assert self.regions is not None
        return RegionPool(self.regions)

    @property
    def places(self) -> list[Place]:
        """The whole photo, and then each region."""
        return [PHOTO, *map(Place.of, range(self.regions.shape[0] if self.regions else 0))]

    @property
    def _located(self) -> Tensor:
        return self.vectors[:, self.ids.width :].unflatten(1, self.pool.stored_shape)

    def read(self, rows: Tensor, place: Place) -> Tensor:
        """Return (rows, F), or for the windows (rows, windows, F).

        The whole photo's features are given the form of a region's that is always in sight.
        """
        if place == PHOTO:
            mean, scale = self.pooled_moments
            return torch.cat([torch.ones(len(rows), 1), (self.pooled[rows] - mean) / scale], dim=1)
        if place.kind == "windows" and not self.pool.windows:
            return PooledCells(self.pool, self.cells(rows)).windows
        return place.read(self._located)[rows]

    def inside(self, rows: Tensor, boxes: Tensor) -> Tensor:
        """Return the features (rows, F) of one box in each photo, in the form of a window's."""
        features = []
        for part in maths.chunks(len(rows), 256):
            fetched, at = rows[part].unique(return_inverse=True)
            pooled = PooledCells(self.pool, self.cells(fetched)[at])
            features.append(pooled.inside(box_weights(boxes[part], pooled.cells)[:, None])[:, 0])
        return torch.cat(features)

    def by_region(self, rows: Tensor) -> Tensor:
        """Return (rows, R, F)."""
        return self._located[rows, : len(self.pool.members)]

    def visibility(self, rows: Tensor, places: Sequence[Place]) -> Tensor:
        """Return (rows, places). Only a region can be out of sight."""
        columns = (
            torch.ones(len(rows)) if place.region is None else self._located[rows, place.region, 0]
            for place in places
        )
        return torch.stack(list(columns), dim=1)

    def masks(self, rows: Tensor) -> Tensor:
        """Return these photos' regions: (rows, R, H, W)."""
        return self.pool.masks_of(self.cells(rows))

    @cached_property
    def whitener(self) -> maths.Whitener:
        return maths.Whitener(self.pooled[self.dataset.train], self.device)

    def maps(self, rows: Tensor) -> Tensor:
        """Return these photos' feature maps: (rows, H, W, channels)."""
        return self.extractor()(self.dataset.photos.take(rows.tolist()), "maps")

    def cells(self, rows: Tensor) -> Tensor:
        """Return these photos' cells: (rows, H, W, channels)."""
        exact_from = 0 if (rows >= self.ids.border).all() else None  # as their features are cached
        return self.extractor()(self.dataset.photos.take(rows.tolist()), "cells", exact_from)


def kept_rows(n_train: int, replicate: int | None) -> Tensor | None:
    """Flag the 90% of the training photos that one seed of a comparison learns from."""
    if replicate is None:
        return None
    return torch.randperm(n_train, generator=maths.generator(replicate)) >= n_train // 10
