"""Asking only about the photos whose labels would teach the concept layer most."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from mcbm import maths
from mcbm.annotators.respondent import Question, Respondent
from mcbm.concepts.detectors import fit_logits
from mcbm.concepts.examples import without
from mcbm.concepts.labels import Labels
from mcbm.features.feature_set import FeatureSet
from mcbm.recipe import RECIPE

_MOST = 0.5  # of the fixed protocol's calls
_ROUND = 50  # training photos per concept
_TESTED = 25  # test photos per concept
_POOL = 4096
_AXES = 128
_SETTLED = 0.98  # correlation of a concept's values before and after a round


def count_calls(asked: Iterable[Tensor], batch: int) -> int:
    """Return the calls that these sets of photos take, at `batch` photos a call."""
    return sum(math.ceil(len(rows) / batch) for rows in asked)


def _whole_grids(photos: float, batch: int) -> int:
    return math.ceil(photos / batch) * batch


def allot(
    train: Sequence[Question], test: Sequence[Question], batch: int
) -> tuple[int, list[Question]]:
    """Return how many training photos a concept may be asked about, and the test questions.

    Every concept gets the same: a rare one, which the fixed protocol gives few photos, gains most
    from more.
    """
    tested = [
        replace(q, rows=q.rows[: _whole_grids(min(_TESTED, _MOST * len(q.rows)), batch)])
        for q in test
    ]
    fixed = count_calls((q.rows for q in (*train, *test)), batch)
    left = int(_MOST * fixed) - count_calls((q.rows for q in tested), batch)
    return max(1, left // len(train)) * batch, tested


def most_telling(points: Tensor, doubt: Tensor, precision: Tensor, count: int) -> Tensor:
    """Choose `count` points, one by one, that most reduce the variance of all points' logits.

    This is a greedy A-optimal design under the Laplace approximation. `precision` is that of the
    weights, and `doubt` is each point's p(1 - p). Doubt alone would choose many photos that are
    alike, and does no better than chance.
    """
    spread = points.square().mean(0)  # The axes are principal ones, so the rest is zero.
    pull = torch.linalg.solve(precision, points.T).T.contiguous()
    variance = (pull * points).sum(1)
    chosen = torch.zeros(min(count, len(points)), dtype=torch.long)
    for step in range(len(chosen)):
        weight = doubt / (1 + doubt * variance)
        gain = (weight * (pull.square() @ spread)).index_fill(0, chosen[:step], -1)
        chosen[step] = best = gain.argmax()
        shared = pull @ points[best]
        pull -= weight[best] * shared.outer(pull[best])
        variance -= weight[best] * shared.square()
    return chosen


def ask_adaptively(
    annotator: Respondent,
    planned: Sequence[Question],
    allowance: int,
    seen: FeatureSet,
    batch: int,
    passes: int,
) -> list[tuple[int, Tensor, Tensor]]:
    """Start each concept on the fixed plan's first photos, then follow the layer's doubt.

    A concept stops when a round of new labels hardly changes how the layer ranks photos.
    """
    size = _whole_grids(min(_ROUND, allowance / 2), batch)
    features, whitener = seen.pooled[seen.dataset.train], seen.whitener
    pool = maths.sample_rows(len(features), _POOL)
    pool = pool[seen.dataset.used[pool]]
    candidates, axes, mean = features[pool], whitener.axes[:_AXES].cpu(), whitener.mean.cpu()
    points = (candidates - mean) @ axes.T

    def choose(weight: Tensor, bias: Tensor, known: Tensor, count: int) -> Tensor:
        def doubt(of: Tensor) -> Tensor:
            chance = (of @ weight + bias).sigmoid()
            return chance * (1 - chance)

        labelled = features[known]
        x, fresh = (labelled - mean) @ axes.T, ~torch.isin(pool, known)
        precision = x.T * doubt(labelled) @ x + RECIPE.paper.for_answers * torch.eye(len(axes))
        return pool[fresh][most_telling(points[fresh], doubt(candidates)[fresh], precision, count)]

    asked = [question.rows[:0] for question in planned]
    wanted = {k: question.rows[:size] for k, question in enumerate(planned)}
    answers: list[tuple[int, Tensor, Tensor]] = []
    left, before = allowance, torch.zeros(len(pool), len(planned))
    while wanted:
        replies = annotator.answer([replace(planned[k], rows=rows) for k, rows in wanted.items()])
        for (k, rows), reply in zip(wanted.items(), replies, strict=True):
            answers.append((k, rows, reply))
            asked[k] = torch.cat([asked[k], rows])
        left -= size
        if left <= 0:
            break
        labels = Labels.of(answers, len(planned))
        weight, bias = fit_logits(features, labels, whitener, RECIPE.paper.for_answers, passes)
        now, learnable = maths.standardise(candidates @ weight.T), labels.learnable()
        settled = learnable & ((now * before).mean(0) > _SETTLED)
        before, count = now, min(size, left)
        following = {
            k: choose(weight[k], bias[k], asked[k], count)
            if learnable[k]
            else without(planned[k].rows, asked[k])[:count]
            for k in wanted
            if not settled[k]
        }
        wanted = {k: rows for k, rows in following.items() if len(rows)}
    return answers
