"""What every method yields, and all that a model needs beside its backbone."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from torch import Tensor

from mcbm.data.text import fold
from mcbm.discovery.saliency import Saliency
from mcbm.errors import McbmError, nearest
from mcbm.model.heads import LevelHead
from mcbm.model.layer import Layer

NAME_FLOOR = 0.75
"""The ROC-AUC that a name is held to even if no random word comes close."""
_WEAK_BELOW = -0.05
_CLEARLY_SEEN = 0.8  # A true name that other latents share may lose to a random word.


@dataclass(frozen=True)
class Evidence:
    """How well the name alone picks out photos of its latents that had no part in naming them."""

    auc: float | None
    """None if there were too few such photos."""
    random_auc: float | None
    """The same, for the random word that fitted the naming photos best."""
    independent: bool
    """False if the judge also named or labelled: then this is consistency, not proof."""

    @property
    def score(self) -> float | None:
        return None if self.auc is None else self.auc - max(self.random_auc or 0, NAME_FLOOR)


@dataclass(frozen=True)
class Concept:
    name: str
    latents: list[int] = field(default_factory=list)
    evidence: Evidence | None = None
    column: int | None = None
    """Its place in the run's labels, and in its examples."""
    edited: bool = False

    @property
    def weak(self) -> bool:
        """Whether the name was checked, and the check did not bear it out."""
        if self.evidence is None:
            return False
        score, auc = self.evidence.score, self.evidence.auc
        return score is None or auc is None or (score < _WEAK_BELOW and auc < _CLEARLY_SEEN)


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

    def head(self) -> LevelHead:
        return next(head for head in self.heads if head.level == self.level)


def find_concept(concepts: Sequence[Concept], name: str) -> int:
    names = [concept.name for concept in concepts]
    if name in names:
        return names.index(name)
    if fold(name) in (folded := [fold(known) for known in names]):
        return folded.index(fold(name))
    raise McbmError(
        f"There is no concept {name!r}.{nearest(name, names)} `mcbm concepts list` shows them all."
    )
