"""Learning a concept that a user adds, from a phrase or from example photos."""

from dataclasses import replace

import torch
from torch import Tensor

from mcbm import maths
from mcbm.annotators.embedding.annotator import EmbeddingAnnotator
from mcbm.annotators.embedding.clip import Clip
from mcbm.annotators.embedding.vocabulary import load_vocabulary
from mcbm.annotators.registry import parse
from mcbm.concepts import labels
from mcbm.concepts.concept_set import ConceptSet
from mcbm.concepts.editing import Edit
from mcbm.concepts.labels import Labels
from mcbm.config import SIGLIP, Compute, Settings
from mcbm.data.photos import Photos
from mcbm.features.feature_set import FeatureSet
from mcbm.model.bottleneck import Concept
from mcbm.model.layer import Targets, calibrated, fit_logits
from mcbm.store.run import Folder
from mcbm.store.stages import Stages, stage
from mcbm.workflows.saved import Fitted

EXAMPLES = "examples"
_COUNTER_EXAMPLES = 2000


def image_text_model(settings: Settings) -> str:
    """Return the run's own image-text model, or the default one: an edit never pays for labels."""
    kind, model = parse(settings.annotator)
    return model if kind == "siglip" else SIGLIP


def learn_added(
    run: Folder,
    fitted: Fitted,
    features: FeatureSet,
    settings: Settings,
    cached: Stages,
    edit: Edit,
) -> ConceptSet:
    name, rectify = edit.new or "", fitted.draft.layer.floor is not None
    if edit.examples:
        photos = Photos.of([run.path / EXAMPLES / file for file in edit.examples])
        return cached(_from_examples)(features.seen, name, photos, rectify)
    model, precision = image_text_model(settings), Compute(precision=settings.precision)
    return cached(_from_phrase)(features, name, model, precision, settings.domain, rectify)


@stage("added", version=1)
def _from_phrase(
    features: FeatureSet, name: str, model: str, compute: Compute, domain: str | None, rectify: bool
) -> ConceptSet:
    dataset, clip = features.dataset, Clip(model, replace(compute, device=str(features.device)))
    annotator = EmbeddingAnnotator(clip, dataset.photos, dataset.n_train, load_vocabulary(domain))
    scorer, embeddings = annotator.scorer([name]), annotator.embeddings
    ternary = labels.ternary_targets(scorer, embeddings)
    graded = labels.graded_targets(scorer, embeddings, dataset.n_train)
    added = _learn(name, features, features.train, graded, ternary, labels.GRADED_RIDGE, rectify)
    return replace(added, held_out=Labels.sampled(ternary, dataset.test), scorer=scorer)


@stage("added", version=1)
def _from_examples(seen: FeatureSet, name: str, photos: Photos, rectify: bool) -> ConceptSet:
    """The examples are present; random training photos stand for absent."""
    present, digests = seen.extractor()(photos), seen.dataset.photos.digests
    rows = maths.sample_rows(seen.dataset.n_train, _COUNTER_EXAMPLES).tolist()
    x = torch.cat([present, seen.vectors[[r for r in rows if digests[r] not in photos.digests]]])
    flags = (torch.arange(len(x)) < len(present)).float()[:, None]
    ridge = labels.HARD_RIDGE * len(x) / (2 * len(present))  # Fewer examples, a stronger penalty.
    return _learn(name, seen, x, flags.__getitem__, flags.__getitem__, ridge, rectify)


def _learn(
    name: str,
    features: FeatureSet,
    x: Tensor,
    targets: Targets,
    known: Targets,
    ridge: float,
    rectify: bool,
) -> ConceptSet:
    whitener = maths.Whitener(x, torch.device("cpu"))
    weight, bias = fit_logits(x, targets, whitener, ridge, Settings.layer_passes)
    layer = calibrated(weight, bias, x, known, rectify).standardised(features.train)
    return ConceptSet([Concept(name)], layer, "", Labels.of([], 1))
