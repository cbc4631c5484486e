"""The search for the penalty that gives a target sparsity."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from numpy.typing import ArrayLike
from torch import Tensor

from mcbm.errors import McbmError
from mcbm.sparse.measures import ncc, nec
from mcbm.sparse.problem import Problem
from mcbm.sparse.solver import Head, beside_input, solve_from

_CLOSE = 0.985  # of the target: near enough to stop refining
_REACHED = 0.9
_SURE_HALVINGS, _MOST_HALVINGS = 8, 14  # of the largest useful penalty
_REFINEMENTS = 12


class _Point(NamedTuple):
    head: Head
    size: float


def fit_to_ncc(
    x: Tensor | ArrayLike,
    y: Tensor | ArrayLike,
    target: float = 5,
    *,
    tau: float = 0.95,
    alpha: float = 0.99,
    sample_weight: Tensor | ArrayLike | None = None,
) -> Head:
    """Return the head whose NCC is closest to `target` without passing it."""
    problem = Problem(x, y, sample_weight)
    return beside_input(next(fit_path(problem, [target], tau, alpha)), problem)


def fit_to_nec(
    x: Tensor | ArrayLike,
    y: Tensor | ArrayLike,
    target: float = 5,
    *,
    alpha: float = 0.99,
    sample_weight: Tensor | ArrayLike | None = None,
) -> Head:
    """Return the head whose NEC is closest to `target` without passing it."""
    problem = Problem(x, y, sample_weight)
    return beside_input(next(fit_path(problem, [target], None, alpha)), problem)


def _worth_going_on(path: list[_Point], target: float) -> bool:
    """Separable data stop gaining weights, and the path's far end is the slowest to solve."""
    if len(path) <= _SURE_HALVINGS:
        return True
    left, growth = _MOST_HALVINGS + 1 - len(path), (path[-1].size - path[-4].size) / 3
    return left > 0 and path[-1].size + max(2 * growth, 0.5) * left >= _REACHED * target


def fit_path(
    problem: Problem,
    targets: Sequence[float],
    tau: float | None,
    alpha: float,
    max_rounds: int = 200,
) -> Iterator[Head]:
    """Yield a head per target, all from one warm-started path. Without `tau`, count NEC."""
    if not min(targets) > 0 or not 0 < alpha <= 1:
        raise McbmError("The search needs a target above 0, and alpha above 0 and at most 1.")
    slope, (up, down) = problem.evaluate(problem.start()).gradient[:, :-1], problem.costs[..., :-1]
    largest = max(float((-slope / up).max()), float((slope / down).max()), 1e-9) / alpha

    def visit(lam: float, start: Head | None) -> _Point:
        head = solve_from(problem, start, lam, alpha, 1e-3, max_rounds)
        return _Point(head, nec(head.weight) if tau is None else ncc(problem.x, head.weight, tau))

    path = [visit(largest * 1.001, None)]
    for target in targets:
        while path[-1].size <= target and _worth_going_on(path, target):
            path.append(visit(path[-1].head.lam * 0.5, path[-1].head))
        # The count need not be monotone, so refine the first crossing.
        crossing = next((i for i, point in enumerate(path) if point.size > target), None)
        seen = path[:crossing]
        if crossing is not None:
            under, over = path[crossing - 1], path[crossing]
            for _ in range(_REFINEMENTS):
                if under.size >= _CLOSE * target:
                    break
                share = ((1 + _CLOSE) / 2 * target - under.size) / (over.size - under.size)
                share = min(max(share, 0.15), 0.85)
                lam = under.head.lam * math.pow(over.head.lam / under.head.lam, share)
                point = visit(lam, (under if share < 0.5 else over).head)
                under, over = (under, point) if point.size > target else (point, over)
                seen.append(under)
        best = max(seen, key=lambda point: (point.size, -point.head.lam))
        yield replace(best.head, reached=best.size >= _REACHED * target)
