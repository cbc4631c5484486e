"""What a model must achieve, and the operating point at which it does."""

import math
from dataclasses import dataclass, field

import torch
from scipy.stats import binom
from torch import Tensor

from mcbm.runtime.errors import McbmError, nearest

CONFIDENCE = 0.95
"""That a recall holds on new photos."""
_NEVER_CLEAR = 1e9  # a lead that no photo has
_ROUNDS, _STEP = 100, 1e-4


@dataclass(frozen=True)
class Target:
    recall: dict[str, float] = field(default_factory=dict)
    """By class."""
    accuracy: float | None = None
    """Among the photos that are not unsure."""

    def __bool__(self) -> bool:
        return bool(self.recall) or self.accuracy is not None

    def __str__(self) -> str:
        parts = [f"recall {share:g} for {label!r}" for label, share in self.recall.items()]
        return " and ".join(parts + [f"accuracy {self.accuracy or 0:g}"] * bool(self.accuracy))

    def check(self, classes: list[str]) -> None:
        if unknown := [label for label in self.recall if label not in classes]:
            raise McbmError(f"There is no class {unknown[0]!r}.{nearest(unknown[0], classes)}")
        for share in (*self.recall.values(), self.accuracy):
            if share is not None and not 0 < share < 1:
                raise McbmError(f"A target lies between 0 and 1, such as 0.95, and not {share:g}.")


@dataclass(frozen=True)
class OperatingPoint:
    """Both are in the units of the logits before their temperature."""

    shift: list[float]
    """Added to each class's bias."""
    least_lead: float = 0.0
    """A photo whose class leads the next by less is too close to call."""

    @classmethod
    def never_sure(cls, classes: int) -> "OperatingPoint":
        return cls([0.0] * classes, _NEVER_CLEAR)


def allowed_misses(photos: int, recall: float) -> int:
    """Return how many of a class's photos may be missed, if the recall is to hold on new ones.

    It is negative if the photos are too few. The bound holds for any distribution of scores.
    """
    return int((binom.cdf(range(photos), photos, 1 - recall) <= 1 - CONFIDENCE).sum()) - 1


def shift_for(
    logits: Tensor, labels: Tensor, recall: dict[str, float], classes: list[str]
) -> Tensor:
    """Return the least that must be added to each class's logit, from held-out logits (N, C)."""
    misses, shift = dict[int, int](), torch.zeros(len(classes))
    for label, share in recall.items():
        count = int((labels == (c := classes.index(label))).sum())
        if (allowed := allowed_misses(count, share)) < 0:
            needed = math.ceil(math.log(1 - CONFIDENCE) / math.log(share))
            raise McbmError(
                f"A recall of {share:g} takes at least {needed:,} held-out photos of {label!r} to "
                f"show, and the run has {count:,}. Add photos, or ask for less."
            )
        misses[c] = allowed
    for _ in range(_ROUNDS):  # Raising one class takes photos from the others.
        before = shift.clone()
        for c, allowed in misses.items():
            own = logits[labels == c] + shift
            leads = own[:, c] - own.index_fill(1, torch.tensor(c), -torch.inf).amax(1)
            if (worst := leads.kthvalue(allowed + 1).values) <= 0:
                shift[c] += _STEP - worst
        if shift.equal(before):
            break
    else:
        raise McbmError("These recalls cannot all hold at once. Ask for less of one class.")
    if recall and len((logits + shift).argmax(1).unique()) == 1:
        raise McbmError(
            "That recall holds only if every photo gets the same class. Ask for less, or improve "
            "the model first."
        )
    return shift


def least_lead_for(leads: Tensor, right: Tensor, accuracy: float) -> float:
    """Return the lowest lead above which the photos reach an accuracy, with one mistake added."""
    leads, order = leads.sort(descending=True)
    reached = right[order].cumsum(0).double() / torch.arange(2, len(leads) + 2)
    reached[:-1] *= leads[1:] < leads[:-1]  # No threshold parts equal leads.
    if not (enough := (reached >= accuracy).nonzero()[:, 0]).numel():
        best = math.floor(1000 * max(reached.tolist(), default=0)) / 1000
        raise McbmError(
            f"Even the clearest of {len(leads):,} held-out photos do not show an accuracy of "
            f"{accuracy:g}, but at most {best:g}. Add photos, or ask for less."
        )
    last = int(enough[-1])
    return 0.0 if last + 1 == len(leads) else float(leads[last : last + 2].mean())
