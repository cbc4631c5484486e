"""A data set with its features."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from mcbm import maths
from mcbm.data.dataset import Dataset
from mcbm.data.sampling import training_sample
from mcbm.features.extract import Extractor, FeatureIds, channel_of
from mcbm.features.place import PHOTO, Place
from mcbm.features.regions import PooledCells, RegionPool, Regions, box_weights
from mcbm.store.cache import scratch
from mcbm.store.records import key

_SURVEYED = 512  # photos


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
    def of(cls, extract: Extractor, dataset: Dataset) -> "FeatureSet":
        vectors = extract(dataset.photos)
        return cls(dataset, vectors, extract.ids, extract.backbone.device, lambda: extract)

    def with_regions(self, regions: Regions | None) -> "FeatureSet":
        if regions is None:
            return self
        photos, width = self.dataset.photos, self.ids.width
        region_width = math.prod(regions.stored_shape)
        vectors = scratch(len(photos), width + region_width)
        vectors[:, :width] = self.pooled
        self.extractor()(photos, regions, vectors[:, width:].unflatten(1, regions.stored_shape))
        ids = replace(self.ids, regions=channel_of(regions), region_width=region_width)
        return replace(self, vectors=vectors, ids=ids, regions=regions)

    @cached_property
    def cache_key(self) -> str:
        data, ids = self.dataset, self.ids
        encoders = ids.encoder, ids.then if ids.then and ids.then[1] < len(data.photos) else None
        sizes = data.n_train, data.n_val, *data.excluded
        normal = [] if data.normal is None else [{"normal": data.normal}]
        return key(encoders, ids.regions, data.photos.ids, data.labels, *sizes, *normal)

    @cached_property
    def seen(self) -> "FeatureSet":
        """This set without its test photos: all that fitting may look at."""
        data, rows = self.dataset, self.dataset.seen
        photos = data.photos.take(range(rows.stop))
        excluded = tuple(row for row in data.excluded if row < rows.stop)
        data = replace(data, photos=photos, labels=data.labels[rows], excluded=excluded)
        return replace(self, dataset=data, vectors=self.vectors[rows])

    def pooled_in_use(self) -> tuple[Tensor, Tensor, int]:
        """Return the pooled features and labels of photos not excluded, and how many train."""
        data = self.dataset
        rows = data.used if data.excluded else slice(None)
        return self.pooled[rows], data.labels[rows], int(data.used[data.train].sum())

    def of_vectors(self, vectors: Tensor) -> "FeatureSet":
        """Return a set that has these rows, which are of no listed photos, to train on."""
        labels = torch.zeros(len(vectors), dtype=torch.long)
        data = Dataset(self.dataset.photos.take([]), labels, self.dataset.classes, len(labels), 0)
        return replace(self, dataset=data, vectors=vectors)

    @property
    def train(self) -> Tensor:
        return self.vectors[self.dataset.train]

    @property
    def learned(self) -> maths.Rows:
        """The training rows that are not excluded. Means and scales come from these."""
        return self._in_use(self.train)

    @property
    def learned_pooled(self) -> maths.Rows:
        return self._in_use(self.pooled[self.dataset.train])

    def _in_use(self, train: Tensor) -> maths.Rows:
        used = self.dataset.used[self.dataset.train]
        return train if used.all() else maths.Picked(train, used.nonzero()[:, 0])

    @property
    def test(self) -> Tensor:
        return self.vectors[self.dataset.test]

    @property
    def pooled(self) -> Tensor:
        return self.vectors[:, : self.ids.width]

    @cached_property
    def pooled_moments(self) -> tuple[Tensor, Tensor]:
        """The training photos' mean, and their typical distance from it."""
        mean, spread = maths.moments((rows := self.learned_pooled).__getitem__, len(rows))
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
        return maths.Whitener(self.learned_pooled, self.device)

    def maps(self, rows: Tensor) -> Tensor:
        """Return these photos' feature maps: (rows, H, W, channels)."""
        return self.extractor()(self.dataset.photos.take(rows.tolist()), "maps")

    def cells(self, rows: Tensor) -> Tensor:
        """Return these photos' cells: (rows, H, W, channels)."""
        return self.extractor()(self.dataset.photos.take(rows.tolist()), "cells")

    @cached_property
    def surveyed(self) -> tuple[Tensor, Tensor]:
        """A sample of training rows, and their cells. A fit maps many sets of concepts on them."""
        return (rows := training_sample(self.dataset, _SURVEYED)), self.cells(rows)


def kept_rows(n_train: int, replicate: int | None) -> Tensor | None:
    """Flag the 90% of the training photos that one seed of a comparison learns from."""
    if replicate is None:
        return None
    return torch.randperm(n_train, generator=maths.generator(replicate)) >= n_train // 10
