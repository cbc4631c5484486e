"""What is said about a concept, as opposed to how it is computed. None of it needs torch."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from mcbm.runtime.errors import McbmError
from mcbm.runtime.explanation import Kind
from mcbm.runtime.names import find_name, fold, names_within
from mcbm.store.records import key

_ACROSS_CLASSES_FLOOR, _ACROSS_CLASSES_WEAK, _CLEARLY_SEEN = 0.75, -0.05, 0.8
_FLOOR, GOOD = 0.55, 0.75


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
    interval: list[float] | None = None
    """Of 95% for the `auc`. Older runs have none."""
    confirmed: bool | None = None
    """Whether the answers that trained the concept confirm its name, if this is of those."""

    @property
    def score(self) -> float | None:
        floor = _FLOOR if self.within_class or self.by_people else _ACROSS_CLASSES_FLOOR
        return None if self.auc is None else self.auc - max(self.random_auc or 0, floor)

    @property
    def weak(self) -> bool:
        if self.score is None or self.auc is None:
            return False
        if self.by_people and self.interval:
            return not self.passed and self.interval[1] < GOOD
        if self.within_class or self.by_people:
            return self.score < 0
        return self.score < _ACROSS_CLASSES_WEAK and self.auc < _CLEARLY_SEEN

    @property
    def passed(self) -> bool:
        """Whether the score is above zero, and chance cannot account for it."""
        beyond_chance = self.interval is None or self.interval[0] > 0.5
        return self.score is not None and self.score >= 0 and beyond_chance

    @property
    def too_few(self) -> bool:
        """Whether there are too few photos to tell a good name from a wrong one."""
        return self.interval is not None and self.interval[0] <= 0.5 and not self.weak


@dataclass(frozen=True)
class Truth:
    """How often people's labels of test photos say "present" where a name is cited."""

    share: float
    interval: list[float]
    photos: int


@dataclass(frozen=True)
class Review:
    """A person's ticks for a name, in all line-ups of a concept. With none, they could not tell."""

    name: str = ""
    attempts: int = 0
    hits: int = 0
    firing: int = 0
    """The patches in which the concept fires. The `hits` are those that were ticked."""
    false_hits: int = 0
    others: int = 0


@dataclass(frozen=True)
class FormerName:
    name: str
    kind: Kind
    evidence: Evidence | None
    admitted: bool


@dataclass(frozen=True)
class Concept:
    name: str
    latents: list[int] = field(default_factory=list)
    evidence: Evidence | None = None
    column: int | None = None
    """Its place in the run's labels, and in its examples."""
    edited: bool = False
    region: int | None = None
    """The region that it reads, or that a pattern lies in, if there is just one."""
    look: str | None = None
    """What stands before the region's name in its own, if naming the region renames it."""
    kind: Kind = "named"
    admitted: bool = False
    """Whether its labels passed the tests of admission, which confirm the name."""
    class_share: float | None = None
    """The share of its variance, on training photos, that the class alone explains."""
    rules: dict[str, str] = field(default_factory=dict)
    """By class: "for", "against" or "never"."""
    seen_in: list[str] = field(default_factory=list)
    """The classes of most of the training photos that have it."""
    support: float | None = None
    """Its mean share, where it is present, of all that speaks for a test photo's decision."""
    located: bool = False
    """Whether its value is a sum over cells, which then is its map."""
    id: str = ""
    """It stays through edits, and through fits once an edit has it. By default, from the name."""
    truth: Truth | None = None
    former: FormerName | None = None
    """Its first name with its check, which holds again if the name comes back."""
    review: Review | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "id", self.id or key(fold(self.name)))

    @property
    def is_pattern(self) -> bool:
        return self.kind == "pattern"

    @property
    def weak(self) -> bool:
        """Whether it has no name, or one that failed its check."""
        return self.is_pattern or (self.evidence is not None and self.evidence.weak)

    @property
    def named(self) -> bool:
        """Whether it counts towards the share in words."""
        return self.admitted and not self.weak

    @property
    def confirmed(self) -> bool:
        """Whether a person's ticks or answers have confirmed its name."""
        return self.named and bool(self.evidence and self.evidence.confirmed)

    @property
    def checked(self) -> bool:
        evidence = self.evidence
        judged = evidence is not None and evidence.auc is not None and not evidence.too_few
        return self.weak or (self.admitted and judged)

    def unchecked(self) -> "Concept":
        return replace(self, evidence=None, admitted=False, former=None)

    def judged(self, evidence: Evidence | None) -> "Concept":
        confirmed = evidence and evidence.confirmed
        admitted = self.admitted if confirmed is None else confirmed
        return replace(self, evidence=evidence, admitted=bool(admitted))

    def called(self, name: str, answered: bool = False) -> "Concept":
        """Return it under a name. A check goes with its name, unless it came from answers."""
        if answered or fold(name) == fold(self.name):
            return replace(self, name=name)
        if self.former and fold(name) == fold(self.former.name):
            return replace(replace(self, **vars(self.former)), name=name, former=None)
        former = self.former or FormerName(self.name, self.kind, self.evidence, self.admitted)
        return replace(self.unchecked(), name=name, former=former)

    def renamed(self, name: str, answered: bool = False) -> "Concept":
        """Like `called`, for a person's own name, which makes a pattern a named concept."""
        new = replace(self.called(name, answered), edited=True, look=None)
        is_new = fold(name) != fold((self.former or self).name)
        return replace(new, kind="named") if new.is_pattern and is_new else new

    def among(self, ids: Collection[str]) -> "Concept":
        """Return it with an id that is none of these."""
        return replace(self, id=key(self.id)).among(ids) if self.id in ids else self


@dataclass(frozen=True)
class Ref:
    """How an edit refers to a concept."""

    id: str
    """If it is empty, the name decides."""
    name: str
    """At the time of the edit."""
    regions: tuple[str, ...] = field(default=(), compare=False)
    """The names of regions to which teaching holds the concept, if it is new."""

    def held_to(self, region_names: Iterable[str | None]) -> "Ref":
        """Settle that "lobed nucleus" reads the region "nucleus"."""
        return replace(self, regions=tuple(names_within(self.name, region_names)))

    @classmethod
    def to(cls, concept: Concept) -> "Ref":
        return cls(concept.id, concept.name)

    @classmethod
    def by_name(cls, name: str, concepts: Sequence[Concept], ids: Collection[str] = ()) -> "Ref":
        """Refer to the concept of this name, or else to a new one whose id is not in use."""
        if (k := cls("", name).find(concepts)) is not None:
            return cls.to(concepts[k])
        taken = {*ids, *(concept.id for concept in concepts)}
        return cls.to(Concept(name, id=key("own", fold(name))).among(taken))

    def find(self, concepts: Sequence[Concept]) -> int | None:
        keys = [concept.id if self.id else fold(concept.name) for concept in concepts]
        return keys.index(wanted) if (wanted := self.id or fold(self.name)) in keys else None

    def place(self, concepts: Sequence[Concept]) -> int:
        if (k := self.find(concepts)) is None:
            raise McbmError(f"No concept in this fit matches {self.name!r} closely enough.")
        return k


@dataclass(frozen=True)
class Outline:
    """A model's names, and the weights (K, C) of the head that it uses."""

    classes: list[str]
    concepts: list[Concept]
    region_names: list[str | None]
    weight: np.ndarray

    def name_figures(self) -> dict[str, Any]:
        def share(concepts: Iterable[Concept]) -> float | None:
            measured = all(concept.support is not None for concept in self.concepts)
            return min(sum((c.support or 0.0 for c in concepts), 0.0), 1.0) if measured else None

        used = [c for c, weights in zip(self.concepts, self.weight, strict=True) if weights.any()]
        return {
            "named_share": share(concept for concept in self.concepts if concept.named),
            "confirmed_share": share(concept for concept in self.concepts if concept.confirmed),
            "located_share": share(concept for concept in self.concepts if concept.located),
            "concepts": len(self.concepts),
            "concepts_used": len(used),
            "named_used": sum(concept.named for concept in used),
            "patterns_used": sum(concept.is_pattern for concept in used),
            "weak_names_used": sum(concept.weak for concept in used),
            "unchecked_names_used": sum(not concept.checked for concept in used),
        }


def region_title(names: Sequence[str | None], region: int) -> str:
    """Users count regions from 1."""
    return names[region] or f"region {region + 1}"


def joined_with(names: Sequence[str | None], region: int) -> list[int]:
    """Return a region, and then the others that have its name."""
    name = fold(names[region] or "")
    others = (r for r, other in enumerate(names) if other and fold(other) == name and r != region)
    return [region, *others]


def find_concept(concepts: Sequence[Concept], name: str) -> int:
    return find_name([concept.name for concept in concepts], name)
