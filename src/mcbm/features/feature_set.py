"""A data set with its features."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from mcbm import maths
from mcbm.data.dataset import Dataset
from mcbm.features.extract import Extractor, FeatureIds
from mcbm.store.records import key


@dataclass(frozen=True)
class FeatureSet:
    dataset: Dataset
    vectors: Tensor
    """(photos, features), memory-mapped."""
    ids: FeatureIds
    device: torch.device
    extractor: Callable[[], Extractor]
    """Opens the backbone, which cached features do not need."""

    @classmethod
    def of(cls, extract: Extractor, dataset: Dataset, exact_from: int | None) -> "FeatureSet":
        """Rows from `exact_from` on get the precision of `predict`."""
        vectors = extract(dataset.photos, exact_from=exact_from)
        ids = extract.ids(dataset.photos, exact_from)
        return cls(dataset, vectors, ids, extract.backbone.device, lambda: extract)

    @cached_property
    def cache_key(self) -> str:
        data, ids = self.dataset, self.ids
        exact = (ids.rest, ids.border) if ids.border < len(data.photos) else None
        encoders = (ids.first, exact) if ids.first != ids.rest else (ids.first, None)
        return key(encoders, data.photos.digests, data.labels, data.n_train, data.n_val)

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

    @cached_property
    def whitener(self) -> maths.Whitener:
        return maths.Whitener(self.train, self.device)

    def maps(self, rows: Tensor) -> Tensor:
        """Return these photos' feature maps: (rows, H, W, channels)."""
        return self.extractor()(self.dataset.photos.take(rows.tolist()), "maps")


def kept_rows(n_train: int, replicate: int | None) -> Tensor | None:
    """Flag the 90% of the training photos that one seed of a comparison learns from."""
    if replicate is None:
        return None
    return torch.randperm(n_train, generator=maths.generator(replicate)) >= n_train // 10
