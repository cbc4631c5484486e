"""The concept layer: from features to standardised concept logits (paper, equation 3)."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate

import torch
from torch import Tensor, nn
from torch.nn import functional

from mcbm import maths
from mcbm.features.place import Place

Targets = Callable[[slice], Tensor]
"""Gives some rows' labels, (rows, K): from 0 for absent to 1 for present, NaN if not known."""

WORD_SOFTNESS = 4.0
_AT_ONCE = 128  # photos


@dataclass(frozen=True)
class Probes:
    """Linear probes that read one place. Each adds to one concept."""

    place: Place
    concept: Tensor
    weight: Tensor
    """(probes, the place's features)"""
    rectified: Tensor
    """Flags those whose output is cut off at zero."""
    scale: Tensor
    """Multiplies the output."""

    @classmethod
    def of(cls, place: Place, weight: Tensor) -> "Probes":
        """Make each probe a concept of its own."""
        one = torch.ones(len(weight))
        return cls(place, torch.arange(len(weight)), weight, one < 0, one)

    @property
    def rows(self) -> tuple[Tensor, ...]:
        return self.concept, self.weight, self.rectified, self.scale

    def mixed(self, new: Tensor, old: Tensor, factor: Tensor) -> "Probes":
        """Make each `new` concept the sum of its `old` ones, times their factors."""
        probes, pairs = (self.concept[:, None] == old).nonzero().T
        selected = Probes(self.place, *(rows[probes] for rows in self.rows))
        return replace(selected, concept=new[pairs], scale=selected.scale * factor[pairs])


def by_place(groups: Iterable[Probes]) -> list[Probes]:
    """Return one group for each place that has any probes, in the places' order."""
    same: dict[Place, list[tuple[Tensor, ...]]] = {}
    for group in sorted(groups, key=lambda group: group.place.order):
        if len(group.concept):
            same.setdefault(group.place, []).append(group.rows)
    return [Probes(place, *map(torch.cat, zip(*rows, strict=True))) for place, rows in same.items()]


@dataclass(frozen=True)
class Layer:
    """Every tensor has one row per concept."""

    weight: Tensor
    """On the pooled features. It is zero for a concept that has only probes."""
    bias: Tensor
    present: Tensor
    """The mean value on photos that have the concept."""
    absent: Tensor
    sharpness: Tensor
    """The log-odds of "present" per unit of value, from the point between those means."""
    floor: Tensor | None = None
    """If values are an SAE's codes instead of logits: the value of a silent latent."""
    probes: list[Probes] = field(default_factory=list)
    costs: Tensor | None = None
    """(K, 2, C): the head's penalty for counting a concept for, and against, each class."""
    softness: Tensor | None = None
    """If the finished model centres values on presence: how soon each levels off; NaN for never."""
    bend: Tensor | None = None
    """(K, 4): the centre, the softness and the gains above and below, of `ConceptLayer.bent`."""
    threshold: Tensor | None = None
    """The value between absent and present, if that is not half-way between their means."""

    def __call__(self, features: Tensor) -> Tensor:
        module = ConceptLayer(self)  # Windows' chances take 49 times the room of the values.
        return torch.cat([module(part) for part in features.split(_AT_ONCE)])

    def _rows(self) -> dict[str, Tensor]:
        return {name: rows for name, rows in vars(self).items() if isinstance(rows, Tensor)}

    @property
    def probed(self) -> set[int]:
        """The concepts that have probes, and so a map of their own."""
        return {k for group in self.probes for k in group.concept.tolist()}

    def _mixed(self, new: Tensor, old: Tensor, factor: Tensor) -> list[Probes]:
        return by_place(group.mixed(new, old, factor) for group in self.probes)

    def take(self, concepts: Tensor | list[int] | slice) -> "Layer":
        old = torch.arange(len(self.bias))[concepts]
        probes = self._mixed(torch.arange(len(old)), old, torch.ones(len(old)))
        return Layer(**{name: rows[old] for name, rows in self._rows().items()}, probes=probes)

    @staticmethod
    def joined(layers: Sequence["Layer"]) -> "Layer":
        """Return the concepts of all, in order."""
        shifts = accumulate((len(layer.bias) for layer in layers), initial=0)
        probes = by_place(
            replace(group, concept=group.concept + shift)
            for layer, shift in zip(layers, shifts, strict=False)
            for group in layer.probes
        )
        if shapes := [layer.costs.shape[1:] for layer in layers if layer.costs is not None]:
            layers = [layer.with_costs(shapes[0][-1]) for layer in layers]
        if any(layer.softness is not None for layer in layers):
            layers = [layer.with_softness(WORD_SOFTNESS) for layer in layers]
        rows = {name: torch.cat([x._rows()[name] for x in layers]) for name in layers[0]._rows()}
        return Layer(**rows, probes=probes)

    def replaced(self, concepts: list[int], new: "Layer") -> "Layer":
        """Put the concepts of `new` in the places of these."""
        order = torch.arange(len(self.bias))
        order[concepts] = len(order) + torch.arange(len(concepts))
        return Layer.joined([self, new]).take(order)

    def with_costs(self, classes: int) -> "Layer":
        plain = torch.ones(len(self.bias), 2, classes)
        return replace(self, costs=plain if self.costs is None else self.costs)

    def with_softness(self, default: float) -> "Layer":
        plain = torch.full_like(self.bias, default)
        return replace(self, softness=plain if self.softness is None else self.softness)

    def averaged(self) -> "Layer":
        """Return one concept that is the mean of all."""
        old = torch.arange(count := len(self.bias))
        probes = self._mixed(0 * old, old, torch.ones(count) / count)
        rows = {name: rows.mean(0, keepdim=True) for name, rows in self._rows().items()}
        if self.costs is not None:  # It speaks for a class if any did, and against it if all did.
            rows["costs"] = torch.stack([self.costs[:, 0].amin(0), self.costs[:, 1].amax(0)])[None]
        return Layer(**rows, probes=probes)

    def minus(self, other: "Layer", factors: Tensor) -> "Layer":
        """Subtract from each concept the other layer's, times the factors (K, other's K)."""
        new, old = factors.nonzero().T
        probes = by_place([*self.probes, *other._mixed(new, old, -factors[new, old])])
        weight, bias = self.weight - factors @ other.weight, self.bias - factors @ other.bias
        return replace(self, weight=weight, bias=bias, probes=probes)

    def standardised(self, features: maths.Rows) -> "Layer":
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
            probes=[replace(p, scale=p.scale / std[p.concept]) for p in self.probes],
        )


class ProbeModule(nn.Module):
    """A layer's `Probes` as a module: from what `RegionPool` gives to each probe's output."""

    concept: Tensor
    rectified: Tensor
    scale: Tensor

    def __init__(self, groups: Sequence[Probes]) -> None:
        super().__init__()
        concept, weight, *rest = map(torch.cat, zip(*(group.rows for group in groups), strict=True))
        self.weight = nn.Parameter(weight, False)
        for name, rows in zip(("concept", "rectified", "scale"), (concept, *rest), strict=True):
            self.register_buffer(name, rows)
        self._places = [group.place for group in groups]
        self._counts = [len(group.concept) for group in groups]

    def by_place(self) -> Iterator[tuple[Place, Tensor]]:
        return zip(self._places, self.weight.split(self._counts), strict=True)

    def forward(self, located: Tensor) -> Tensor:
        parts = [
            place.outputs(place.read(located).to(weight.dtype), weight)
            for place, weight in self.by_place()
        ]
        outputs = torch.cat(parts, dim=1)
        return torch.where(self.rectified, outputs.relu(), outputs) * self.scale


class ConceptLayer(nn.Module):
    """A `Layer` as a module."""

    present: Tensor
    absent: Tensor
    sharpness: Tensor
    floor: Tensor | None
    bend: Tensor | None
    threshold: Tensor | None

    def __init__(self, layer: Layer) -> None:
        super().__init__()
        self.weight, self.bias = nn.Parameter(layer.weight, False), nn.Parameter(layer.bias, False)
        for name in ("present", "absent", "sharpness", "floor", "bend", "threshold"):
            self.register_buffer(name, getattr(layer, name))
        self.probes = ProbeModule(layer.probes) if layer.probes else None

    def forward(self, pooled: Tensor, regions: Tensor | None = None) -> Tensor:
        """Map features (N, D), and any region features (N, R, F), to concept values (N, K).

        `pooled` may also be the rows of a `FeatureSet`, which hold both.
        """
        width = self.weight.shape[1]
        values = functional.linear(
            pooled[..., :width].to(self.weight.dtype), self.weight, self.bias
        )
        if self.probes is not None:
            if regions is None:
                size = self.probes.weight.shape[1]
                regions = pooled[:, width:].unflatten(1, ((pooled.shape[1] - width) // size, size))
            outputs = self.probes(regions)
            values = values.scatter_add(1, self.probes.concept.expand_as(outputs), outputs)
        return self.bent(values if self.floor is None else values.maximum(self.floor))

    def bent(self, scores: Tensor) -> Tensor:
        """Apply a rising curve that passes zero at its centre, and levels off on both sides."""
        if self.bend is None:
            return scores
        centre, softness, above, below = self.bend.unbind(1)
        lead = scores - centre
        return torch.where(lead > 0, above, below) * lead / (1 + softness * lead.abs())

    @property
    def border(self) -> Tensor:
        """The value above which a concept is present."""
        return (self.present + self.absent) / 2 if self.threshold is None else self.threshold

    def probability(self, values: Tensor) -> Tensor:
        """Return the chance of presence: a half at the border, and symmetric at the two means."""
        lead, typical = values - self.border, self.sharpness * (self.present - self.absent) / 2
        reach = torch.where(lead > 0, self.present - self.border, self.border - self.absent)
        return (typical * lead / reach).sigmoid()


def calibrated(
    weight: Tensor, bias: Tensor, features: maths.Rows, labels: Targets, rectify: bool = False
) -> Layer:
    """Standardise a linear map, and learn from `labels` what its values mean."""
    one, floor = torch.ones_like(bias), torch.zeros_like(bias) if rectify else None
    layer = Layer(weight, bias, one, -one, one, floor).standardised(features)
    return described(layer, features, labels)


def described(layer: Layer, features: maths.Rows, labels: Targets) -> Layer:
    """Learn from `labels` which values mean present and absent."""
    sums = torch.zeros(2, 3, len(layer.bias))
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


def directions_of(layer: Layer, features: maths.Rows) -> Tensor:
    """Return how the pooled features move, on average, with each concept: (K, D)."""
    sample = features[maths.sample_rows(len(features), maths.CHUNK)]
    pooled = sample[:, : layer.weight.shape[1]]
    return layer(sample).T @ (pooled - pooled.mean(0)) / len(sample)
