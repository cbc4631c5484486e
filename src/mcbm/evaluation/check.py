"""A model's concepts against people's labels."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from mcbm import maths
from mcbm.concepts.concept_set import Aucs
from mcbm.data.attributes import attribute_key
from mcbm.data.dataset import Dataset
from mcbm.evaluation.reasons import check_reasons, class_rates
from mcbm.model.bottleneck import Bottleneck
from mcbm.model.concept import Concept
from mcbm.model.heads import concept_values

TRACKED = 0.75  # ROC-AUC on training photos
_MOST_ROWS = 4 * maths.CHUNK


@dataclass(frozen=True)
class PeoplesLabels:
    """Kept by the photos' content, so that they outlast a refit."""

    attributes: list[str]
    digests: list[str]
    labels: Tensor
    """(photos, attributes): 1, 0, or -1 where not annotated."""

    def of(self, dataset: Dataset) -> Tensor:
        place = {dataset.now(digest): row for row, digest in enumerate(self.digests)}
        padded = torch.cat([self.labels, torch.full_like(self.labels[:1], -1)])
        labels = padded[[place.get(digest, -1) for digest in dataset.photos.digests]]
        return labels.masked_fill(~dataset.used[:, None], -1)

    def named(self, concepts: Sequence[Concept]) -> dict[int, int]:
        """Return the attribute of each concept that has an attribute's name."""
        column = {attribute_key(name): a for a, name in enumerate(self.attributes)}
        keys = (attribute_key(concept.name) for concept in concepts)
        return {k: column[key] for k, key in enumerate(keys) if key in column}


def _training_aucs(values: Tensor, labels: Tensor) -> Tensor:
    """Return the ROC-AUC (K, A) of values (N, K) for labels (N, A); 0 where there is none."""
    aucs = torch.zeros(values.shape[1], labels.shape[1])
    for a, column in enumerate(labels.T):
        rows = (column >= 0).nonzero()[:, 0]
        if len(rows := rows[maths.sample_rows(len(rows), _MOST_ROWS)]):
            aucs[:, a] = maths.auc(values[rows], column[rows, None] > 0).nan_to_num(0)
    return aucs


def held_out(values: Tensor, labels: Tensor, dataset: Dataset) -> tuple[Tensor, Tensor, Tensor]:
    """Return a concept's values, an attribute's answers and the classes, on held-out photos."""
    rows = slice(dataset.n_train, None)
    present = labels[rows].float().masked_fill(labels[rows] < 0, torch.nan)
    return values[rows], present, dataset.labels[rows]


def check(
    concepts: Sequence[Concept], values: Tensor, dataset: Dataset, people: PeoplesLabels
) -> dict[str, Any]:
    """Match each concept to an attribute on training photos, and score it on the others."""
    labels, named = people.of(dataset), people.named(concepts)
    aucs, rows = _training_aucs(values[dataset.train], labels[dataset.train]), []
    tracked = aucs.amax(0) >= TRACKED
    for k, concept in enumerate(concepts):
        if k not in named and not aucs[k].any():
            nothing = ("attribute", "matched_by", *Aucs.__annotations__)
            rows.append({"name": concept.name, **dict.fromkeys(nothing), "photos": 0})
            continue
        a = named.get(k, int(aucs[k].argmax()))
        scored = held_out(values[:, k], labels[:, a], dataset)
        figures = vars(Aucs.of(*scored)) | {"photos": int(scored[1].isfinite().sum())}
        tracked[a] |= k in named and (figures["auc"] or 0) >= TRACKED
        match = {"attribute": people.attributes[a], "matched_by": "name" if k in named else "data"}
        rows.append({"name": concept.name, **match, **figures})
    labelled = (labels >= 0).any(1)
    return {
        "concepts": rows,
        "missing": [name for name, ok in zip(people.attributes, tracked, strict=True) if not ok],
        "matched_on": int(labelled[dataset.train].sum()),
        "scored_on": int(labelled[dataset.n_train :].sum()),
    }


def check_decisions(
    parts: Bottleneck, features: Tensor, dataset: Dataset, people: PeoplesLabels
) -> dict[str, Any]:
    """Score the reasons for the test photos, by the attributes of their names."""
    named, given = people.named(parts.concepts), people.of(dataset)
    labels = torch.full((len(given), len(parts.concepts)), -1, dtype=given.dtype)
    labels[:, list(named)] = given[:, list(named.values())]
    rows = torch.arange(len(given))[dataset.test]
    rows = rows[(given[rows] >= 0).any(1)] if (given[rows] >= 0).any() else rows[dataset.used[rows]]
    values = concept_values(parts.layer, features[dataset.test])[rows - dataset.test.start]
    rates = class_rates(labels, dataset.labels, len(dataset.classes))
    figures = check_reasons(parts, values, labels[rows], dataset.labels[rows], rates)
    return figures | {"test_photos": len(rows)}
