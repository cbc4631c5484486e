"""A model's metrics as typed records. `Metrics.plain` gives what metrics.json holds."""

from dataclasses import asdict, dataclass, field
from typing import Any, Literal

from mcbm.discovery.quality import Quality
from mcbm.model.concept import Truth

Measure = Literal["accuracy", "balanced_accuracy"]


@dataclass(frozen=True, kw_only=True)
class Accuracies:
    accuracy: float
    accuracy_interval: list[float]
    balanced_accuracy: float
    balanced_accuracy_interval: list[float]

    def by(self, measure: Measure) -> float:
        return self.accuracy if measure == "accuracy" else self.balanced_accuracy


@dataclass(frozen=True, kw_only=True)
class Level(Accuracies):
    ncc: float
    nec: float
    reached: bool
    converged: bool


@dataclass(frozen=True, kw_only=True)
class Control(Accuracies):
    ncc: float
    concepts: int
    earned: float
    """The model's lead over it."""
    significant: bool | None = None
    """Whether chance cannot account for that lead."""


@dataclass(frozen=True)
class Baseline:
    """Always answering the commonest class of the photos that are scored."""

    label: str
    accuracy: float
    balanced_accuracy: float


@dataclass(frozen=True)
class ConceptAuc:
    macro: float | None
    worst_10: float | None


@dataclass(frozen=True)
class Reliance:
    """The concepts that best predict one of the black box's logits."""

    concepts: list[str]
    weights: list[float]
    unexplained: float
    """The share of its variance that they leave."""


@dataclass(frozen=True)
class Parameters:
    backbone: int
    cbm: int
    total: int


@dataclass(frozen=True, kw_only=True)
class SaeFigures(Quality):
    width: int
    penalty: float
    focus: float
    dead: int
    kept: int
    pruned: Quality


@dataclass(frozen=True, kw_only=True)
class TargetFigures:
    recall: dict[str, float]
    accuracy: float | None
    shift: dict[str, float]
    """What is added to each class's logit."""
    held_out_photos: int
    """On which that was chosen. A group counts once."""
    problem: str | None
    """Why the target cannot be met, if it cannot. Every photo is then unsure."""


@dataclass(frozen=True, kw_only=True)
class Measured(Accuracies):
    """What any labelled photos give."""

    photos: int
    black_box: Accuracies | None
    agreement: float | None
    black_box_mistakes: int | None = None
    mistakes_repeated: float | None = None
    """The share of those for which the model gives the same wrong class."""
    ncc: float
    ncc_predicted_class: float
    nec: float
    named_share: float | None = None
    confirmed_share: float | None = None
    located_share: float | None = None
    concepts: int
    concepts_used: int
    named_used: int | None = None
    patterns_used: int
    weak_names_used: int
    unchecked_names_used: int = 0
    grounded: bool = False
    concept_auc: ConceptAuc
    calibration_error: float
    validation_accuracy: float
    ncc_avg: dict[Measure, float] | None
    by_ncc: dict[str, Level]
    per_class_recall: dict[str, float]
    parameters: Parameters
    unfamiliar: float | None = None
    baseline: Baseline | None = None
    names_right: Truth | None = None
    per_class_recall_interval: dict[str, list[float]] = field(default_factory=dict)
    unsure: float | None = None
    unsure_interval: list[float] | None = None
    accuracy_when_sure: float | None = None
    accuracy_when_sure_interval: list[float] | None = None
    without_target: Accuracies | None = None
    """If a target has moved the decision."""


@dataclass(frozen=True, kw_only=True)
class Facts:
    """What no edit changes."""

    method: str
    black_box_kind: str
    backbone_parameters: int
    usage: dict[str, int | float] | None
    precision: dict[str, str | None] = field(default_factory=dict)
    normal: str | None = None
    version: str | None = None
    """Of the mcbm that made the fit."""


@dataclass(frozen=True, kw_only=True)
class Metrics(Facts, Measured):
    main_measure: Measure
    labelled_by: str
    vocabulary_fits: bool
    refused_phrases: list[str] = field(default_factory=list)
    lean: float | None = None
    controls: dict[str, Control]
    sae: SaeFigures | None
    unanswered: dict[str, int]
    learned_by_black_box: dict[str, bool] = field(default_factory=dict)
    black_box_relies_on: dict[str, Reliance] = field(default_factory=dict)
    target: TargetFigures | None = None
    edits: list[str]
    warnings: list[str] = field(default_factory=list)

    @property
    def main(self) -> float:
        return self.by(self.main_measure)

    @property
    def at_chance(self) -> list[str]:
        """The models that are not clearly better than the baseline."""
        models = {"the concept model": self.without_target or self, "the black box": self.black_box}
        floor = getattr(self.baseline, self.main_measure, 0)
        return [
            name
            for name, model in models.items()
            if model and getattr(model, f"{self.main_measure}_interval")[0] <= floor
        ]

    def plain(self) -> dict[str, Any]:
        return asdict(self) | {"at_chance": chance_warning(self)}


def chance_warning(metrics: Metrics) -> str | None:
    if not (metrics.baseline and (models := metrics.at_chance)):
        return None
    floor, both = getattr(metrics.baseline, metrics.main_measure), len(models) > 1
    return (
        f"{' and '.join(models).capitalize()} {'are' if both else 'is'} not clearly better than "
        f"chance: always answering {metrics.baseline.label!r} scores {floor:.1%} on these "
        f"{metrics.photos:,} photos. Do not rely on its decisions or its reasons. Check the "
        "labels, add photos, or try another --backbone."
    )
