"""The concept layer: from features to standardised concept logits (paper, equation 3)."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn import functional

from mcbm import maths

Targets = Callable[[slice], Tensor]
"""Gives some rows' labels, (rows, K): from 0 for absent to 1 for present, NaN if not known."""

_RESIDENT_BELOW = 2**26  # labels; more are computed again on every pass


@dataclass(frozen=True)
class Layer:
    """Every tensor has one row per concept."""

    weight: Tensor
    bias: Tensor
    present: Tensor
    """The mean value on photos that have the concept."""
    absent: Tensor
    sharpness: Tensor
    """The log-odds of "present" per unit of value, from the point between those means."""
    rectify: bool = False
    """Whether values are sparse codes, cut at zero, instead of logits."""

    def __call__(self, features: Tensor) -> Tensor:
        values = functional.linear(features, self.weight, self.bias)
        return values.relu() if self.rectify else values

    def probability(self, values: Tensor) -> Tensor:
        return (self.sharpness * (values - (self.present + self.absent) / 2)).sigmoid()

    def _rows(self) -> tuple[Tensor, ...]:
        return self.weight, self.bias, self.present, self.absent, self.sharpness

    def take(self, concepts: Tensor | list[int]) -> "Layer":
        weight, bias, present, absent, sharpness = (rows[concepts] for rows in self._rows())
        return Layer(weight, bias, present, absent, sharpness, self.rectify)

    def beside(self, other: "Layer") -> "Layer":
        pairs = zip(self._rows(), other._rows(), strict=True)
        weight, bias, present, absent, sharpness = map(torch.cat, pairs)
        return Layer(weight, bias, present, absent, sharpness, self.rectify)

    def standardised(self, features: Tensor) -> "Layer":
        """Rescale to deviation 1 and, unless rectified, mean 0 on these features."""
        mean, std = maths.moments(lambda rows: self(features[rows]), len(features))
        mean, std = mean * (not self.rectify), torch.where(std > 1e-9, std, 1)
        return replace(
            self,
            weight=self.weight / std[:, None],
            bias=(self.bias - mean) / std,
            present=(self.present - mean) / std,
            absent=(self.absent - mean) / std,
            sharpness=self.sharpness * std,
        )


def fit_logits(
    features: Tensor, targets: Targets, whitener: maths.Whitener, ridge: float, passes: int
) -> tuple[Tensor, Tensor]:
    """Minimise cross-entropy over the known labels; return the weight (K, D) and the bias.

    Within a concept, present and absent labels weigh the same in total. `ridge` is the penalty
    per label, so a concept with fewer labels is held closer to zero.
    """
    n, device = len(features), whitener.mean.device
    concepts = targets(slice(0, 1)).shape[1]
    ones, zeros = torch.zeros(2, concepts, device=device)
    for rows in maths.chunks(n):
        labels = targets(rows).to(device)
        ones += labels.nansum(0)
        zeros += (1 - labels).nansum(0)
    typical = float((ones + zeros).mean().clamp_min(1))
    each_side = (ones + zeros) / 2 * n / typical

    def weights(rows: slice) -> tuple[Tensor, Tensor]:
        labels = targets(rows).to(device)
        present = labels.nan_to_num(0) * (each_side / ones.clamp_min(1e-6))
        return present, present + (1 - labels).nan_to_num(0) * (each_side / zeros.clamp_min(1e-6))

    resident = {
        r.start: weights(r) for r in maths.chunks(n if n * concepts < _RESIDENT_BELOW else 0)
    }

    def loss(rows: slice, logits: Tensor) -> tuple[Tensor, Tensor]:
        present, known = resident.get(rows.start) or weights(rows)
        value = (known * functional.softplus(logits) - present * logits).sum()
        return value, known * logits.sigmoid() - present

    return whitener.fit(features, concepts, loss, ridge / typical, passes, curvature=0.2)


def calibrated(
    weight: Tensor, bias: Tensor, features: Tensor, labels: Targets, rectify: bool = False
) -> Layer:
    """Standardise a linear map, and learn from `labels` what its values mean."""
    one = torch.ones_like(bias)
    layer = Layer(weight, bias, one, -one, one, rectify).standardised(features)
    sums = torch.zeros(2, 3, len(bias))
    for rows in maths.chunks(len(features)):
        values, known = layer(features[rows]), labels(rows)
        for side, members in enumerate((known > 0.5, known <= 0.5)):
            chosen = values * members
            sums[side] += torch.stack([members.sum(0), chosen.sum(0), chosen.square().sum(0)])
    means = sums[:, 1] / sums[:, 0].clamp_min(1)
    variance = (sums[:, 2] / sums[:, 0].clamp_min(1) - means**2).mean(0).clamp_min(0.05)
    usable = (means[0] > means[1]) & (sums[:, 0] > 0).all(0)
    present, absent = torch.where(usable, means[0], 1), torch.where(usable, means[1], -1)
    sharpness = torch.where(usable, (present - absent) / variance, 1)
    return replace(layer, present=present, absent=absent, sharpness=sharpness)


def patterns(layer: Layer, features: Tensor) -> Tensor:
    """Return how the features move, on average, with each concept: (K, D)."""
    sample = features[maths.sample_rows(len(features), maths.CHUNK)]
    return layer(sample).T @ (sample - sample.mean(0)) / len(sample)
