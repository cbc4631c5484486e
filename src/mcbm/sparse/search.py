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
_SAMPLE, _SAMPLE_A_CLASS = 8000, 30  # rows
_FIRST_STEP, _MOST_STEPS = 1.08, 6  # of the penalty, from a similar problem's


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
    each = max(_SAMPLE_A_CLASS, _SAMPLE // problem.classes)
    if len(problem.y) > 3 * each * problem.classes:  # A sample shows where to look.
        small = problem.sample(each)
        rough = _whole_path(small, targets, tau, alpha, max_rounds)
        starts = [(head, _size(small, head, tau)) for head in rough]
        return fit_near(problem, targets, starts, tau, alpha, max_rounds)
    return _whole_path(problem, targets, tau, alpha, max_rounds)


def _whole_path(
    problem: Problem, targets: Sequence[float], tau: float | None, alpha: float, max_rounds: int
) -> Iterator[Head]:
    slope, (up, down) = problem.evaluate(problem.start()).gradient[:, :-1], problem.costs[..., :-1]
    largest = max(float((-slope / up).max()), float((slope / down).max()), 1e-9) / alpha

    search = _Search(problem, tau, alpha, max_rounds)
    path = [search.visit(largest * 1.001, None)]
    for target in targets:
        while path[-1].size <= target and _worth_going_on(path, target):
            path.append(search.visit(path[-1].head.lam * 0.5, path[-1].head))
        # The count need not be monotone, so refine the first crossing.
        crossing = next((i for i, point in enumerate(path) if point.size > target), None)
        yield search.closest(path[:crossing], None if crossing is None else path[crossing], target)


def fit_near(
    problem: Problem,
    targets: Sequence[float],
    starts: Sequence[tuple[Head, float]],
    tau: float | None,
    alpha: float,
    max_rounds: int = 200,
) -> Iterator[Head]:
    """Like `fit_path`, from each target's head for a similar problem, and that head's size."""
    search, solved = _Search(problem, tau, alpha, max_rounds), dict[float, _Point]()
    for target, (start, size) in zip(targets, starts, strict=True):
        if start.lam not in solved:
            solved[start.lam] = search.visit(start.lam, start)
        point, under, over = solved[start.lam], list[_Point](), None
        # Where the other problem's path ended short of the target, this one's would too.
        ended = size < _CLOSE * target and start.lam == starts[-1][0].lam and len(starts) > 1
        enough = 0 if ended or not start.reached else _CLOSE * target
        for step in range(_MOST_STEPS):
            under, over = (under, point) if point.size > target else ([*under, point], over)
            if under and (over or under[-1].size >= enough):
                break
            factor = _FIRST_STEP ** (2**step * (1 if over else -1))
            point = search.visit(point.head.lam * factor, point.head)
        if under:
            yield search.closest(under, over, target)
        else:
            yield next(_whole_path(problem, [target], tau, alpha, max_rounds))


def _size(problem: Problem, head: Head, tau: float | None) -> float:
    return nec(head.weight) if tau is None else ncc(problem.x, head.weight, tau)


class _Search(NamedTuple):
    problem: Problem
    tau: float | None
    alpha: float
    max_rounds: int

    def visit(self, lam: float, start: Head | None) -> _Point:
        head = solve_from(self.problem, start, lam, self.alpha, 1e-3, self.max_rounds)
        return _Point(head, _size(self.problem, head, self.tau))

    def closest(self, seen: list[_Point], over: _Point | None, target: float) -> Head:
        """`seen` are not above the target. Refine between the last of them and one that is."""
        for _ in range(_REFINEMENTS):
            under = seen[-1]
            if over is None or under.size >= _CLOSE * target:
                break
            share = ((1 + _CLOSE) / 2 * target - under.size) / (over.size - under.size)
            share = min(max(share, 0.15), 0.85)
            lam = under.head.lam * math.pow(over.head.lam / under.head.lam, share)
            point = self.visit(lam, (under if share < 0.5 else over).head)
            seen, over = (seen, point) if point.size > target else ([*seen, point], over)
        best = max(seen, key=lambda point: (point.size, -point.head.lam))
        return replace(best.head, reached=best.size >= _REACHED * target)
