"""Labels that a probe doubts, when it was fitted without them."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from mcbm import maths
from mcbm.model.heads import fit_temperature
from mcbm.store.cache import scratch

_RIDGES = (0.03, 0.1, 0.3, 1.0, 3.0, 10.0)  # of the features' mean variance
_ODDS = 3.0  # of another class against the label


@dataclass(frozen=True)
class Doubt:
    row: int
    suggested: int
    probability: float
    """Of the suggested class."""


class LeftOut:
    """A ridge classifier's scores for each of `rows`, as if it were fitted without that one.

    Its squared loss is little moved by wrong labels, and leaving one out has a closed form.
    """

    def __init__(self, features: Tensor, labels: Tensor, rows: Tensor) -> None:
        self._features, self._labels, self._count = features, labels, len(rows)
        self._mean = maths.moments(lambda part: features[rows[part]], len(rows))[0]
        self._shares = labels[rows].bincount(minlength=int(labels.max()) + 1) / len(rows)
        gram = torch.zeros(len(self._mean), len(self._mean), dtype=torch.float64)
        sums = torch.zeros(len(self._shares), len(self._mean))
        for part in rows.split(maths.CHUNK):
            x = features[part] - self._mean
            gram += x.T @ x
            sums.index_add_(0, labels[part], x)
        self._variances, self._axes = (factor.float() for factor in torch.linalg.eigh(gram))
        self._sums = sums @ self._axes

    def __call__(self, rows: Tensor, ridge: float) -> Tensor:
        """Return (rows, classes)."""
        x = (self._features[rows] - self._mean) @ self._axes
        solved = x / (self._variances + ridge * self._variances.mean() + 1e-12)
        leverage = ((solved * x).sum(1, keepdim=True) + 1 / self._count).clamp(max=1 - 1e-6)
        scores = solved @ self._sums.T + self._shares
        one_hot = torch.zeros_like(scores).scatter_(1, self._labels[rows, None], 1)
        return (scores - leverage * one_hot) / (1 - leverage)


def doubtful_labels(features: Tensor, labels: Tensor, rows: Tensor) -> list[Doubt]:
    """Return those of `rows` that score clearly higher for another class, the likeliest first."""
    raw, features = features, scratch(*features.shape)
    for block in maths.chunks(len(raw)):  # A root tames the few large features of a ReLU network.
        features[block] = functional.normalize(raw[block].sign() * raw[block].abs().sqrt())
    left_out, sample = LeftOut(features, labels, rows), rows[maths.sample_rows(len(rows), 8192)]
    ridge = max(_RIDGES, key=lambda r: int((left_out(sample, r).argmax(1) == labels[sample]).sum()))
    temperature, doubts = fit_temperature(left_out(sample, ridge), labels[sample]), []
    for part in rows.split(maths.CHUNK):
        logits = left_out(part, ridge) / temperature
        chances, suggested = logits.softmax(1).max(1)
        gaps = logits.amax(1) - logits.gather(1, labels[part, None])[:, 0]
        for k in (gaps > math.log(_ODDS)).nonzero()[:, 0].tolist():
            doubts.append(Doubt(int(part[k]), int(suggested[k]), float(chances[k])))
    return sorted(doubts, key=lambda doubt: -doubt.probability)
