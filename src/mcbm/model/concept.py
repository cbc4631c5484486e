"""What is said about a concept, as opposed to how it is computed. None of it needs torch."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from mcbm.data.text import fold
from mcbm.errors import McbmError, nearest

_ACROSS_CLASSES_FLOOR, _ACROSS_CLASSES_WEAK, _CLEARLY_SEEN = 0.75, -0.05, 0.8
_FLOOR = 0.55


@dataclass(frozen=True)
class Evidence:
    """How well a concept agrees with a judge who is given only its name."""

    auc: float | None
    """The chance that both put two photos in the same order. None if there were too few."""
    random_auc: float | None
    """The same for a random word that happens to fit well."""
    independent: bool
    """False if the judge also named or labelled: then this is consistency, not proof."""
    within_class: bool = False
    """Whether only photos of one class were compared, so that a class detector scores 0.5."""
    by_people: bool = False
    """Whether the judge is a person, whose answers or table give the ROC-AUC."""

    @property
    def score(self) -> float | None:
        floor = _FLOOR if self.within_class or self.by_people else _ACROSS_CLASSES_FLOOR
        return None if self.auc is None else self.auc - max(self.random_auc or 0, floor)

    @property
    def weak(self) -> bool:
        if self.score is None or self.auc is None:
            return False
        if self.within_class or self.by_people:
            return self.score < 0
        return self.score < _ACROSS_CLASSES_WEAK and self.auc < _CLEARLY_SEEN


@dataclass(frozen=True)
class Concept:
    name: str
    latents: list[int] = field(default_factory=list)
    evidence: Evidence | None = None
    column: int | None = None
    """Its place in the run's labels, and in its examples."""
    edited: bool = False
    region: int | None = None
    """The region that it reads; None for the whole photo, or for several regions."""
    look: str | None = None
    """What stands before the region's name in its own, if naming the region renames it."""
    unnamed: bool = False
    """No true name was found, so it has a neutral one."""
    class_share: float | None = None
    """The share of its variance, on training photos, that the class alone explains."""
    rules: dict[str, str] = field(default_factory=dict)
    """By class: "for", "against" or "never"."""

    @property
    def weak(self) -> bool:
        """Whether it has no true name, or a check did not bear its name out."""
        return self.unnamed or (self.evidence is not None and self.evidence.weak)

    @property
    def checked(self) -> bool:
        return self.unnamed or (self.evidence is not None and self.evidence.auc is not None)

    def renamed(self, name: str, answered: bool = False) -> "Concept":
        """The evidence was for the old name, unless it is from the user's answers."""
        evidence = self.evidence if answered else None
        return replace(self, name=name, evidence=evidence, edited=True, look=None, unnamed=False)


@dataclass(frozen=True)
class Outline:
    """A model's names, and the weights (K, C) of the head that it uses."""

    classes: list[str]
    concepts: list[Concept]
    region_names: list[str | None]
    weight: np.ndarray

    def name_counts(self) -> dict[str, int]:
        used = [c for c, weights in zip(self.concepts, self.weight, strict=True) if weights.any()]
        return {
            "concepts": len(self.concepts),
            "concepts_used": len(used),
            "weak_names_used": sum(concept.weak for concept in used),
            "unchecked_names_used": sum(not concept.checked for concept in used),
        }


def region_title(names: Sequence[str | None], region: int) -> str:
    """Users count regions from 1."""
    return names[region] or f"region {region + 1}"


def find_concept(concepts: Sequence[Concept], name: str) -> int:
    names = [concept.name for concept in concepts]
    if name in names:
        return names.index(name)
    if fold(name) in (folded := [fold(known) for known in names]):
        return folded.index(fold(name))
    raise McbmError(
        f"There is no concept {name!r}.{nearest(name, names)} `mcbm concepts list` shows them all."
    )
