"""Choosing the training photos whose answers teach a concept most."""

from collections.abc import Callable

import torch
from torch import Tensor

from mcbm.concepts.concept_set import Answers, Held
from mcbm.concepts.learner import NOISE, Learner
from mcbm.model.layer import Layer

_CANDIDATES = 600
_DOUBT_WIDTH = 0.25
_WITHIN_CLASSES = 0.25  # 1 would spend the same doubt on every class
_LIKELY = 0.1  # the share of the pool that a hint points to


def choose_photos(
    learner: Learner,
    answers: Answers,
    base: Layer | None,
    held: Held,
    count: int,
    phrase: Callable[[Tensor], Tensor | None],
    latents: Callable[[Tensor], Tensor | None],
) -> list[int]:
    """Return rows that have no answer yet.

    Until there is both a yes and a no, the photos are varied, and some follow a hint: the concept
    as it was discovered, or else the `phrase`'s scores for some rows. If that finds only one kind,
    the photos on which the `latents` fire most come next, since each shows another pattern.
    """
    rows, present = learner.known(answers)
    asked = torch.tensor(
        [learner.row_of[d] for d in answers if d in learner.row_of], dtype=torch.long
    )
    pool, doubt, chosen = learner.pool, torch.ones(len(learner.pool)), list[int]()
    free, weights = ~torch.isin(pool, asked), learner.prior(held)

    def pick(doubt: Tensor, count: int) -> None:
        options = (doubt * free).argsort(descending=True, stable=True)[
            : min(_CANDIDATES, int(free.sum()))
        ]
        known = torch.cat([rows[-_CANDIDATES:], torch.tensor(chosen, dtype=torch.long)])
        picks = options[
            _most_telling(learner, pool[options], doubt[options], known, weights, count)
        ]
        free[picks] = False
        chosen.extend(pool[picks].tolist())

    if 0 < present.sum() < len(present):
        posterior = learner.posterior(rows, present, base, held)
        fitted = present - NOISE * (present - posterior.left_out) / (1 + NOISE)
        border = (fitted[present > 0].mean() + fitted[present == 0].mean()) / 2
        doubt = (
            -(((learner.on_pool(posterior, base) - border) / _DOUBT_WIDTH) ** 2) / 2
        ).exp() + 1e-4
        labels = learner.seen.dataset.labels[pool]
        mean = torch.bincount(labels, doubt) / torch.bincount(labels).clamp_min(1)
        doubt /= mean[labels].float() ** _WITHIN_CLASSES
    else:
        hint = phrase(pool) if base is None else base(learner.seen.vectors[pool])[:, 0]
        if hint is not None:
            hint = -hint if present.sum() > 0 else hint
            pick((hint >= hint.quantile(1 - _LIKELY)) + 1e-4, count // (2 if base else 3))
        if len(present) and (codes := latents(pool)) is not None:
            doubt = (0.2 * doubt).index_fill(0, codes[:, codes.any(0)].argmax(0), 1)
    pick(doubt, count - len(chosen))
    rest = learner.order[len(pool) :]
    return (chosen + rest[~torch.isin(rest, asked)][:count].tolist())[:count]


def _most_telling(
    learner: Learner, rows: Tensor, doubt: Tensor, known: Tensor, weights: Tensor, count: int
) -> Tensor:
    """Pick, one by one, the rows whose answers most reduce the variance of the doubtful ones."""
    both = torch.cat([known, rows])
    kernel, n = learner.kernel(both, weights), len(known)
    told = torch.linalg.solve(kernel[:n, :n] + NOISE * torch.eye(n), kernel[:n, n:])
    covariance = kernel[n:, n:] - kernel[n:, :n] @ told
    picks = torch.zeros(min(count, len(rows)), dtype=torch.long)
    for step in range(len(picks)):
        gain = covariance.square() @ doubt / (covariance.diag() + NOISE) * doubt.sqrt()
        picks[step] = best = gain.index_fill(0, picks[:step], -1).argmax()
        column = covariance[best].clone()
        covariance -= column.outer(column) / (column[best] + NOISE)
    return picks
