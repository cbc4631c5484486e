"""One decision, as a sum of concepts."""

import math
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from torch import Tensor

from mcbm.bottleneck.heads import LevelHead
from mcbm.bottleneck.parts import Bottleneck, find_concept
from mcbm.errors import McbmError

_FEWEST_SHOWN = 5
_COVERED = 0.95


@dataclass(frozen=True)
class Contribution:
    concept: str
    value: float
    """The standardised logit: below zero is below average."""
    contribution: float
    probability: float
    """That the concept is present."""
    weak: bool
    """Whether the name failed its check."""

    @property
    def title(self) -> str:
        return f"{'NOT ' * (self.value < 0)}{self.concept}{' (weak name)' * self.weak}"


@dataclass(frozen=True)
class Flip:
    """The smallest change of concepts that was found to give another class."""

    label: str
    changes: dict[str, str]
    """Concept names to "present" or "absent", as `explain` takes them."""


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
    _pictures: Callable[[], tuple[Image.Image, Tensor | None]] | None = field(
        default=None, repr=False, compare=False
    )

    def to_dict(self) -> dict[str, Any]:
        return {
            **{name: getattr(self, name) for name in ("label", "probability", "logit", "bias")},
            "contributions": [asdict(item) for item in self.contributions],
            "rest": self.rest,
            "flip": self.flip and asdict(self.flip),
        }

    def save(self, path: str | Path) -> None:
        """Write the figure as PNG, SVG or PDF, by the file's extension."""
        from mcbm.bottleneck import drawing

        drawing.save(self._figure(), path)

    def _repr_png_(self) -> bytes:
        from mcbm.bottleneck import drawing

        return drawing.render(self._figure(), "png")

    def _figure(self) -> Any:
        from mcbm.bottleneck import drawing

        bars = [(item.title, item.contribution) for item in self.contributions]
        photo, heat = self._pictures() if self._pictures else (None, None)
        return drawing.explanation(
            f"{self.label} ({self.probability:.0%})", bars, self.rest, photo, heat
        )


def intervene(parts: Bottleneck, values: Tensor, changes: Mapping[str, float | str]) -> Tensor:
    values = values.clone()
    for name, given in changes.items():
        k = find_concept(parts.concepts, name)
        words = {"present": parts.layer.present[k], "absent": parts.layer.absent[k]}
        try:
            value = float(words.get(str(given).strip().lower(), given))
        except (TypeError, ValueError):
            value = math.nan
        if not abs(value) < 1e6:
            raise McbmError(
                f"{name!r} cannot be set to {given!r}. Give a number, present or absent."
            )
        values[k] = value
    return values


def explain(parts: Bottleneck, head: LevelHead, values: Tensor) -> Explanation:
    """Explain the decision for one photo's concept values (K,)."""
    logits = values.double() @ head.weight.double() + head.bias
    label = int(logits.argmax())
    shares = values.double() * head.weight[:, label]
    sizes, order = shares.abs().sort(descending=True, stable=True)
    needed = int((sizes.cumsum(0) < _COVERED * sizes.sum()).sum()) + 1
    shown = order[: min(max(needed, _FEWEST_SHOWN), int(sizes.count_nonzero()))].tolist()
    probabilities = parts.layer.probability(values)
    contributions = [
        Contribution(
            parts.concepts[k].name,
            float(values[k]),
            float(shares[k]),
            float(probabilities[k]),
            parts.concepts[k].weak,
        )
        for k in shown
    ]
    return Explanation(
        parts.classes[label],
        float((logits / head.temperature).softmax(0)[label]),
        float(logits[label]),
        float(head.bias[label]),
        contributions,
        float(shares[order[len(shown) :]].sum()),
        _smallest_flip(parts, head, values, label),
    )


def _smallest_flip(parts: Bottleneck, head: LevelHead, values: Tensor, label: int) -> Flip | None:
    """Against any one rival, the changes add up, so taking the largest first needs the fewest."""
    logits = head.logits(values)
    towards = head.weight - head.weight[:, label, None]
    targets = torch.where(towards > 0, parts.layer.present[:, None], parts.layer.absent[:, None])
    gains, order = ((targets - values[:, None]) * towards).clamp_min(0).sort(0, descending=True)
    counts = (gains.cumsum(0) <= logits[label] - logits + 1e-4).sum(0) + 1
    rival = min(range(len(logits)), key=lambda c: (int(counts[c]), -float(logits[c])))
    if counts[rival] > len(values):
        return None
    changes = {
        parts.concepts[k].name: "present" if towards[k, rival] > 0 else "absent"
        for k in order[: counts[rival], rival].tolist()
    }
    outcome = int(head.logits(intervene(parts, values, changes)).argmax())
    return Flip(parts.classes[outcome], changes)
