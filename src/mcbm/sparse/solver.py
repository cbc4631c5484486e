"""Multinomial regression with an elastic net (paper, equation 4).

Each round checks the optimality conditions of the whole problem, and then works on the non-zero
weights and the worst violators: see `newton` while those are few, and `blocks` otherwise. From a
cold start the penalty comes down in stages, or the first rounds would take in far too many weights.

The L1 penalty of each weight can be scaled, separately for each sign: see `Problem.costs`.
"""

from dataclasses import dataclass, replace

import torch
from numpy.typing import ArrayLike
from torch import Tensor

from mcbm.runtime.errors import McbmError
from mcbm.sparse.blocks import block_round
from mcbm.sparse.newton import FIRST_DAMPING, newton_round, working_set
from mcbm.sparse.penalty import Penalty
from mcbm.sparse.problem import Problem

_FEW, _AFFORDABLE = 1000, 4000  # coefficients
_PATIENCE = 3  # rounds by blocks for each _FEW coefficients, before Newton's are afforded
_FEW_CLASSES = 64  # With more, each depends less on any other.
_STAGE = 0.15


@dataclass(frozen=True)
class Head:
    weight: Tensor
    """(K, C), with exact zeros."""
    bias: Tensor
    lam: float
    converged: bool
    residual: float
    """The largest violation of the optimality conditions."""
    reached: bool = True
    """False if a search could not come close to its target."""


def beside_input(head: Head, problem: Problem) -> Head:
    """Move a head to the device of x, which need not be the one that it was solved on."""
    device = problem.x.device
    return replace(head, weight=head.weight.to(device), bias=head.bias.to(device))


def solve(
    x: Tensor | ArrayLike,
    y: Tensor | ArrayLike,
    lam: float,
    alpha: float = 0.99,
    *,
    sample_weight: Tensor | ArrayLike | None = None,
    tol: float = 1e-3,
    max_rounds: int = 200,
) -> Head:
    """Minimise mean cross-entropy + lam (alpha |W|_1 + (1 - alpha)/2 |W|^2); the bias is free.

    x is (N, K) and y holds class numbers. It has converged when no optimality condition is
    violated by more than `tol * lam`, or by more than the precision of x allows to tell.
    """
    problem = Problem(x, y, sample_weight)
    return beside_input(solve_from(problem, None, lam, alpha, tol, max_rounds), problem)


def solve_from(
    problem: Problem, start: Head | None, lam: float, alpha: float, tol: float, max_rounds: int
) -> Head:
    if not lam >= 0 or not 0 <= alpha <= 1:
        raise McbmError("The head needs lam >= 0, and alpha between 0 and 1.")
    point = problem.start()
    if start is not None:
        point = torch.cat([start.weight.T, start.bias[:, None]], dim=1).to(point)
        point = point.masked_fill(
            torch.where(point > 0, problem.costs[0], problem.costs[1]).isinf(), 0
        )
    at, damping, by_blocks = problem.evaluate(point), FIRST_DAMPING, 0
    enough = max(tol * lam, problem.precision)
    stage = lam if start else float(at.gradient.abs().max())
    for done in range(max_rounds + 1):
        stage = lam if done == max_rounds or stage * _STAGE < max(lam, enough) else stage * _STAGE
        penalty = Penalty.scaled(problem.costs, stage, alpha, problem.ridge)
        violation = penalty.l1.violation(at.point, at.gradient + penalty.l2 * at.point)
        residual = max(0.0, float(violation.max()))
        if stage == lam and (residual <= enough or done == max_rounds):
            break
        chosen = working_set(at.point, violation)
        size = int(chosen.sum())
        few = size <= _FEW and problem.classes <= _FEW_CLASSES
        if few or (size <= _AFFORDABLE and by_blocks >= _PATIENCE * max(size / _FEW, 2)):
            at, damping = newton_round(problem, at, chosen, penalty, damping)
        else:
            close = max(enough / 2, (stage - lam) / 4)
            at = problem.evaluate(block_round(problem, at, violation, penalty, close))
            by_blocks += 1
    weight, bias = at.point[:, :-1].T.contiguous(), at.point[:, -1]
    return Head(weight, bias - bias.mean(), lam, residual <= enough, residual)
