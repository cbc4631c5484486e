"""The stage that finds and names a data set's regions."""

from dataclasses import dataclass

import torch
from torch import Tensor

from mcbm import maths, progress
from mcbm.annotators.embedding.annotator import EmbeddingAnnotator
from mcbm.annotators.embedding.presence import vocabulary_fits
from mcbm.annotators.roles import Namer, RegionExamples
from mcbm.concepts.concept_set import Exemplars
from mcbm.concepts.sampling import stratified
from mcbm.data.dataset import Dataset
from mcbm.discovery.regions import find_clusters, masks_of, typical_photos, united
from mcbm.features.feature_set import FeatureSet
from mcbm.features.regions import Regions
from mcbm.store.stages import stage

_REGION_PHOTOS = 512
_FIT_PHOTOS = 256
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
    examples: list[Exemplars]
    unanswered: dict[str, int]


def training_sample(dataset: Dataset, count: int) -> Tensor:
    """Return training rows with the classes in turn, so a small sample is part of a larger."""
    rows = torch.randperm(dataset.n_train, generator=maths.generator(0))
    return stratified(rows, dataset.labels, count)


@stage("fit", version=1)
def check_vocabulary(seen: FeatureSet, embedder: EmbeddingAnnotator) -> bool:
    rows = training_sample(seen.dataset, max(_FIT_PHOTOS, 2 * len(seen.dataset.classes)))
    embeddings = embedder.clip.photos(seen.dataset.photos.take(rows.tolist()))
    return vocabulary_fits(
        embedder.clip, embeddings, seen.dataset.labels[rows], embedder.vocabulary
    )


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


@stage("regions", version=2)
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
    cells = seen.cells(shown.rows)
    regions, examples = united(clusters.regions, [*named.values(), *numbered], cells), []
    for masks in masks_of(regions, cells).unbind(1):
        picks = typical_photos(masks, _EXAMPLES)
        examples.append(Exemplars(shown.rows[picks].tolist(), masks[picks]))
    unanswered = namer.take_unanswered() if namer else {}
    return NamedRegions(regions, [*named, *[None] * len(numbered)], examples, unanswered)
