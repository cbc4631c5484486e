"""Are the reasons that a model gives true by people's labels, and are they why it decides?"""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from mcbm import maths
from mcbm.evaluation.metrics import decide, wilson
from mcbm.model.bottleneck import Bottleneck
from mcbm.model.concept import Concept, Truth
from mcbm.model.layer import ConceptLayer
from mcbm.runtime.explainer import support

USUAL, RARE = 0.5, 0.2  # of a class's labels
_FEWEST = 10  # photos of other classes, with an attribute and without


def class_rates(labels: Tensor, classes: Tensor, count: int) -> Tensor:
    """Return the share (C, K) of each class's known labels (N, K) that say present; or NaN."""
    present, known = (
        _by_class(flags.float(), classes, count) for flags in (labels > 0, labels >= 0)
    )
    return present / known


def check_reasons(
    parts: Bottleneck, values: Tensor, labels: Tensor, classes: Tensor, rates: Tensor
) -> dict[str, Any]:
    """Score the decisions for concept values (N, K), by labels (N, K) of 1, 0, or -1 if unknown.

    A reason is a present concept that speaks for the decision, and weighs as much as its share
    among that decision's reasons. One person's label of one photo is often wrong, so a label that
    its class's labels contradict makes no reason false, and is left out of `carried`.
    """
    head, layer = parts.head(), ConceptLayer(parts.layer)
    predicted, rate = decide(head, values)[1], rates[classes]
    weight = support(values, head.weight.T[predicted], layer.border)
    weight = weight / weight.sum(1, keepdim=True).clamp_min(1e-12)
    known = labels >= 0

    def mean(figure: Tensor, where: Tensor) -> float | None:
        total = (weight * where).sum()
        return float((weight * figure.where(where, 0)).sum() / total) if total > 0 else None

    def elsewhere(members: Tensor) -> Tensor:
        """Return the concepts' means over these photos of all classes but the predicted one."""
        sums, counts = (
            _by_class(factor * members, classes, len(rates)) for factor in (values, 1.0)
        )
        sums, counts = ((table.sum(0) - table)[predicted] for table in (sums, counts))
        return torch.where(counts >= _FEWEST, sums / counts, torch.nan)

    def accuracy(present: Tensor, absent: Tensor) -> float:
        corrected = values.where(~present, values.maximum(layer.present))
        corrected = corrected.where(~absent, corrected.minimum(layer.absent))
        return float((decide(head, corrected)[1] == classes).float().mean())

    has = elsewhere((labels == 1) & (rate >= RARE))
    lacks = elsewhere((labels == 0) & (rate < USUAL))
    carried = ((has - lacks) / (values - lacks).clamp_min(1e-6)).clamp(0, 1)
    return {
        "reasons": {
            "scored": mean(known, torch.ones_like(known)) or 0.0,
            "true": mean(labels == 1, known),
            "usual": mean(rate >= USUAL, known),
            "false": mean((labels == 0) & (rate < RARE), known),
            "carried": mean(carried, carried.isfinite()),
        },
        "accuracy": float((predicted == classes).float().mean()),
        "corrected_accuracy": accuracy(labels == 1, labels == 0),
        "corrected_by_class_accuracy": accuracy(rate >= USUAL, rate < RARE),
    }


def _by_class(values: Tensor, classes: Tensor, count: int) -> Tensor:
    return torch.zeros(count, values.shape[1]).index_add_(0, classes, values)


def with_truth(
    parts: Bottleneck, values: Tensor, labels: Tensor
) -> tuple[list[Concept], Truth | None]:
    """Say how often each name is right where it is cited, and how often all are.

    `labels` is as in `check_reasons`. A photo's reasons go together, so intervals count photos.
    """
    head, border, cited = parts.head(), ConceptLayer(parts.layer).border, labels >= 0
    for rows in maths.chunks(len(values)):
        weights = head.weight.T[decide(head, values[rows])[1]]
        cited[rows] &= support(values[rows], weights, border) > 0

    def truth(cited: Tensor, labels: Tensor) -> Truth | None:
        if not (photos := int(cited.any(1).sum())):
            return None
        share = float(labels[cited].double().mean())
        return Truth(share, wilson(share, photos), photos)

    concepts = [
        replace(concept, truth=truth(cited[:, [k]], labels[:, [k]]))
        for k, concept in enumerate(parts.concepts)
    ]
    return concepts, truth(cited, labels)
