"""VLG-CBM (Srivastava et al., 2024). With `vlg`, a class is asked only about its own concepts."""

from dataclasses import replace

import torch
from torch import Tensor

from mcbm import maths, progress
from mcbm.annotators.registry import Annotators, describe
from mcbm.annotators.respondent import Cost, Question
from mcbm.concepts.concept_set import ConceptSet
from mcbm.concepts.detectors import Labelled, learn_detectors
from mcbm.concepts.labels import Labels, labelled_test_rows
from mcbm.concepts.latents import fit_saliency
from mcbm.config import Settings
from mcbm.data.dataset import Dataset
from mcbm.features.feature_set import FeatureSet
from mcbm.features.place import PHOTO
from mcbm.methods import candidates
from mcbm.methods.baseline import best_on_validation
from mcbm.methods.detector import Detector, crop_to_a_box
from mcbm.methods.estimating import UNNAMED
from mcbm.methods.study import Study
from mcbm.model.concept import Concept
from mcbm.model.layer import Layer
from mcbm.runtime.names import fold
from mcbm.store.stages import stage
from mcbm.words.vocabulary import random_words

_RIDGES = (0.03, 0.3, 3.0)
_LEAKAGE = (
    "Class-conditioned labels leak the class into its concepts: this model is as accurate with "
    "random words, so its explanations cannot be trusted. Use vlg-ca for a fair comparison."
)

Crops = tuple[Tensor, Tensor] | None
"""The features and labels of crops to detected boxes."""


def learn(study: Study) -> tuple[FeatureSet, ConceptSet]:
    features, annotators, settings = study.features, study.annotators, study.settings
    if settings.method == "vlg":
        progress.warn(_LEAKAGE)
    dataset, cached = study.asked.features.dataset, study.cached
    (names, mask), labeller = _asked(dataset, annotators, settings), annotators(settings.annotator)
    by, scorer, crops = describe(settings.annotator), None, None
    # 1 is present, 0 absent, and -1 not known.
    present = torch.zeros(len(dataset.labels), len(names), dtype=torch.int8)
    tested = labelled_test_rows(dataset)
    if settings.baseline.detector:
        by = f"detector:{settings.baseline.detector}"
        crops = _detect(features, names, mask, settings, present)
    elif embedder := labeller.embedder:
        random = settings.random_words
        scorer = (
            embedder.random_scorer(len(names), settings.seed) if random else embedder.scorer(names)
        )
        for rows in maths.chunks(len(embedder.embeddings)):
            present[rows] = scorer(embedder.embeddings[rows]) > scorer.threshold
        shown = embedder.clip.photos(dataset.photos.take(tested.tolist()))
        present[tested] = (scorer(shown) > scorer.threshold).to(torch.int8)
    else:
        questions = _questions(dataset, names, mask, settings.seed)
        present.fill_(-1)
        for i, (q, reply) in enumerate(zip(questions, labeller.answer(questions), strict=True)):
            present[q.rows, i % len(names)] = reply.round().nan_to_num(-1).to(torch.int8)
    present *= mask[dataset.labels]  # Not asked means absent.

    known, passes = present[dataset.train], settings.layer_passes
    detected = (known > 0).any(0)
    concepts = [Concept(name, column=k) for k, name in enumerate(names) if detected[k]]
    held_out = Labels.of_rows(tested, _as_targets(present[tested]))
    seen = study.learning(features.seen)
    layers = (cached(_learn_layer)(seen, known, crops, ridge, passes) for ridge in _RIDGES)
    options = (ConceptSet(concepts, layer.take(detected), by, held_out, scorer) for layer in layers)
    best = best_on_validation(options, features.seen, study)
    saliency = cached(fit_saliency)(features.seen)
    return features, replace(best, saliency=saliency, unanswered=labeller.take_unanswered())


def estimate(study: Study) -> tuple[int, Cost]:
    count, cost = candidates.estimate(study)
    annotators, settings = study.annotators, study.settings
    dataset, labeller = study.asked.features.dataset, annotators(settings.annotator)
    if settings.baseline.detector:
        return count, cost
    if cost.calls:  # The concepts are not known yet.
        each = count // len(dataset.classes) if settings.method == "vlg" else count
        rows = torch.arange(len(dataset.labels))
        questions = [Question(f"{UNNAMED} {k}", rows, rows[:0]) for k in range(each)]
        return count, cost + labeller.cost(questions)
    names, mask = _asked(dataset, annotators, settings)
    return len(names), labeller.cost(_questions(dataset, names, mask, settings.seed))


def _asked(
    dataset: Dataset, annotators: Annotators, settings: Settings
) -> tuple[list[str], Tensor]:
    """Return the concepts, and (classes, concepts) flags for which class is asked about which."""
    names = candidates.candidates(annotators, dataset.classes, settings)
    mask = torch.ones(len(dataset.classes), len(names), dtype=torch.bool)
    if settings.method == "vlg":
        if not (lists := candidates.given_lists(annotators, dataset.classes, settings)):
            embedder, train = annotators.embedder(settings.annotator), dataset.train
            photos = embedder.embeddings[train], dataset.labels[train]
            length = settings.baseline.per_class
            lists = candidates.best_matching(names, embedder.scorer(names), *photos, length)
        folded = [fold(name) for name in names]
        mask = torch.tensor(
            [[n in listed for n in folded] for listed in ({*map(fold, o)} for o in lists)]
        )
        names = [name for name, used in zip(names, mask.any(0), strict=True) if used]
        mask = mask[:, mask.any(0)]
    return random_words(len(names), settings.seed) if settings.random_words else names, mask


def _questions(dataset: Dataset, names: list[str], mask: Tensor, seed: int) -> list[Question]:
    order = torch.randperm(len(dataset.labels), generator=maths.generator(seed))
    order = order[dataset.used[order]]
    return [
        Question(name, rows[mask[dataset.labels[rows], k]], rows[:0])
        for rows in (order[order < dataset.n_train], order[order >= dataset.test.start])
        for k, name in enumerate(names)
    ]


def _as_targets(present: Tensor) -> Tensor:
    return present.float().masked_fill(present < 0, torch.nan)


@stage("layer")
def _learn_layer(seen: FeatureSet, known: Tensor, crops: Crops, ridge: float, passes: int) -> Layer:
    learning = seen
    if crops is not None:
        used = seen.dataset.used[seen.dataset.train]
        learning = seen.of_vectors(torch.cat([seen.train[used], crops[0]]))
        known = torch.cat([known[used], crops[1].to(known.dtype)])
    labelled = Labelled([PHOTO], lambda rows: _as_targets(known[rows]), ridge)
    return learn_detectors(learning, labelled, passes).standardised(seen.learned)


def _detect(
    features: FeatureSet, names: list[str], mask: Tensor, settings: Settings, present: Tensor
) -> Crops:
    """Fill in `present` for all photos, and crop some training photos to a detected box."""
    dataset, options, random = features.dataset, settings.baseline, maths.generator(settings.seed)
    detector = Detector(options.detector or "", features.device)
    backbone = features.extractor().fast
    crop_features, crop_labels = [], []
    with progress.bar("Detecting concepts", len(present)) as advance:
        for label, name in enumerate(dataset.classes):
            rows = (dataset.labels == label).nonzero()[:, 0].tolist()
            class_concepts = mask[label].nonzero()[:, 0]
            prefix = fold(name) if settings.method == "vlg" else None
            boxes = detector.detect(
                dataset.photos.take(rows), [names[k] for k in class_concepts], prefix
            )
            for row, detections in zip(rows, boxes, strict=True):
                present[row, class_concepts] = (detections[:, 0, 0] > options.threshold).to(
                    torch.int8
                )
                if row < dataset.n_train and torch.rand((), generator=random) < options.crop_share:
                    photo = dataset.photos.open(row)
                    crop, inside = crop_to_a_box(photo, detections, options.threshold, random)
                    encoded = backbone.encode_crops(backbone.spec.preprocess.stack([crop]))
                    crop_features.append(encoded["features"][0].float().cpu())
                    crop_labels.append(
                        torch.zeros(len(names)).index_put_((class_concepts,), inside.float())
                    )
                advance(1)
    return (torch.stack(crop_features), torch.stack(crop_labels)) if crop_labels else None
