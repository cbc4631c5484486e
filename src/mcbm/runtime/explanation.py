"""One decision, as a sum of concepts."""

from dataclasses import asdict, dataclass, field
from typing import Any, Literal

import numpy as np

Kind = Literal["named", "pattern", "variant"]
"""A named concept is meant to detect what its name says. A pattern detects a look that has no name,
in a small place or else in the whole photo. A variant mixes a name with a latent: no fit makes one,
but a stored run may hold some."""

Doubt = Literal["unfamiliar", "no reason", "too close"]
DOUBTS: dict[Doubt, str] = {
    "unfamiliar": "is unfamiliar: it is unlike the training photos, so do not trust its label.",
    "no reason": "shows no concept that speaks for its class, so the model is unsure.",
    "too close": "is too close to call for the run's target, so the model is unsure.",
}


@dataclass(frozen=True)
class Prediction:
    image: str | None
    """The photo's path, if it came from a file."""
    label: str
    probability: float
    concepts: dict[str, float] = field(repr=False)
    """Each concept's standardised logit."""
    unfamiliar: bool | None = None
    """Whether the photo is unlike the training photos. None if the run cannot tell."""
    unsure: bool = False
    """Whether a person should look at it."""
    why_unsure: Doubt | None = None
    probabilities: dict[str, float] = field(default_factory=dict, repr=False)
    """By class."""

    def to_dict(self, concepts: bool = False) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if concepts or name != "concepts"}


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
    """Where its map is highest, as (x, y) fractions of the upright, uncropped photo. None if it is
    absent, or has no map."""
    named: bool = False
    """Whether it detects what its name says, and so counts towards the share in words."""
    kind: Kind = "named"
    seen_in: list[str] = field(default_factory=list)
    """The classes of most of the training photos that have it."""
    confirmed: bool = False
    """Whether a person has confirmed its name."""
    not_found: bool = False
    """Whether its absence is a reason for the normal class."""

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
        return (
            ("no " if self.not_found else "NOT " * negated)
            + self.concept
            + f" ({said})" * bool(said)
        )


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
    unfamiliar: bool | None
    unsure: bool
    why_unsure: Doubt | None
    """All three as in `Prediction`."""
    shift: float
    """How much of the `bias` comes from the run's target."""
    named_share: float
    """How much of what speaks for the class comes from named concepts."""
    confirmed_share: float
    """The same for the names that a person has confirmed."""
    maps: list[np.ndarray | None] = field(repr=False, compare=False)
    """For each contribution: (rows, columns) from 0 to 1, over the `box`; or None."""
    box: tuple[float, float, float, float] = field(repr=False, compare=False)
    """The crop that the model saw: left, top, right and bottom, as fractions of the photo."""

    def to_dict(self) -> dict[str, Any]:
        return {
            **{name: getattr(self, name) for name in ("label", "probability", "logit", "bias")},
            "contributions": [asdict(item) for item in self.contributions],
            "rest": self.rest,
            "flip": self.flip and asdict(self.flip),
            **{name: getattr(self, name) for name in ("unfamiliar", "unsure", "named_share")},
            **{name: getattr(self, name) for name in ("confirmed_share", "why_unsure", "shift")},
        }
