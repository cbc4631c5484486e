"""Asking only about the photos that the concept layer is least sure of."""

import math
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from mcbm import maths
from mcbm.annotators.protocol import Annotator, Question
from mcbm.bottleneck.layer import fit_logits
from mcbm.concepts.examples import without
from mcbm.concepts.labels import HARD_RIDGE, Labels

_ROUND = 25  # photos per concept, rounded up to whole grids
_POOL = 20_000
_SETTLED = 0.97  # correlation of a concept's values before and after a round
_MOST = 0.45  # of the fixed protocol's photos


def thinned(question: Question, batch: int) -> Question:
    """Keep the share of a question's grids that the adaptive mode may spend."""
    grids = max(1, int(_MOST * math.ceil(len(question.rows) / batch)))
    return replace(question, rows=question.rows[: grids * batch])


def ask_adaptively(
    annotator: Annotator,
    planned: Sequence[Question],
    features: Tensor,
    whitener: maths.Whitener,
    batch: int,
    passes: int,
) -> list[tuple[int, Tensor, Tensor]]:
    """Start each concept on the fixed plan's first photos, then follow the layer's doubt.

    A concept stops when a round of new labels hardly changes how the layer ranks photos.
    """
    size = math.ceil(_ROUND / batch) * batch
    allowance = [len(thinned(question, batch).rows) for question in planned]
    pool = maths.sample_rows(len(features), _POOL)
    candidates = features[pool]
    asked = [question.rows[:0] for question in planned]
    wanted = {k: q.rows[: min(size, allowance[k])] for k, q in enumerate(planned)}
    answers: list[tuple[int, Tensor, Tensor]] = []
    before = None
    while wanted:
        replies = annotator.answer([replace(planned[k], rows=rows) for k, rows in wanted.items()])
        for (k, rows), reply in zip(wanted.items(), replies, strict=True):
            answers.append((k, rows, reply))
            asked[k] = torch.cat([asked[k], rows])
        labels = Labels.of(answers, len(planned))
        weight, bias = fit_logits(features, labels, whitener, HARD_RIDGE, passes)
        logits = candidates @ weight.T + bias
        now, learnable = maths.standardise(logits), labels.learnable()
        settled = learnable & ((now * before).mean(0) > _SETTLED if before is not None else False)
        before, going, wanted = now, list(wanted), {}
        for k in going:
            order = (
                pool[logits[:, k].abs().argsort(stable=True)] if learnable[k] else planned[k].rows
            )
            rows = without(order, asked[k])[: min(size, allowance[k] - len(asked[k]))]
            if len(rows) and not settled[k]:
                wanted[k] = rows
    return answers
