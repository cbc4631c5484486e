"""A round of the solver for small heads: one damped Newton step on all classes together.

Classes that are nearly separable depend strongly on each other, which only such a step follows.
"""

import torch
from torch import Tensor

from mcbm.sparse.penalty import Penalty
from mcbm.sparse.problem import Evaluated, Problem

_NEW_PER_CLASS = 3
_RELEASING, _MOST_PIVOTS = 3, 12
_SHORTEST = 1e-4  # of a step
FIRST_DAMPING, _LEAST_DAMPING, _MOST_DAMPING = 3e-2, 1e-6, 1e6


def working_set(point: Tensor, violation: Tensor) -> Tensor:
    """Flag the non-zero weights, the biases and each class's worst violators."""
    chosen = point != 0
    chosen[:, -1] = True
    count = max(_NEW_PER_CLASS, int(chosen.sum()) // (8 * len(point)), 48 // len(point))
    worst, columns = violation.masked_fill(chosen, 0).topk(min(count, point.shape[1]))
    return chosen | torch.zeros_like(chosen).scatter_(1, columns, worst > 0)


def newton_round(
    problem: Problem, at: Evaluated, chosen: Tensor, penalty: Penalty, damping: float
) -> tuple[Evaluated, float]:
    """Return a point that is no worse, and the damping for the next round."""
    (l1, l2), point = penalty, at.point
    gradient = at.gradient + l2 * point
    # Each weight keeps its sign or stops at zero, so the penalty is linear.
    signs = torch.where(point != 0, point, -gradient).sign()
    signs[:, -1] = 0
    gradient = (gradient + l1.slope(signs))[chosen]
    hessian = problem.hessian(point, chosen)
    diagonal = hessian.diagonal()
    diagonal += damping * diagonal + l2[chosen] + 1e-9 * diagonal.max() + 1e-30
    factor, failed = torch.linalg.cholesky_ex(hessian)
    if not failed:
        target = torch.zeros_like(point)
        target[chosen] = _minimiser(factor, gradient, point[chosen], signs[chosen])
        before = (at.loss + penalty.of(point)) * (1 + 4 * torch.finfo(point.dtype).eps)
        length = 1.0
        while length > _SHORTEST:
            tried = problem.evaluate(torch.lerp(point, target, length))
            if tried.loss + penalty.of(tried.point) <= before:
                damping *= 0.25 if length == 1 else 4
                return tried, min(max(damping, _LEAST_DAMPING), _MOST_DAMPING)
            length /= 2
    return at, min(30 * damping, _MOST_DAMPING)


def _minimiser(factor: Tensor, gradient: Tensor, start: Tensor, signs: Tensor) -> Tensor:
    """Minimise the quadratic model, from its Cholesky factor, while no weight changes sign.

    Weights that would are held at zero by Lagrange multipliers, so the factor serves throughout.
    """

    def forward(vectors: Tensor) -> Tensor:
        return torch.linalg.solve_triangular(factor, vectors, upper=False)

    def step(half: Tensor) -> Tensor:
        return torch.linalg.solve_triangular(factor.T, half, upper=True)[:, 0]

    def multipliers() -> Tensor:
        return torch.linalg.solve_ex(units.T @ units, -start[held, None] - units.T @ free).result

    free = forward(-gradient[:, None])
    target, held, units = start + step(free), start.new_zeros(0).long(), factor[:, :0]
    for pivot in range(_MOST_PIVOTS):
        new = (signs * target < 0).nonzero()[:, 0]
        if not len(new):
            break
        held = torch.cat([held, new])
        fresh = factor.new_zeros(len(factor), len(new)).scatter_(0, new[None], 1)
        units = torch.cat([units, forward(fresh)], dim=1)
        pull = multipliers()
        if pivot < _RELEASING and not (needed := pull[:, 0] * signs[held] > 0).all():
            held, units = held[needed], units[:, needed]
            pull = multipliers()
        target = (start + step(free + units @ pull)).index_fill_(0, held, 0)
    return target.masked_fill(signs * target < 0, 0)
