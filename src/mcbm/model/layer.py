"""The concept layer: from features to standardised concept logits (paper, equation 3)."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn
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
    floor: Tensor | None = None
    """If values are an SAE's codes instead of logits: the value of a silent latent."""

    def __call__(self, features: Tensor) -> Tensor:
        return ConceptLayer(self)(features)

    def _rows(self) -> dict[str, Tensor]:
        return {name: rows for name, rows in vars(self).items() if rows is not None}

    def take(self, concepts: Tensor | list[int]) -> "Layer":
        return Layer(**{name: rows[concepts] for name, rows in self._rows().items()})

    def beside(self, other: "Layer") -> "Layer":
        theirs = other._rows()
        return Layer(**{n: torch.cat([rows, theirs[n]]) for n, rows in self._rows().items()})

    def averaged(self) -> "Layer":
        """Return one concept that is the mean of all."""
        return Layer(**{name: rows.mean(0, keepdim=True) for name, rows in self._rows().items()})

    def standardised(self, features: Tensor) -> "Layer":
        """Rescale to mean 0 and deviation 1 on these features.

        Codes are centred too. Left at zero, they would add nothing to most classes, and a dense
        head would pass for one of NCC below 1.
        """
        mean, std = maths.moments(lambda rows: self(features[rows]), len(features))
        std = torch.where(std > 1e-9, std, 1)
        return replace(
            self,
            weight=self.weight / std[:, None],
            bias=(self.bias - mean) / std,
            present=(self.present - mean) / std,
            absent=(self.absent - mean) / std,
            sharpness=self.sharpness * std,
            floor=None if self.floor is None else (self.floor - mean) / std,
        )


class ConceptLayer(nn.Module):
    """A `Layer` as a module, which shares its tensors."""

    present: Tensor
    absent: Tensor
    sharpness: Tensor
    floor: Tensor | None

    def __init__(self, layer: Layer) -> None:
        super().__init__()
        self.weight, self.bias = nn.Parameter(layer.weight, False), nn.Parameter(layer.bias, False)
        for name in ("present", "absent", "sharpness", "floor"):
            self.register_buffer(name, getattr(layer, name))

    def forward(self, pooled: Tensor, regions: Tensor | None = None) -> Tensor:
        """Map features (N, D), and any region features (N, R, E), to concept values (N, K).

        The weight's columns are the D features and then each region's E, so a concept of one
        region has zeros elsewhere. Rows that are already joined in this order can go in `pooled`.
        """
        features = pooled if regions is None else torch.cat([pooled, regions.flatten(1)], dim=1)
        values = functional.linear(features.to(self.weight.dtype), self.weight, self.bias)
        return values if self.floor is None else values.maximum(self.floor)

    def probability(self, values: Tensor) -> Tensor:
        return (self.sharpness * (values - (self.present + self.absent) / 2)).sigmoid()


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
    one, floor = torch.ones_like(bias), torch.zeros_like(bias) if rectify else None
    layer = Layer(weight, bias, one, -one, one, floor).standardised(features)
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
