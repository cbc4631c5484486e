"""Samples of the training photos that are fair to every class."""

import torch
from torch import Tensor

from mcbm import maths
from mcbm.data.dataset import Dataset

_GLIMPSE, _GLIMPSE_PER_CLASS = 256, 4


def stratified(rows: Tensor, labels: Tensor, count: int) -> Tensor:
    """Take each class's first row, then each class's second, and so on."""
    return rows[maths.times_before(labels[rows]).argsort(stable=True)[:count]]


def training_sample(dataset: Dataset, count: int) -> Tensor:
    """Return training rows with the classes in turn, so a small sample is part of a larger."""
    rows = torch.randperm(dataset.n_train, generator=maths.generator(0))
    return stratified(rows[dataset.used[rows]], dataset.labels, count)


def glimpse(dataset: Dataset) -> Tensor:
    """Return enough training photos to tell what kind of thing each class shows."""
    return training_sample(dataset, max(_GLIMPSE, _GLIMPSE_PER_CLASS * len(dataset.classes)))
