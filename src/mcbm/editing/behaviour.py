"""Knowing a concept again in another fit, by the photos on which it is present."""

import math
from collections.abc import Collection
from dataclasses import dataclass

import scipy
import torch
from torch import Tensor

from mcbm.concepts.concept_set import ConceptSet
from mcbm.data.dataset import Dataset
from mcbm.features.feature_set import FeatureSet
from mcbm.model.layer import ConceptLayer

_FEWEST_PHOTOS, _PER_CLASS, _MOST_PHOTOS = 1024, 4, 4096
_SURE = 0.75  # the correlation that a match exceeds by two standard errors


@dataclass(frozen=True)
class Behaviour:
    ids: list[str]
    photos: Tensor
    """The starts of their digests, as rising numbers."""
    chances: Tensor
    """(photos, ids) that the concept is present; NaN where that is not known."""

    @staticmethod
    def rows_of(data: Dataset) -> list[int]:
        """Choose the photos of the lowest digests, so that two data sets pick those they share."""
        count = min(max(_FEWEST_PHOTOS, _PER_CLASS * len(data.classes)), _MOST_PHOTOS)
        row_of = {digest: row for row, digest in enumerate(data.photos.digests)}
        return [row_of[digest] for digest in sorted(row_of)[:count]]

    @classmethod
    def of(cls, concept_set: ConceptSet, seen: FeatureSet) -> "Behaviour":
        rows, layer = cls.rows_of(seen.dataset), ConceptLayer(concept_set.layer)
        photos = torch.tensor([int(seen.dataset.photos.digests[row][:15], 16) for row in rows])
        chances = layer.probability(concept_set.layer(seen.vectors[rows]))
        return cls([concept.id for concept in concept_set.concepts], photos, chances.half())

    def on(self, photos: Tensor) -> Tensor:
        rows = torch.searchsorted(self.photos, photos).clamp_max(len(self.photos) - 1)
        return self.chances[rows].where((self.photos[rows] == photos)[:, None], torch.nan)

    def remembering(self, earlier: "Behaviour", ids: Collection[str]) -> "Behaviour":
        """Add those of these `ids` that only an earlier fit had. A later one may have them too."""
        lost = [
            k
            for k, concept_id in enumerate(earlier.ids)
            if concept_id in ids and concept_id not in self.ids
        ]
        chances = torch.cat([self.chances, earlier.on(self.photos)[:, lost]], dim=1)
        return Behaviour([*self.ids, *(earlier.ids[k] for k in lost)], self.photos, chances)


def likeness(old: Behaviour, new: Behaviour) -> Tensor:
    """Return (old, new): the correlation of two concepts if it is clearly high, and else 0."""
    x, y = old.on(new.photos).double(), new.chances.double()
    known = x.isfinite().double()
    n, centred = known.sum(0)[:, None], (x - x.nanmean(0)).nan_to_num()
    spread = known.T @ y**2 - (known.T @ y) ** 2 / n
    r = (centred.T @ y / (centred.square().sum(0)[:, None] * spread).sqrt()).nan_to_num(0, 0, 0)
    r = r.clamp(-1, 1) * (r > (math.atanh(_SURE) + 2 / (n - 3).clamp_min(0).sqrt()).tanh())
    # The very same concept wins over a copy of itself, also if it is never present.
    place = {concept_id: k for k, concept_id in enumerate(new.ids)}
    for j, k in (
        (j, place[concept_id]) for j, concept_id in enumerate(old.ids) if concept_id in place
    ):
        if n[j] > 0 and (x[:, j] - y[:, k]).nan_to_num().abs().max() < 0.01:
            r[j, k] = 2
    return r


def pair_up(alike: Tensor) -> dict[int, int]:
    """Match new concepts to old ones, one to one, so that their `likeness` is greatest."""
    pairs = zip(*scipy.optimize.linear_sum_assignment(alike.numpy(), maximize=True), strict=True)
    return {int(new): int(old) for old, new in pairs if alike[old, new] > 0}
