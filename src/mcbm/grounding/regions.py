"""The stage that finds and names a data set's regions."""

from dataclasses import dataclass

from mcbm import progress
from mcbm.annotators.roles import Namer, RegionExamples
from mcbm.concepts.concept_set import Exemplars
from mcbm.concepts.sampling import training_sample
from mcbm.discovery.regions import find_clusters, masks_of, typical_photos, united
from mcbm.features.feature_set import FeatureSet
from mcbm.features.regions import Regions
from mcbm.store.stages import stage

_REGION_PHOTOS = 512
_EXAMPLES = 5
_NARROW = 8  # clusters. Those of a wider region are also kept as regions of their own.


@dataclass(frozen=True)
class Clusters:
    regions: Regions
    on_subject: int
    """How many of the first clusters lie on the photos' subject."""


@dataclass(frozen=True)
class NamedRegions:
    regions: Regions
    names: list[str | None]
    unanswered: dict[str, int]


@stage("clusters", version=1)
def cluster_cells(seen: FeatureSet, seed: int) -> Clusters:
    progress.say("Finding regions.")
    cells = seen.cells(training_sample(seen.dataset, _REGION_PHOTOS))
    return Clusters(*find_clusters(cells, seen.extractor().backbone.shapes["maps"][-1], seed))


def region_examples(seen: FeatureSet, clusters: Clusters) -> RegionExamples:
    rows = training_sample(seen.dataset, _REGION_PHOTOS)
    masks = masks_of(clusters.regions, seen.cells(rows))
    return RegionExamples(
        rows, masks, seen.extractor().backbone.spec.preprocess, clusters.on_subject
    )


@stage("regions", version=4)
def name_regions(seen: FeatureSet, clusters: Clusters, namer: Namer | None) -> NamedRegions:
    """Clusters with one name become one region. The others, and the whole subject, get numbers."""
    shown = region_examples(seen, clusters)
    named = namer.name_regions(shown) if namer else {}
    subject = list(range(clusters.on_subject))
    told = {j for group in named.values() if len(group) <= _NARROW for j in group}
    numbered = [[j] for j in range(shown.masks.shape[1]) if j not in told]
    if subject and not any(
        2 * len({*group} & {*subject}) > len(subject) for group in named.values()
    ):
        numbered.insert(0, subject)
    regions = united(clusters.regions, [*named.values(), *numbered], seen.cells(shown.rows))
    unanswered = namer.take_unanswered() if namer else {}
    return NamedRegions(regions, [*named, *[None] * len(numbered)], unanswered)


@stage("exemplars", version=1)
def typical_of_regions(seen: FeatureSet) -> list[Exemplars]:
    rows, examples = training_sample(seen.dataset, _REGION_PHOTOS), []
    for masks in seen.masks(rows).unbind(1):
        picks = typical_photos(masks, _EXAMPLES)
        examples.append(Exemplars(rows[picks].tolist(), masks[picks]))
    return examples
