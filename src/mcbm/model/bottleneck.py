"""What every method yields, and all that a model needs beside its backbone."""

from dataclasses import dataclass, field, replace

import torch

from mcbm.discovery.saliency import Estimates
from mcbm.features.regions import Regions
from mcbm.model.concept import Concept, Outline
from mcbm.model.familiarity import Familiarity
from mcbm.model.heads import LevelHead
from mcbm.model.layer import Layer
from mcbm.model.target import OperatingPoint


@dataclass(frozen=True)
class Bottleneck:
    classes: list[str]
    concepts: list[Concept]
    layer: Layer
    heads: list[LevelHead]
    level: float
    """The level of the head that is used unless another is asked for."""
    estimates: Estimates | None = None
    """What a model that is not grounded estimates its maps with."""
    regions: Regions | None = None
    region_names: list[str | None] = field(default_factory=list)
    familiarity: Familiarity | None = None
    patches: dict[str, list[str]] = field(default_factory=dict)
    """By a pattern's id: patches of training photos that have it, as data URLs."""
    normal: int | None = None
    """The class that is explained by what is absent."""
    point: OperatingPoint | None = None

    def head(self) -> LevelHead:
        """Return the head in use, at the operating point."""
        head = next(head for head in self.heads if head.level == self.level)
        return (
            replace(head, bias=head.bias + torch.tensor(self.point.shift)) if self.point else head
        )

    def has_map(self, concept: Concept) -> bool:
        return concept.located or bool(self.estimates and not concept.is_pattern)

    def outline(self) -> Outline:
        return Outline(self.classes, self.concepts, self.region_names, self.head().weight.numpy())
