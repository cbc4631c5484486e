"""What a fit keeps from the run that it replaces, and why."""

from dataclasses import dataclass, field

from mcbm.concepts.corrections import Correction
from mcbm.data.known import Known
from mcbm.discovery.tuning import Discovery
from mcbm.features.extract import FeatureIds
from mcbm.grounding.regions import Clusters, NamedRegions
from mcbm.model.layer import Layer


@dataclass(frozen=True)
class Asked:
    """What a run's paid questions were chosen from. A later fit chooses from the same."""

    corrections: list[Correction]
    features: FeatureIds
    photos: str
    """A hash of the training and validation photos' digests, in order."""
    classes: list[str]


@dataclass(frozen=True)
class Pinned:
    known: Known = field(default_factory=Known)
    asked: Asked | None = None
    """Only a run that has answers of a language model has this, and the next three."""
    discovery: Discovery | None = None
    clusters: Clusters | None = None
    patterns: Layer | None = None
    regions: NamedRegions | None = None

    @property
    def reasons(self) -> list[str]:
        """Say what is kept, and why."""
        paid = "so that nothing is paid for again"
        kept = {
            "each photo's split, so that no test photo has shaped the model": self.known.splits,
            f"the labels by which questions were chosen, {paid}": self.asked,
            f"the autoencoder, {paid}": self.discovery,
            f"the patterns, {paid}": self.patterns,
            "the regions, since your edits rest on them": self.regions,
        }
        return [text for text, value in kept.items() if value]
