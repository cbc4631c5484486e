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
from mcbm.features.precision import settle_precision
from mcbm.features.regions import RegionPool, Regions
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

    @property
    def _by_region(self) -> Tensor:
        assert self.regions is not None
        return self._places[:, : self.regions.shape[0]]

    @property
    def _places(self) -> Tensor:
        assert self.regions is not None
        return self.vectors[:, self.ids.width :].unflatten(1, self.regions.stored_shape)

    def windows(self, rows: Tensor) -> Tensor:
        """Return (rows, windows, F)."""
        assert self.regions is not None
        if self.regions.windows:
            return self._places[rows, self.regions.shape[0] :]
        return RegionPool(self.regions).in_windows(self.cells(rows))

    def by_region(self, rows: Tensor) -> Tensor:
        """Return (rows, R, F)."""
        return self._by_region[rows]

    def region(self, rows: Tensor, region: int) -> Tensor:
        return self._by_region[rows, region]

    def visibility(self, rows: Tensor, regions: Sequence[int | None]) -> Tensor:
        """Return (rows, regions). None is the whole photo, which is always in sight."""
        visible = torch.cat([self._by_region[rows, :, 0], torch.ones(len(rows), 1)], dim=1)
        return visible[:, [-1 if region is None else region for region in regions]]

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
