"""What reports and figures are made from."""

from collections import Counter
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from torch import Tensor

from mcbm import maths
from mcbm.concepts.concept_set import ConceptSet, Exemplars
from mcbm.data.dataset import Dataset
from mcbm.evaluation.metrics import decide
from mcbm.features.feature_set import FeatureSet
from mcbm.model.bottleneck import Bottleneck
from mcbm.model.layer import ConceptLayer


@dataclass(frozen=True)
class ReportContent:
    parts: Bottleneck
    fitted: ConceptSet
    dataset: Dataset
    values: Tensor
    """The concept values of the test photos."""
    black_box: Tensor
    """Its predictions for them."""
    aucs: list[float | None]
    metrics: dict[str, Any]
    settings: dict[str, Any]
    edited_exemplars: dict[int, Exemplars] = field(default_factory=dict)
    """By concept, for those that an edit has made or changed."""
    findings: dict[str, Any] | None = None
    """What `Run.findings(pictures=True)` returns."""
    features: FeatureSet | None = None
    """Without them, test photos have no maps, and other photos no concept values."""
    accuracies: list[float | None] = field(default_factory=list)
    """The main measure after no edit, after one, and so on; None where it was not measured."""
    record: dict[str, Any] | None = None
    groups: dict[str, Any] = field(default_factory=dict)

    @cached_property
    def excluded(self) -> frozenset[int]:
        return frozenset(self.dataset.excluded)

    @property
    def counted(self) -> Tensor:
        """Flags the test photos that have concept values and are not excluded."""
        return self.dataset.used[self.dataset.test][: len(self.values)]

    @cached_property
    def predicted(self) -> Tensor:
        return decide(self.parts.head(), self.values)[1]

    @property
    def truth(self) -> Tensor:
        return self.dataset.labels[self.dataset.test]

    @property
    def confusions(self) -> list[tuple[tuple[int, int], int]]:
        """Each (true, predicted) pair of classes with its count, the commonest first."""
        if not self.counted.any():
            return []
        truth, predicted = (
            column[self.counted].tolist() for column in (self.truth, self.predicted)
        )
        return Counter(zip(truth, predicted, strict=True)).most_common()

    def top_photos(self, count: int) -> list[list[int]]:
        """Return each concept's highest test photos, as rows of the data set."""
        kept = self.counted.nonzero()[:, 0]
        rows = maths.top_rows(lambda part: self.values[kept[part]], len(kept), count)
        return (kept[rows] + self.dataset.test.start).tolist()

    def exemplars(self, concept: int) -> Exemplars:
        """Return its highest training photos, less those that are excluded.

        A map is all zeros in a photo that does not have the concept.
        """
        column, known = self.parts.concepts[concept].column, self.fitted.exemplars
        shown = known[column] if column is not None and column < len(known) else Exemplars([], None)
        shown = self.edited_exemplars.get(concept, shown)
        kept = [k for k, row in enumerate(shown.rows) if row not in self.excluded]
        rows = [shown.rows[k] for k in kept]
        if shown.heat is None or not self.parts.has_map(self.parts.concepts[concept]):
            return Exemplars(rows, None)
        heat = shown.heat[[k for k in kept if k < len(shown.heat)]]
        if self.features:
            layer = ConceptLayer(self.parts.layer.take([concept]))
            heat = (
                heat * (layer(self.features.vectors[rows[: len(heat)]]) > layer.border)[..., None]
            )
        return Exemplars(rows, heat)
