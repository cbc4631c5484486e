"""Concept layers that mean nothing, against which a model's accuracy is read."""

from dataclasses import replace

import torch
from torch import Tensor

from mcbm import maths
from mcbm.annotators.task import Task
from mcbm.concepts.labels import Labels
from mcbm.model.layer import Layer, calibrated


def random_projection(train: maths.Rows, count: int, seed: int) -> Layer:
    weight = torch.randn(count, train[:1].shape[1], generator=maths.generator(seed))
    return calibrated(weight, torch.zeros(count), train, Labels.of([], count))


def derangement(count: int, seed: int) -> Tensor:
    """Return a random order in which nothing keeps its place."""
    order = torch.randperm(count, generator=maths.generator(seed))
    return order.roll(1)[order.argsort()]


def with_random_words(task: Task) -> Task:
    return replace(task, settings=replace(task.settings, random_words=True))
