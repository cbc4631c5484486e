"""Evaluating a run on photos other than its own test split."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from mcbm import options, progress
from mcbm.annotators.embedding.clip import Clip
from mcbm.concepts.labels import Labels
from mcbm.config import Compute, ReadingSettings, Settings
from mcbm.data import dataset as datasets
from mcbm.data.dataset import Dataset
from mcbm.data.layouts import read_layout
from mcbm.errors import McbmError
from mcbm.evaluation import metrics
from mcbm.evaluation.record import Metrics
from mcbm.features.extract import Extractor
from mcbm.features.feature_set import FeatureSet
from mcbm.model.heads import concept_values
from mcbm.workflows.add import image_text_model
from mcbm.workflows.prepare import predict_test
from mcbm.workflows.saved import Fitted, Saved


def evaluate(
    saved: Saved, fitted: Fitted, extract: Extractor, data: str | Path, given: dict[str, Any]
) -> Metrics:
    settings = options.resolve(Settings, fitted.settings)
    with progress.collect_warnings() as warnings:
        dataset = _unseen(data, options.resolve(ReadingSettings, given), fitted.dataset)
    exact_from = 0 if fitted.features.border < len(fitted.dataset.photos) else None
    if fitted.draft.regions:
        extract.keep_cells(len(dataset.photos))
    features = FeatureSet.of(extract, dataset, exact_from).with_regions(fitted.draft.regions)
    black_box = predict_test(fitted.black_box, features) if fitted.black_box else None
    values = concept_values(saved.parts.layer, features.vectors)
    labels = _concept_labels(fitted, dataset, image_text_model(settings), extract.compute)
    aucs = metrics.concept_aucs(saved.parts, values, labels, 0)
    photos = features.pooled, values, dataset.labels, black_box
    figures = metrics.measure(saved.parts, *photos, aucs, fitted.facts.backbone_parameters)
    # The controls belong to the run's own test split.
    return replace(saved.metrics, **vars(figures), controls={}, warnings=warnings)


def _unseen(data: str | Path, settings: ReadingSettings, own: Dataset) -> Dataset:
    entries = datasets.held_out_part(read_layout(data, settings.columns, settings.images))
    entries, digests = datasets.readable(entries, settings.skip_unreadable)
    if not entries:
        raise McbmError(f"{data} has no readable photos.")
    seen = set(own.photos.digests[own.seen])
    unseen = [entry for entry in entries if digests[entry.path] not in seen]
    if not unseen:
        progress.warn(f"The model was fitted on all photos of {data}, so these figures flatter it.")
    elif len(unseen) < len(entries):
        progress.warn(
            f"{len(entries) - len(unseen)} photos that the model was fitted on are left out."
        )
    entries = datasets.match_classes(unseen or entries, own.classes)
    return datasets.assemble(entries, digests, own.classes, 0, 0)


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
