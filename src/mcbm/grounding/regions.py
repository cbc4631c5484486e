"""The stage that finds and names a data set's regions."""

from dataclasses import dataclass, replace
from typing import Protocol

from torch import Tensor

from mcbm import progress
from mcbm.backbones.preprocess import Preprocess
from mcbm.concepts.concept_set import Exemplars
from mcbm.data.sampling import training_sample
from mcbm.discovery.regions import find_clusters, typical_photos, united
from mcbm.features.feature_set import FeatureSet
from mcbm.features.regions import WINDOW_COUNT, RegionPool, Regions
from mcbm.recipe import RECIPE
from mcbm.store.stages import stage

_EXAMPLES = 5


@dataclass(frozen=True)
class Clusters:
    regions: Regions
    on_subject: int
    """How many of the first clusters lie on the photos' subject."""


@dataclass(frozen=True)
class RegionExamples:
    """Clusters of cells, as they are shown to be named."""

    rows: Tensor
    masks: Tensor
    """(rows, clusters, H, W)"""
    view: Preprocess
    """The crop that the masks lie over."""
    on_subject: int
    """How many of the first clusters lie on the photos' subject."""


class RegionNamer(Protocol):
    def name_regions(self, shown: RegionExamples) -> dict[str, list[int]]: ...

    def take_unanswered(self) -> dict[str, int]: ...


@dataclass(frozen=True)
class NamedRegions:
    regions: Regions
    names: list[str | None]
    unanswered: dict[str, int]
    on_subject: int
    """As in `Clusters`."""


@stage("clusters")
def cluster_cells(seen: FeatureSet, seed: int) -> Clusters:
    progress.say("Finding regions.")
    cells = seen.cells(training_sample(seen.dataset, RECIPE.regions.photos))
    return Clusters(*find_clusters(cells, seen.extractor().backbone.shapes["maps"][-1], seed))


@stage("regions")
def name_regions(seen: FeatureSet, clusters: Clusters, namer: RegionNamer | None) -> NamedRegions:
    """Clusters with one name become one region. The others, and the whole subject, get numbers."""
    rows = training_sample(seen.dataset, RECIPE.regions.photos)
    cells, view = seen.cells(rows), seen.extractor().backbone.spec.preprocess
    shown = RegionExamples(
        rows, RegionPool(clusters.regions).masks_of(cells), view, clusters.on_subject
    )
    named = namer.name_regions(shown) if namer else {}
    subject = list(range(clusters.on_subject))
    told = {j for group in named.values() if len(group) <= RECIPE.regions.narrow for j in group}
    numbered = [[j] for j in range(shown.masks.shape[1]) if j not in told]
    if subject and not any(
        2 * len({*group} & {*subject}) > len(subject) for group in named.values()
    ):
        numbered.insert(0, subject)
    regions = united(clusters.regions, [*named.values(), *numbered], cells)
    unanswered = namer.take_unanswered() if namer else {}
    regions = replace(regions, windows=WINDOW_COUNT)
    return NamedRegions(regions, [*named, *[None] * len(numbered)], unanswered, len(subject))


@stage("exemplars")
def typical_of_regions(seen: FeatureSet) -> list[Exemplars]:
    rows, examples = training_sample(seen.dataset, RECIPE.regions.photos), []
    for masks in seen.masks(rows).unbind(1):
        picks = typical_photos(masks, _EXAMPLES)
        examples.append(Exemplars(rows[picks].tolist(), masks[picks]))
    return examples
