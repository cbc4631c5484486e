"""Whether new photos differ from those of a fit, by permutation tests that need no label.

They are compared with the training photos and with the held-out ones, and must differ from both: a
model is surer of photos that it has learned from, and a test split may come from another place.
"""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from mcbm import maths
from mcbm.backbones.preprocess import Preprocess
from mcbm.data.dataset import Dataset
from mcbm.evaluation.metrics import unsure
from mcbm.features.feature_set import FeatureSet
from mcbm.model.bottleneck import Bottleneck
from mcbm.model.familiarity import Unfamiliar
from mcbm.model.heads import Head
from mcbm.model.layer import ConceptLayer
from mcbm.store.stages import stage

_KEPT, _LIT = 1000, 300  # photos of a sample; those whose light is measured
_FEATURES = 384  # Any few hundred of them show that photos look different.
_SHUFFLES = 1999
_SMALL = 0.15  # of a deviation: a change that is no larger is none, however many photos show it
_DISTANCE = 1.0  # the same for the features, as a Mahalanobis distance
LIGHT = ("darker", "brighter"), ("lower in contrast", "higher in contrast"), ("blurrier", "sharper")


@dataclass(frozen=True)
class Sample:
    """What a model has made of some photos."""

    features: Tensor
    chances: Tensor
    """(photos, K) that each concept is present."""
    probabilities: Tensor
    doubts: Tensor
    """(photos, 2): unsure, and unfamiliar."""

    @classmethod
    def of(cls, parts: Bottleneck, pooled: Tensor, values: Tensor) -> "Sample":
        known, doubted = parts.familiarity, unsure(parts, pooled, values)
        return cls(
            pooled[:, :_FEATURES].clamp(-6e4, 6e4).half(),
            ConceptLayer(parts.layer).probability(values).half(),
            Head(parts.head())(values).softmax(1).half(),
            torch.stack([doubted, Unfamiliar(known)(pooled) if known else doubted & False], 1),
        )


def _both_samples(data: Dataset, count: int) -> list[Tensor]:
    rows = data.used.nonzero()[:, 0]
    splits = rows[rows < data.n_train], rows[rows >= data.n_train]
    return [split[maths.sample_rows(len(split), count)] for split in splits]


def usual_photos(parts: Bottleneck, features: FeatureSet) -> list[Sample]:
    return [
        Sample.of(parts, features.pooled[rows], parts.layer(features.vectors[rows]))
        for rows in _both_samples(features.dataset, _KEPT)
    ]


def light_of(crops: Tensor) -> Tensor:
    """Return the measures of `LIGHT`, for crops (N, H, W, 3) of bytes."""
    grey = crops.float().mean(3)[:, None]
    fine = functional.avg_pool2d(grey, 3, 1) - grey[..., 1:-1, 1:-1]
    mean, spread = grey.mean((1, 2, 3)) + 1, grey.std((1, 2, 3)) + 1
    return torch.stack([mean, spread / mean, (fine.abs().mean((1, 2, 3)) + 0.01) / spread], 1).log()


@stage("light")
def usual_light(features: FeatureSet, view: Preprocess) -> list[Tensor]:
    data = features.dataset

    def light(row: int) -> Tensor:
        return light_of(view.stack([data.photos.open(row)]))

    with ThreadPoolExecutor(4) as pool:
        return [
            torch.cat(list(pool.map(light, rows.tolist()))) for rows in _both_samples(data, _LIT)
        ]


class Moves(NamedTuple):
    """For each column."""

    direction: Tensor
    """1 if its mean has risen against both samples, -1 if it has fallen, and else 0."""
    chance: Tensor
    """That any of the columns would move so far if nothing had changed (Westfall and Young)."""

    def beyond(self, chance: float) -> Tensor:
        return self.direction * (self.chance < chance)


def moves(new: Tensor, usual: list[Tensor]) -> Moves:
    """Compare the columns' means."""
    directions, chances = [], []
    for old in usual:
        both = _together(new, old)
        gaps = _gaps(maths.standardise(both), len(both) - len(old))
        directions.append(gaps[0].sign() * (gaps[0].abs() > _SMALL))
        chances.append((gaps.abs().amax(1, keepdim=True) >= gaps[0].abs() - 1e-5).float().mean(0))
    agreed = (torch.stack(directions) == directions[0]).all(0)
    return Moves(directions[0].long() * agreed, torch.stack(chances).amax(0))


def look_has_changed(new: Tensor, usual: list[Tensor], chance: float) -> bool:
    """Compare mean features, by Hotelling's statistic with a ridge."""

    def differs(old: Tensor) -> bool:
        both = _together(new, old)
        both = both - both.mean(0)
        variances, axes = torch.linalg.eigh(both.T @ both / len(both))
        whitened = both @ axes / (variances.relu() + 0.1 * variances.mean() + 1e-12).sqrt()
        gaps = _gaps(whitened, len(both) - len(old)).square().sum(1)
        rare = (gaps >= gaps[0]).float().mean() < chance
        return bool(rare and gaps[0] - gaps[1:].mean() > _DISTANCE**2)

    return all(map(differs, usual))


def _together(new: Tensor, old: Tensor) -> Tensor:
    return torch.cat([new[maths.sample_rows(len(new), 4 * _KEPT)].float(), old.float()])


def _gaps(centred: Tensor, count: int) -> Tensor:
    """Return how far the first rows' mean lies from the others'; and then the same for shuffles."""
    rows = torch.rand(_SHUFFLES + 1, len(centred), generator=maths.generator(0)).topk(count).indices
    rows[0] = torch.arange(count)
    chosen = torch.zeros(len(rows), len(centred)).scatter_(1, rows, 1)
    return chosen @ centred / (count * (1 - count / len(centred)))
