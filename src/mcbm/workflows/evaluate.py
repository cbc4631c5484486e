"""Evaluating a run photo by photo, on its own test split or on other photos."""

from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mcbm import options, progress
from mcbm.concepts.corrections import corrected, excluded_by
from mcbm.concepts.labels import Labels
from mcbm.config import Compute, ReadingSettings, Settings
from mcbm.data import dataset as datasets
from mcbm.data.dataset import Dataset
from mcbm.data.layouts import Data, read_layout, title_of
from mcbm.data.listing import Example
from mcbm.data.photos import check_photos, pixels_by_path
from mcbm.data.scale import as_the_run_reads
from mcbm.data.tables import write_row
from mcbm.evaluation import metrics
from mcbm.evaluation.cautions import target_cautions
from mcbm.evaluation.record import Metrics, chance_warning
from mcbm.features.extract import Extractor
from mcbm.features.feature_set import FeatureSet
from mcbm.model.bottleneck import Bottleneck
from mcbm.model.explanation import explainer_of
from mcbm.model.heads import concept_values
from mcbm.runtime.errors import McbmError
from mcbm.store.files import atomic
from mcbm.words.clip import Clip
from mcbm.workflows.add import image_text_model
from mcbm.workflows.prepare import predict_test
from mcbm.workflows.saved import Fitted, Saved


class Evaluated(NamedTuple):
    """A model on some photos, which are the test rows of a data set."""

    metrics: Metrics
    dataset: Dataset
    values: Tensor
    black_box: Tensor | None
    features: FeatureSet


def own_test_split(saved: Saved, fitted: Fitted, features: FeatureSet) -> Evaluated:
    dataset = corrected(fitted.dataset, saved.corrections)
    values = concept_values(saved.parts.layer, features.test)
    return Evaluated(
        saved.metrics, dataset, values, fitted.black_box_test, replace(features, dataset=dataset)
    )


def write_disagreements(path: Path, parts: Bottleneck, evaluated: Evaluated) -> None:
    """List the photos to which the model and the black box give different classes."""
    if evaluated.black_box is None:
        raise McbmError(
            "This run's black box reads other features, so cannot be run on new photos."
        )
    data, start = evaluated.dataset, evaluated.dataset.test.start
    explainer = explainer_of(parts)
    predicted = metrics.decide(parts.head(), evaluated.values)[1]
    differ = (predicted != evaluated.black_box) & data.used[start:]
    with atomic(path) as partial, partial.open("w", encoding="utf-8-sig", newline="") as file:
        write_row(file, ["image", "label", "black_box", "concept_model", "probability", "reasons"])
        for row in differ.nonzero()[:, 0].tolist():
            why = explainer.explain({"concepts": evaluated.values[row].numpy()})
            truth, theirs = (
                data.classes[c] for c in (data.labels[start + row], evaluated.black_box[row])
            )
            reasons = "; ".join(f"{c.title} {c.contribution:+.2f}" for c in why.contributions)
            photo = data.photos.paths[start + row]
            write_row(file, [photo, truth, theirs, why.label, round(why.probability, 4), reasons])


def listed(data: Data, given: dict[str, Any], extract: Extractor) -> list[Example]:
    """Return the readable photos of a data set's test split, or else all of them."""
    settings = options.resolve(ReadingSettings, given)
    examples = datasets.held_out_part(read_layout(data, settings.columns, settings.images))
    reading = extract.backbone.spec.reading
    if not (examples := datasets.readable(examples, settings.skip_unreadable, reading)[0]):
        raise McbmError(f"{title_of(data)} has no readable photos.")
    return examples


def features_of(dataset: Dataset, fitted: Fitted, extract: Extractor) -> FeatureSet:
    if fitted.draft.regions:
        extract.pool_along(fitted.draft.regions)
    return FeatureSet.of(extract, dataset).with_regions(fitted.draft.regions)


def evaluate(
    saved: Saved, fitted: Fitted, extract: Extractor, data: Data, given: dict[str, Any]
) -> Evaluated:
    settings = options.resolve(Settings, fitted.settings)
    with progress.collect_warnings() as warnings:
        dataset = _unseen(listed(data, given, extract), title_of(data), saved, fitted, extract)
    features = features_of(dataset, fitted, extract)
    black_box = predict_test(fitted.black_box, features) if fitted.black_box else None
    values = concept_values(saved.parts.layer, features.vectors)
    labels = _concept_labels(fitted, dataset, image_text_model(settings), extract.compute)
    aucs = metrics.concept_aucs(saved.parts, values, labels, dataset)
    photos = features.pooled, values, dataset.labels, black_box
    figures = metrics.measure(saved.parts, *photos, aucs, fitted.facts.backbone_parameters)
    # The controls belong to the run's own test split.
    record = replace(saved.metrics, **vars(figures), controls={}, warnings=warnings)
    missed = [text for _, text in target_cautions(record)]
    record = replace(record, warnings=[*filter(None, [chance_warning(record)]), *missed, *warnings])
    return Evaluated(record, dataset, values, black_box, features)


def not_learned(
    examples: list[Example], saved: Saved, fitted: Fitted, extract: Extractor
) -> tuple[list[Example], dict[Path, str]]:
    """Return those that neither the model nor its backbone learned from, as corrected."""
    reading, data = extract.backbone.spec.reading, fitted.dataset
    digests = check_photos(list(dict.fromkeys(e.path for e in examples)), reading=reading)
    known = data.known.recognise(digests, pixels_by_path(digests, reading))
    seen = {d for d, split in extract.backbone.splits.items() if split != "test"}
    seen |= {*data.photos.digests[data.seen], *excluded_by(saved.corrections)}
    truth = {c.digest: c.label for c in saved.corrections if c.label}
    unseen = (example for example in examples if known[example.path] not in seen)
    return [replace(e, label=truth.get(known[e.path], e.label)) for e in unseen], digests


def _unseen(
    examples: list[Example], title: str, saved: Saved, fitted: Fitted, extract: Extractor
) -> Dataset:
    bits, reading = extract.backbone.spec.preprocess.bit_depth, extract.backbone.spec.reading
    unseen, digests = not_learned(examples, saved, fitted, extract)
    if not unseen:
        raise McbmError(
            f"The model has learned from all photos of {title}, or they are excluded, so they "
            "cannot test it. Give other photos. To see its answers for these, use `mcbm predict`."
        )
    if left_out := len(examples) - len(unseen):
        progress.warn(
            f"{left_out} photos that the model was fitted on, or that are excluded, are left out."
        )
    examples = datasets.match_classes(unseen, classes := fitted.dataset.classes)
    dataset = datasets.assemble(examples, digests, classes, 0, 0, None, reading)
    return replace(dataset, photos=as_the_run_reads(dataset.photos, bits, reading))


def _concept_labels(fitted: Fitted, dataset: Dataset, model: str, compute: Compute) -> Labels:
    """Label the photos again where that is free; else use the labels that any of them have."""
    scorer = fitted.draft.scorer
    if scorer is not None:
        return Labels.of_test_photos(scorer, Clip(model, compute), dataset)
    place = {digest: row for row, digest in enumerate(dataset.photos.digests)}
    moved = torch.tensor([place.get(digest, -1) for digest in fitted.dataset.photos.digests])
    answers = (
        (k, moved[rows], present.masked_fill(moved[rows] < 0, torch.nan))
        for k, rows, present in fitted.draft.held_out.answers()
    )
    return Labels.of(answers, fitted.draft.held_out.concepts)
