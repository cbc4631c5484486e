"""A model's figures on labelled photos."""

import math
from dataclasses import replace
from statistics import fmean

import numpy as np
import torch
from torch import Tensor

from mcbm import maths
from mcbm.concepts.labels import Labels
from mcbm.config import LEVELS
from mcbm.data.dataset import Dataset
from mcbm.evaluation.record import (
    Accuracies,
    Baseline,
    ConceptAuc,
    Level,
    Measure,
    Measured,
    Parameters,
)
from mcbm.model.bottleneck import Bottleneck
from mcbm.model.familiarity import Unfamiliar, unfamiliar_share
from mcbm.model.heads import Head, LevelHead
from mcbm.model.layer import ConceptLayer
from mcbm.runtime.explainer import support

_BINS = 10


def decide(head: LevelHead, values: Tensor) -> tuple[Tensor, Tensor]:
    """Return each row's confidence and predicted class."""
    module = Head(head)
    best = [module(values[rows]).softmax(1).max(1) for rows in maths.chunks(len(values))]
    return torch.cat([b.values for b in best]), torch.cat([b.indices for b in best])


def recalls(predicted: Tensor, truth: Tensor) -> dict[int, tuple[int, int]]:
    """Return, for each class that occurs, its hits and its photos."""
    totals = torch.bincount(truth)
    hits = torch.bincount(truth[predicted == truth], minlength=len(totals))
    return {c: (int(hits[c]), int(total)) for c, total in enumerate(totals) if total}


def accuracies(predicted: Tensor, truth: Tensor) -> Accuracies:
    """Return both accuracies with 95% Wilson intervals.

    Balanced accuracy counts as a proportion of fewer photos: Kish's effective number for its
    weights, or fewer still where the small classes are the uncertain ones (Korn and Graubard).
    """
    hits, totals = np.array(list(recalls(predicted, truth).values())).T
    shares, accuracy = hits / totals, float(hits.sum() / len(truth))
    balanced = float(shares.mean())
    effective = len(totals) ** 2 / (1 / totals).sum()
    if variance := (shares * (1 - shares) / np.maximum(totals - 1, 1)).sum() / len(totals) ** 2:
        effective = min(effective, balanced * (1 - balanced) / variance)
    return Accuracies(
        accuracy=accuracy,
        accuracy_interval=wilson(accuracy, len(truth)),
        balanced_accuracy=balanced,
        balanced_accuracy_interval=wilson(balanced, float(effective)),
    )


def clearly_better(right: Tensor, other: Tensor, weights: Tensor) -> bool:
    """Say whether one model is right more often than another, by a paired test at 2.5%."""
    gains = (right.float() - other.float()) * weights
    return bool(gains.sum() > maths.Z_95 * gains.norm())


def wilson(share: float, photos: float) -> list[float]:
    pull = maths.Z_95**2 / photos
    centre, half = share + pull / 2, math.sqrt(pull * share * (1 - share) + pull**2 / 4)
    low, high = ((centre + sign * half) / (1 + pull) for sign in (-1, 1))
    return [min(max(low, 0.0), share), max(min(high, 1.0), share)]


def calibration_error(confidence: Tensor, right: Tensor) -> float:
    bins = (confidence * _BINS).long().clamp(max=_BINS - 1)
    gaps = torch.zeros(_BINS).index_add_(0, bins, confidence - right.float())
    return float(gaps.abs().sum()) / len(right)


def concept_aucs(
    parts: Bottleneck, values: Tensor, labels: Labels, dataset: Dataset
) -> list[float | None]:
    """Score each concept against the annotator's labels of the test photos, if of both kinds."""
    answers = labels.answers()
    aucs: list[float | None] = []
    for k, concept in enumerate(parts.concepts):
        auc = math.nan
        if concept.column is not None and concept.column < len(answers):
            _, rows, present = answers[concept.column]
            rows, present = rows[dataset.used[rows]], present[dataset.used[rows]]
            auc = float(maths.auc(values[rows - dataset.test.start, k, None], present[:, None] > 0))
        aucs.append(None if math.isnan(auc) else auc)
    return aucs


def supports(parts: Bottleneck, values: Tensor) -> Tensor:
    """Return each concept's share of the reasons for each row's decision."""
    head, border = parts.head(), ConceptLayer(parts.layer).border
    predicted = decide(head, values)[1]
    normal = predicted[:, None] == (-1 if parts.normal is None else parts.normal)
    return support(values, head.weight.T[predicted], border, normal)


def unsure(parts: Bottleneck, pooled: Tensor, values: Tensor) -> Tensor:
    """Flag the rows that `Explainer.predict` calls unsure."""
    head, least, flags = parts.head(), parts.point.least_lead if parts.point else 0, []
    for rows in maths.chunks(len(values)):
        first, second = (values[rows] @ head.weight + head.bias).topk(2).values.T
        doubted = (first - second < least) | ~supports(parts, values[rows]).any(1)
        known = parts.familiarity
        flags.append(doubted | Unfamiliar(known)(pooled[rows]) if known else doubted)
    return torch.cat(flags)


def share_of(flags: Tensor) -> tuple[float | None, list[float] | None]:
    """Return the share that is true, and its interval."""
    if not len(flags):
        return None, None
    return (share := int(flags.sum()) / len(flags)), wilson(share, len(flags))


def with_support(parts: Bottleneck, values: Tensor) -> Bottleneck:
    """Give each concept its mean share of the support for these photos' decisions."""
    total = torch.zeros(values.shape[1], dtype=torch.float64)
    for rows in maths.chunks(len(values)):
        total += supports(parts, values[rows]).sum(0)
    shares = zip(parts.concepts, (total / len(values)).tolist(), strict=True)
    return replace(parts, concepts=[replace(concept, support=share) for concept, share in shares])


def by_level(heads: list[LevelHead], values: Tensor, truth: Tensor) -> dict[str, Level]:
    def level(head: LevelHead) -> Level:
        scores = vars(accuracies(decide(head, values)[1], truth))
        return Level(
            **scores, ncc=head.ncc, nec=head.nec, reached=head.reached, converged=head.converged
        )

    return {f"{head.level:g}": level(head) for head in heads}


def over_levels(levels: dict[str, Level]) -> dict[Measure, float] | None:
    """Return the paper's "avg": the mean over the levels 5, 10, ..., 30, if all are there."""
    if any(str(level) not in levels for level in LEVELS):
        return None
    names: tuple[Measure, ...] = ("accuracy", "balanced_accuracy")
    return {name: fmean(levels[str(level)].by(name) for level in LEVELS) for name in names}


def measure(
    parts: Bottleneck,
    pooled: Tensor,
    values: Tensor,
    truth: Tensor,
    black_box: Tensor | None,
    aucs: list[float | None],
    backbone_parameters: int,
) -> Measured:
    """Measure from some photos' features and concept values, and the black box's predictions."""
    head = parts.head()
    confidence, predicted = decide(head, values)
    levels = by_level(parts.heads, values, truth)
    known = sorted(auc for auc in aucs if auc is not None)
    added = sum(t.numel() for t in (parts.layer.weight, parts.layer.bias, head.weight, head.bias))
    if probes := parts.layer.probes:  # A grounded concept's pooled weights are zeros.
        added += sum(group.weight.numel() + len(group.place.gate or ()) for group in probes)
        added -= int((~parts.layer.weight.any(1)).sum()) * parts.layer.weight.shape[1]
    counts = torch.bincount(truth)
    worst = known[: math.ceil(len(known) / 10)]
    repeated = None if black_box is None else (predicted == black_box)[black_box != truth].float()
    doubted, hits = unsure(parts, pooled, values), recalls(predicted, truth)
    doubts, rest = share_of(doubted), share_of((predicted == truth)[~doubted])
    moved = parts.point and any(parts.point.shift)
    return Measured(
        **vars(accuracies(predicted, truth)),
        photos=len(truth),
        black_box=None if black_box is None else accuracies(black_box, truth),
        agreement=None if black_box is None else float((predicted == black_box).float().mean()),
        black_box_mistakes=None if repeated is None else len(repeated),
        mistakes_repeated=float(repeated.mean())
        if repeated is not None and len(repeated)
        else None,
        ncc=head.ncc,
        ncc_predicted_class=head.ncc_predicted,
        nec=head.nec,
        **with_support(parts, values).outline().name_figures(),
        grounded=parts.regions is not None,
        concept_auc=ConceptAuc(fmean(known), fmean(worst)) if known else ConceptAuc(None, None),
        calibration_error=calibration_error(confidence, predicted == truth),
        validation_accuracy=head.validation_accuracy,
        ncc_avg=over_levels(levels),
        by_ncc=levels,
        per_class_recall={parts.classes[c]: k / n for c, (k, n) in hits.items()},
        per_class_recall_interval={
            parts.classes[c]: wilson(k / n, n) for c, (k, n) in hits.items()
        },
        unsure=doubts[0],
        unsure_interval=doubts[1],
        accuracy_when_sure=rest[0],
        accuracy_when_sure_interval=rest[1],
        without_target=accuracies(decide(replace(parts, point=None).head(), values)[1], truth)
        if moved
        else None,
        parameters=Parameters(backbone_parameters, added, backbone_parameters + added),
        unfamiliar=unfamiliar_share(parts.familiarity, pooled),
        baseline=Baseline(
            parts.classes[int(counts.argmax())],
            int(counts.max()) / len(truth),
            1 / len(truth.unique()),
        ),
    )
