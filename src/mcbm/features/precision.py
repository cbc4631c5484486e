"""Whether features in a lower precision can stand in for those in float32."""

import torch
from torch import Tensor
from torch.nn import functional

from mcbm import maths

_CLASSES, _PHOTOS = 8, 128
_FOLDS = 4
MOST_CHANGED = 0.01
INT8_PHOTOS, INT8_PAYS_FROM = 12, 120
INT8_LEAST_COSINE, INT8_MOST_TIME = 0.98, 0.85


def trial_rows(labels: Tensor) -> Tensor:
    """Choose photos from a few classes, so that each has enough for a probe to be sure of it."""
    classes = labels.unique()
    few = classes[maths.sample_rows(len(classes), _CLASSES)]
    own = [(labels == label).nonzero()[:, 0] for label in few]
    return torch.cat([rows[maths.sample_rows(len(rows), _PHOTOS // len(few))] for rows in own])


def changed_share(exact: Tensor, rough: Tensor, labels: Tensor) -> float:
    """Return the share of held-out decisions of a ridge probe that `rough` features change."""
    mean, targets, changed = exact.mean(0), functional.one_hot(labels).double(), 0
    exact, rough = (exact - mean).double(), (rough - mean).double()
    for fold in range(_FOLDS):
        held = torch.arange(len(labels)) % _FOLDS == fold
        kernel = exact[~held] @ exact[~held].T
        kernel.diagonal().add_(0.1 * kernel.diagonal().mean() + 1e-30)
        weight = exact[~held].T @ torch.linalg.solve(kernel, targets[~held])
        changed += int(((exact[held] @ weight).argmax(1) != (rough[held] @ weight).argmax(1)).sum())
    return changed / len(labels)


def centred_cosine(exact: Tensor, rough: Tensor) -> float:
    """Compare what tells photos apart, and not the large part that all of them share."""
    mean = exact.mean(0)
    return float(torch.cosine_similarity(exact - mean, rough - mean).mean())
