"""What every method yields, and all that a model needs beside its backbone."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from torch import Tensor

from mcbm.data.text import fold
from mcbm.discovery.saliency import Saliency
from mcbm.errors import McbmError, nearest
from mcbm.features.regions import Regions
from mcbm.model.familiarity import Familiarity
from mcbm.model.heads import LevelHead
from mcbm.model.layer import Layer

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


@dataclass(frozen=True)
class Bottleneck:
    classes: list[str]
    concepts: list[Concept]
    layer: Layer
    heads: list[LevelHead]
    level: float
    """The level of the head that is used unless another is asked for."""
    lens: Saliency | None
    patterns: Tensor
    """Each concept's direction in feature space, for saliency."""
    regions: Regions | None = None
    region_names: list[str | None] = field(default_factory=list)
    familiarity: Familiarity | None = None

    def head(self) -> LevelHead:
        return next(head for head in self.heads if head.level == self.level)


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
