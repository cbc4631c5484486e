"""From a photo's concept values to its decision and its explanation."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any, TypeVar

import numpy as np

from .errors import McbmError
from .explanation import Contribution, Doubt, Explanation, Flip, Kind, Prediction
from .maps import lit, peak_in_photo, salient
from .names import find_name

_FEWEST_SHOWN = 5
_COVERED = 0.95

Changes = Mapping[str, float | str]
Array = TypeVar("Array", bound=Any)
Seen = Mapping[str, np.ndarray]
"""What a model gives for one photo: its "concepts" (K,), any of `EXTRAS`, and perhaps its
calibrated "logits", which then decide."""
EXTRAS = ("mcbm.unfamiliar", "mcbm.cells", "mcbm.saliency")
"""A flag; what each cell adds to each concept (K, H, W); or else, if the model is not grounded,
each concept's estimated saliency (K, h, w)."""


@dataclass(frozen=True)
class ConceptFacts:
    name: str
    kind: Kind
    named: bool
    weak: bool
    checked: bool
    seen_in: list[str]
    region: int | None
    region_name: str | None
    in_cells: bool
    """Whether its value is a sum over cells, which then is its map."""
    present: float
    """The mean value on photos that have it."""
    absent: float
    border: float
    sharpness: float
    confirmed: bool = False

    def probability(self, value: float) -> float:
        """Return the chance of presence: a half at the border, and symmetric at the two means."""
        lead, typical = value - self.border, self.sharpness * (self.present - self.absent) / 2
        reach = self.present - self.border if lead > 0 else self.border - self.absent
        return 0.5 + math.tanh(typical * lead / reach / 2) / 2


def flagged(seen: Seen, unfamiliar: bool) -> Seen:
    """Make a photo `unfamiliar`, whatever its features say."""
    return {**seen, "mcbm.unfamiliar": np.array(True)} if unfamiliar else seen


def support(values: Array, weights: Array, border: Array, normal: Any = False) -> Array:
    """Return each reason's share of all that speaks for a class. All are (..., K).

    A reason is a present concept; or, where the class is the `normal` one, an absent concept.
    """
    speaking = (values * weights).clip(0)
    present, absent = (values > 0) & (values > border), (values < 0) & (values < border)
    return speaking * (present | (absent & normal)) / speaking.sum(-1)[..., None].clip(1e-12)


def limits(concepts: Sequence[ConceptFacts], changes: Changes) -> np.ndarray:
    """Return (2, K): the lowest and highest values that concepts may have after these changes."""
    names = [concept.name for concept in concepts]
    bounds = np.array([[-np.inf], [np.inf]]).repeat(len(names), 1)
    for name, given in changes.items():
        k, word = find_name(names, name), str(given).strip().lower()
        # A concept that is more clearly present or absent than usual stays as it is.
        worded = {"present": (concepts[k].present, np.inf), "absent": (-np.inf, concepts[k].absent)}
        try:
            value = 0.0 if word in worded else float(given)
        except (TypeError, ValueError):
            value = math.nan
        if not abs(value) < 1e6:
            raise McbmError(
                f"{name!r} cannot be set to {given!r}. Give a number, present or absent."
            )
        bounds[:, k] = worded.get(word, value)
    return bounds


@dataclass(frozen=True)
class Explainer:
    classes: list[str]
    concepts: list[ConceptFacts]
    weight: np.ndarray
    """(C, K)"""
    bias: np.ndarray
    temperature: float
    """Probabilities are softmax(logits / temperature)."""
    normal: int | None = None
    shift: list[float] | None = None
    """The part of each class's bias that comes from a target."""
    least_lead: float = 0.0
    """A photo whose class's logit leads the next by less is too close to call."""

    @cached_property
    def _border(self) -> np.ndarray:
        return np.array([concept.border for concept in self.concepts])

    def _support(self, values: np.ndarray, label: int) -> np.ndarray:
        return support(values, self.weight[label], self._border, label == self.normal)

    def predict(self, seen: Seen, image: str | None = None) -> Prediction:
        values = seen["concepts"].astype(np.float64)
        logits = seen.get("logits", (self.weight @ values + self.bias) / self.temperature)
        label = int(logits.argmax())
        behind = logits.astype(np.float64) - logits[label]
        chances = (np.exp(behind) / np.exp(behind).sum()).tolist()
        unfamiliar = bool(seen["mcbm.unfamiliar"]) if "mcbm.unfamiliar" in seen else None
        doubts: dict[Doubt, Any] = {
            "unfamiliar": unfamiliar,
            "no reason": not self._support(values, label).any(),
            "too close": -np.sort(behind)[-2] * self.temperature < self.least_lead,
        }
        why = next((doubt for doubt, holds in doubts.items() if holds), None)
        named = dict(zip((concept.name for concept in self.concepts), values.tolist(), strict=True))
        by_class = dict(zip(self.classes, chances, strict=True))
        return Prediction(
            image, self.classes[label], chances[label], named, unfamiliar, bool(why), why, by_class
        )

    def explain(
        self,
        seen: Seen,
        changes: Changes | None = None,
        box: tuple[float, float, float, float] = (0, 0, 1, 1),
    ) -> Explanation:
        values = self._changed(seen["concepts"], changes or {})
        prediction = self.predict({**seen, "concepts": values})
        label = self.classes.index(prediction.label)
        shares, bias = values * self.weight[label], float(self.bias[label])
        order = np.argsort(-abs(shares), kind="stable")
        needed = int((abs(shares[order]).cumsum() < _COVERED * abs(shares).sum()).sum()) + 1
        shown = order[: min(max(needed, _FEWEST_SHOWN), int(np.count_nonzero(shares)))].tolist()
        maps = [self.map_of(seen, k, values[k]) for k in shown]
        supports = self._support(values, label)
        return Explanation(
            prediction.label,
            prediction.probability,
            bias + float(shares.sum()),
            bias,
            [
                self._contribution(k, float(values[k]), label, peak_in_photo(heat, box))
                for k, heat in zip(shown, maps, strict=True)
            ],
            float(shares[order[len(shown) :]].sum()),
            self._smallest_flip(values, label),
            prediction.unfamiliar,
            prediction.unsure,
            prediction.why_unsure,
            self.shift[label] if self.shift else 0.0,
            min(float(supports @ [concept.named for concept in self.concepts]), 1.0),
            min(float(supports @ [concept.confirmed for concept in self.concepts]), 1.0),
            maps,
            box,
        )

    def _changed(self, values: np.ndarray, changes: Changes) -> np.ndarray:
        return values.astype(np.float64).clip(*limits(self.concepts, changes))

    def _contribution(
        self, k: int, value: float, label: int, peak: tuple[float, float] | None
    ) -> Contribution:
        facts, share = self.concepts[k], value * float(self.weight[label, k])
        standing = (
            facts.weak,
            facts.checked,
            facts.region_name,
            peak,
            facts.named,
            facts.kind,
            facts.seen_in,
            facts.confirmed,
            label == self.normal and share > 0 and value < min(facts.border, 0),
        )
        return Contribution(facts.name, value, share, facts.probability(value), *standing)

    def map_of(self, seen: Seen, k: int, value: float) -> np.ndarray | None:
        """Return a concept's map, if it is present both in the photo and at this value."""
        facts = self.concepts[k]
        if min(value, seen["concepts"][k]) <= facts.border:
            return None
        if facts.in_cells and "mcbm.cells" in seen:
            return lit(seen["mcbm.cells"][k])
        estimated = "mcbm.saliency" in seen and facts.kind != "pattern"
        return salient(seen["mcbm.saliency"][k]) if estimated else None

    def _smallest_flip(self, values: np.ndarray, label: int) -> Flip | None:
        """Against any one rival the changes add up, so the largest first need the fewest."""
        logits, towards = self.weight @ values + self.bias, (self.weight - self.weight[label]).T
        present, absent = np.array(
            [(concept.present, concept.absent) for concept in self.concepts]
        ).T
        targets = np.where(towards > 0, present[:, None], absent[:, None])
        gains = ((targets - values[:, None]) * towards).clip(0)
        order = np.argsort(-gains, axis=0, kind="stable")
        reached = np.take_along_axis(gains, order, 0).cumsum(0)
        counts = (reached <= logits[label] - logits + 1e-4 * self.temperature).sum(0) + 1
        rival = min(range(len(logits)), key=lambda c: (int(counts[c]), -float(logits[c])))
        if counts[rival] > len(values):
            return None
        changes = {
            self.concepts[k].name: "present" if towards[k, rival] > 0 else "absent"
            for k in order[: counts[rival], rival]
        }
        return Flip(self.predict({"concepts": self._changed(values, changes)}).label, changes)

    def to_plain(self) -> dict[str, Any]:
        """Return the explainer as JSON data. Each class has pairs of a concept and its weight."""
        weights = [[(k, row[k]) for k in row.nonzero()[0].tolist()] for row in self.weight]
        head = {"weight": weights, "bias": self.bias.tolist()}
        facts = {"classes": self.classes, "concepts": list(map(vars, self.concepts))}
        return {f.name: getattr(self, f.name) for f in fields(self)} | facts | head

    @classmethod
    def from_plain(cls, plain: dict[str, Any]) -> "Explainer":
        concepts = [ConceptFacts(**facts) for facts in plain["concepts"]]
        weight = np.zeros((len(plain["classes"]), len(concepts)))
        for row, pairs in zip(weight, plain["weight"], strict=True):
            row[[k for k, _ in pairs]] = [value for _, value in pairs]
        given = {f.name: plain[f.name] for f in fields(cls) if f.name in plain}
        given.update(concepts=concepts, weight=weight, bias=np.array(plain["bias"]))
        return cls(**given)
