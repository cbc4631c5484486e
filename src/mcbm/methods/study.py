"""What every method is given."""

from dataclasses import dataclass, field, replace
from functools import cached_property

from torch import Tensor

from mcbm.annotators.registry import Annotators, Roles
from mcbm.annotators.respondent import Cost
from mcbm.annotators.task import Task
from mcbm.backbones.black_box import BlackBox
from mcbm.concepts.latents import Looks
from mcbm.config import Settings
from mcbm.features.feature_set import FeatureSet, kept_rows
from mcbm.methods.pinned import Pinned
from mcbm.store.stages import Stages


@dataclass(frozen=True)
class Study:
    features: FeatureSet
    """With the user's corrections."""
    black_box: BlackBox
    annotators: Annotators
    settings: Settings
    cached: Stages
    replicate: int | None = None
    """The seed of a comparison."""
    pinned: Pinned = field(default_factory=Pinned)
    as_paid_for: "Study | None" = None
    """The study from which paid questions were chosen, if corrections have come since."""
    skipped: list[Cost] = field(default_factory=list)
    """The cost of what a dry run has gone on without."""

    @property
    def asked(self) -> "Study":
        """The study that chooses the questions, so that a correction causes no paid call."""
        return self.as_paid_for or self

    @cached_property
    def roles(self) -> Roles:
        return self.annotators.roles(self.settings)

    @property
    def keep(self) -> Tensor | None:
        return kept_rows(self.features.dataset.n_train, self.replicate)

    def learning(self, seen: FeatureSet) -> FeatureSet:
        """Return the photos that detectors learn from: a comparison's seed leaves some out."""
        left_out = [] if (keep := self.keep) is None else (~keep).nonzero()[:, 0].tolist()
        return replace(seen, dataset=seen.dataset.without(left_out)) if left_out else seen

    def task(self, features: FeatureSet, looks: Looks, region_names: list[str | None]) -> Task:
        annotators, roles = self.annotators, self.roles
        told = annotators.vocabulary, self.settings, self.cached, roles.checker, roles.independent
        return Task(features, looks, region_names, *told, dry=not annotators.will_send)
