"""What a method makes of a data set, before there is a head."""

from dataclasses import dataclass, field

from torch import Tensor

from mcbm.annotators.embedding.annotator import Scorer
from mcbm.concepts.labels import Labels
from mcbm.discovery.saliency import Saliency
from mcbm.discovery.tuning import Discovery
from mcbm.features.regions import Regions
from mcbm.model.bottleneck import Concept
from mcbm.model.layer import Layer


@dataclass(frozen=True)
class Exemplars:
    """The training photos on which a concept is highest; if it is not grounded, its latents."""

    rows: list[int]
    heat: Tensor | None


@dataclass(frozen=True)
class ConceptSet:
    concepts: list[Concept]
    layer: Layer
    labelled_by: str
    held_out: Labels
    """What the annotator said of test photos. Only evaluation reads it."""
    scorer: Scorer | None = None
    """Labels new photos as `held_out` was labelled, if an image-text model did that."""
    exemplars: list[Exemplars] = field(default_factory=list)
    discovery: Discovery | None = None
    lens: Saliency | None = None
    """Stored under this name since format 1."""
    controls: dict[str, Layer] = field(default_factory=dict)
    unanswered: dict[str, int] = field(default_factory=dict)
    """Questions that were given up, by their last fault."""
    regions: Regions | None = None
    region_names: list[str | None] = field(default_factory=list)
