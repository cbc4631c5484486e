"""What a method makes of a data set, before there is a head."""

from dataclasses import dataclass, field, replace
from typing import Literal

from torch import Tensor

from mcbm import maths
from mcbm.concepts.corrections import Correction
from mcbm.concepts.labels import Labels
from mcbm.concepts.mark import Mark
from mcbm.concepts.spots import Spot
from mcbm.discovery.saliency import Estimates, Saliency
from mcbm.discovery.tuning import Discovery
from mcbm.features.regions import Regions
from mcbm.fields import added
from mcbm.model.concept import Concept
from mcbm.model.layer import Layer, directions_of
from mcbm.model.target import Target
from mcbm.store.records import key
from mcbm.words.embedder import Scorer

Answers = dict[str, bool | None]
"""By the hash of the photo's content. None is "cannot tell"."""
Rounds = dict[str, int]
"""By the same hash: when it was answered. The answers of one round did not choose its photos."""
Held = list[int] | None
"""The regions that a concept's name holds it to. Regions of one name count as one."""


def numbering(regions: Regions | None) -> str:
    """Return what is the same for two fits only if their regions' numbers mean the same."""
    return key(regions and replace(regions, windows=0))


@dataclass(frozen=True)
class Exemplars:
    """The training photos on which a concept is highest; if it is not grounded, its latents."""

    rows: list[int]
    heat: Tensor | None


@dataclass(frozen=True)
class Aucs:
    """A concept against people's answers: overall, and among photos of one class."""

    auc: float | None = None
    auc_interval: list[float] | None = None
    within_class_auc: float | None = None
    within_class_auc_interval: list[float] | None = None

    @classmethod
    def of(cls, values: Tensor, present: Tensor, classes: Tensor, z: float = maths.Z_95) -> "Aucs":
        auc, within = (
            maths.auc_within(values, present, groups) for groups in (0 * classes, classes)
        )
        interval = maths.auc_interval(auc, present, 0 * classes, z)
        return cls(auc, interval, within, maths.auc_interval(within, present, classes, z))


@dataclass(frozen=True)
class Quality(Aucs):
    """On held-out answers. It reads low: the first had few to learn from, and all are hard."""

    answers: int = 0
    present: int = 0
    absent: int = 0
    too_few: bool = True
    """Whether the answers are too few to tell a learned concept from chance."""
    enough: bool = False
    """Whether it is learned, and more answers would hardly change it."""
    advice: Literal["answers", "place", "backbone"] | None = "answers"
    """What it needs: more answers; points, to give it a place; or a backbone that can see it."""


@dataclass(frozen=True)
class Taught:
    id: str
    name: str
    answers: Answers
    base: Layer | None
    """The concept as it was before any answer, if there was one."""
    held: Held
    quality: Quality | None = None
    dropped: bool = False
    """The concept is gone, and only its answers are kept."""
    pages: dict[str, str] = field(default_factory=dict)
    """By photo, in the order of answering: the page or the call in which that was."""
    points: dict[str, Spot] = field(default_factory=dict)

    @property
    def rounds(self) -> Rounds:
        numbers = {page: n for n, page in enumerate(dict.fromkeys(self.pages.values()), start=1)}
        return {digest: numbers[page] for digest, page in self.pages.items()}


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
    saliency: Saliency | None = None
    controls: dict[str, Layer] = field(default_factory=dict)
    unanswered: dict[str, int] = field(default_factory=dict)
    """Questions that were given up, by their last fault."""
    regions: Regions | None = None
    region_names: list[str | None] = field(default_factory=list)
    region_examples: list[Exemplars] = field(default_factory=list)
    learned: dict[str, float] = field(default_factory=dict)
    """For each of a table's attributes, the ROC-AUC of its few best latents on training photos."""
    taught: dict[str, Taught] = field(default_factory=dict)
    """By id."""
    removed: list[Mark] = field(default_factory=list)
    """The marks that the concepts were made indifferent to."""
    corrections: list[Correction] = field(default_factory=list)
    vocabulary_fits: bool = True
    """False if the namer had no words for these photos."""
    refused: list[str] = field(default_factory=list)
    """The phrases of a user's vocabulary that became no concept."""
    lean: float | None = None
    """How far the head may lean on patterns."""
    patches: dict[str, dict[str, str]] = field(default_factory=dict)
    """By a pattern's id and a training photo's digest: a patch that has it, as a data URL."""
    window_patterns: Layer | None = None
    """All that were found, before any was chosen. Paid questions follow from them."""
    subject_clusters: int = 0
    """How many of the regions' first clusters lie on the photos' subject."""
    people: str | None = None
    """The file, in the run, with the labels of the last `concepts check`."""
    target: Target | None = added(None)

    @property
    def ids(self) -> set[str]:
        """The ids that are taken, which a new concept must not get."""
        return {concept.id for concept in self.concepts} | set(self.taught)

    def take(self, places: list[int]) -> "ConceptSet":
        concepts = [self.concepts[k] for k in places]
        return replace(self, concepts=concepts, layer=self.layer.take(places))

    def placed(self, k: int | None, concept: Concept, layer: Layer) -> "ConceptSet":
        """Put a concept in place of number `k`, or last."""
        count, layer = len(self.concepts), Layer.joined([self.layer, layer])
        both = replace(self, concepts=[*self.concepts, concept], layer=layer)
        return both if k is None else both.take([count if i == k else i for i in range(count)])


def estimates_for(concept_set: ConceptSet, train: maths.Rows) -> Estimates | None:
    """Return what estimates the maps of a model that is not grounded."""
    saliency = None if concept_set.regions else concept_set.saliency
    return saliency.estimates(directions_of(concept_set.layer, train)) if saliency else None
