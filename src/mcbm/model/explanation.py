"""One decision, as a sum of concepts."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import torch
from PIL import Image
from torch import Tensor

from mcbm.errors import McbmError
from mcbm.model.concept import Concept, Kind, find_concept
from mcbm.model.heads import Head
from mcbm.model.layer import ConceptLayer

_FEWEST_SHOWN = 5
_COVERED = 0.95

Changes = Mapping[str, float | str]


@dataclass(frozen=True)
class Contribution:
    concept: str
    value: float
    """In deviations from the average photo. If it is grounded, above zero is present."""
    contribution: float
    probability: float
    """That the concept is present."""
    weak: bool
    """Whether the name failed its check, or is a neutral one."""
    checked: bool = True
    region: str | None = None
    """The name of the region that it reads, if that has one."""
    peak: tuple[float, float] | None = None
    """Where its map is highest, as (x, y) fractions of the upright, uncropped photo."""
    named: bool = False
    """Whether it detects what its name says, and so counts towards the share in words."""
    kind: Kind = "named"
    seen_in: list[str] = field(default_factory=list)
    """The classes of most of the training photos that have it."""

    @property
    def title(self) -> str:
        present = self.probability > 0.5
        marks = {
            "below average": present and self.value < 0,
            "probably absent": not present and self.value > 0,
            "weak name": self.weak and self.kind != "pattern",
            "not checked": not self.checked,
        }
        said = ", ".join(mark for mark, holds in marks.items() if holds)
        negated = not present and self.value < 0
        return "NOT " * negated + self.concept + f" ({said})" * bool(said)


@dataclass(frozen=True)
class Flip:
    """The smallest change of concepts that was found to give another class."""

    label: str
    changes: dict[str, str]
    """Concept names to "present" or "absent", as `explain` takes them."""


class Pictures(NamedTuple):
    photo: Image.Image
    box: tuple[float, float, float, float]
    """The crop that the model saw, as fractions."""
    maps: list[Tensor | None]
    """Over that crop, for each contribution."""
    patches: list[list[str]]
    """For each contribution that is shown by example: like patches, as data URLs."""


@dataclass(frozen=True)
class Explanation:
    """`bias`, the contributions and `rest` sum to `logit`."""

    label: str
    probability: float
    logit: float
    bias: float
    contributions: list[Contribution]
    rest: float
    flip: Flip | None
    _pictures: "Pictures | None" = field(default=None, repr=False, compare=False)
    unfamiliar: bool | None = None
    """As in `Prediction`."""
    named_share: float = 0.0
    """How much of what speaks for the class comes from named concepts that are present."""

    def to_dict(self) -> dict[str, Any]:
        return {
            **{name: getattr(self, name) for name in ("label", "probability", "logit", "bias")},
            "contributions": [asdict(item) for item in self.contributions],
            "rest": self.rest,
            "flip": self.flip and asdict(self.flip),
            "unfamiliar": self.unfamiliar,
            "named_share": self.named_share,
        }

    def save(self, path: str | Path) -> None:
        """Write the figure as PNG, SVG or PDF, by the file's extension."""
        from mcbm.model import drawing

        drawing.save(self._figure(), path)

    def _repr_png_(self) -> bytes:
        from mcbm.model import drawing

        return drawing.render(self._figure(), "png")

    def _figure(self) -> Any:
        from mcbm.model import drawing

        title = f"{self.label} ({self.probability:.0%}), {self.named_share:.0%} in words"
        return drawing.explanation(title + ", unfamiliar" * bool(self.unfamiliar), self)


def support(layer: ConceptLayer, values: Tensor, weights: Tensor) -> Tensor:
    """Return each present concept's share of all that speaks for a class. All are (..., K)."""
    speaking = (values * weights).relu()
    present = (values > 0) & (values > layer.border)
    return speaking * present / speaking.sum(-1, keepdim=True).clamp_min(1e-12)


def intervene(
    concepts: Sequence[Concept], layer: ConceptLayer, values: Tensor, changes: Changes
) -> Tensor:
    """Return a copy of the values (..., K) with some concepts set."""
    values = values.clone()
    for name, given in changes.items():
        k = find_concept(concepts, name)
        if (word := str(given).strip().lower()) in ("present", "absent"):
            # A concept that is more clearly so than usual stays as it is.
            limit = {"min": layer.present[k]} if word == "present" else {"max": layer.absent[k]}
            values[..., k] = values[..., k].clamp(**limit)
            continue
        try:
            value = float(given)
        except (TypeError, ValueError):
            value = math.nan
        if not abs(value) < 1e6:
            raise McbmError(
                f"{name!r} cannot be set to {given!r}. Give a number, present or absent."
            )
        values[..., k] = value
    return values


def explain(
    classes: Sequence[str],
    concepts: Sequence[Concept],
    layer: ConceptLayer,
    head: Head,
    values: Tensor,
    logits: Tensor,
) -> Explanation:
    """Explain one photo's calibrated logits (C,) by its concept values (K,)."""
    label, temperature = int(logits.argmax()), float(head.temperature)
    shares = values.cpu().double() * head.weight[label].cpu() * temperature
    bias = float(head.bias[label]) * temperature
    sizes, order = shares.abs().sort(descending=True, stable=True)
    needed = int((sizes.cumsum(0) < _COVERED * sizes.sum()).sum()) + 1
    shown = order[: min(max(needed, _FEWEST_SHOWN), int(sizes.count_nonzero()))].tolist()
    chances = layer.probability(values)
    contributions = [
        Contribution(
            concepts[k].name,
            float(values[k]),
            float(shares[k]),
            float(chances[k]),
            concepts[k].weak,
            concepts[k].checked,
            named=concepts[k].named,
            kind=concepts[k].kind,
            seen_in=concepts[k].seen_in,
        )
        for k in shown
    ]
    supports = zip(concepts, support(layer, values, head.weight[label]).tolist(), strict=True)
    flip = None
    if changes := _smallest_flip(concepts, layer, head, values, logits):
        outcome = head.forward(intervene(concepts, layer, values, changes)).argmax()
        flip = Flip(classes[int(outcome)], changes)
    return Explanation(
        classes[label],
        float(logits.float().softmax(0)[label]),
        bias + float(shares.sum()),
        bias,
        contributions,
        float(shares[order[len(shown) :]].sum()),
        flip,
        named_share=min(sum((own for concept, own in supports if concept.named), 0.0), 1.0),
    )


def _smallest_flip(
    concepts: Sequence[Concept], layer: ConceptLayer, head: Head, values: Tensor, logits: Tensor
) -> dict[str, str]:
    """Against any one rival, the changes add up, so taking the largest first needs the fewest."""
    label = int(logits.argmax())
    towards = (head.weight - head.weight[label]).T
    targets = torch.where(towards > 0, layer.present[:, None], layer.absent[:, None])
    gains, order = ((targets - values[:, None]) * towards).clamp_min(0).sort(0, descending=True)
    counts = (gains.cumsum(0) <= logits[label] - logits + 1e-4).sum(0) + 1
    rival = min(range(len(logits)), key=lambda c: (int(counts[c]), -float(logits[c])))
    needed = order[: counts[rival], rival].tolist() if counts[rival] <= len(values) else []
    return {concepts[k].name: "present" if towards[k, rival] > 0 else "absent" for k in needed}
