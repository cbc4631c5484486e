"""Checking names by asking a judge, who sees one grid a concept and no reference photos."""

from itertools import islice

import torch
from torch import Tensor

from mcbm import maths
from mcbm.annotators.held_out import HeldOut, Sample
from mcbm.annotators.respondent import Question, Respondent
from mcbm.annotators.task import Task
from mcbm.concepts.names import Candidate
from mcbm.data.dataset import Dataset
from mcbm.model.concept import Evidence
from mcbm.model.heads import concept_values
from mcbm.model.layer import Layer

_GRID = (12, 13)  # photos where a concept is high, and low


def ask(
    task: Task, layer: Layer, named: list[Candidate], judge: Respondent
) -> list[Evidence | None]:
    """Grounded concepts are compared within classes. The paper's are judged by their latents."""
    seen = task.looks.features
    if task.grounded:
        values = concept_values(layer, seen.vectors)
        samples = {k: _within_classes(column, seen.dataset) for k, column in enumerate(values.T)}
    else:
        final = HeldOut(task.looks).final
        samples = {k: final(name.latents) for k, name in enumerate(named) if name.latents}
    grids = [Sample(s.active[: _GRID[0]], s.inactive[: _GRID[1]]) for s in samples.values()]
    orders = [
        torch.randperm(len(s.rows), generator=maths.generator(n)) for n, s in enumerate(grids)
    ]
    asked = list(zip(samples, grids, orders, strict=True))
    answers = judge.answer([Question(named[k].name, s.rows[o], o[:0]) for k, s, o in asked])
    evidence: list[Evidence | None] = [None] * len(named)
    for (k, sample, order), answer in zip(asked, answers, strict=True):
        auc = next(iter(sample.aucs(scores := answer[order.argsort(), None])), None)
        active = (torch.arange(len(scores)) < len(sample.active)) + 0 * scores[:, 0]
        interval = maths.auc_interval(auc, active, torch.zeros(len(active), dtype=torch.long))
        evidence[k] = Evidence(auc, None, task.independent, task.grounded, interval=interval)
    return evidence


def _within_classes(values: Tensor, dataset: Dataset) -> Sample:
    """Choose a concept's highest photos, and for each the lowest of its class."""
    order, labels = values.argsort(descending=True, stable=True), dataset.labels
    order = order[dataset.used[order]]
    high, rising, low = order[: min(_GRID[0], len(order) // 2)], order.flip(0), list[int]()
    for label in labels[high].tolist():
        free = (row for row in rising[labels[rising] == label].tolist() if row not in low)
        low += islice((row for row in free if row not in high), 1)
    return Sample(high, torch.tensor(low or rising[:1].tolist()))
