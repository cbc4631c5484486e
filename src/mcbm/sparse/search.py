"""The search for the penalty that gives a target sparsity."""

import math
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
    return beside_input(fit_path(problem, target, tau, alpha), problem)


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
    return beside_input(fit_path(problem, target, None, alpha), problem)


def _worth_going_on(path: list[_Point], largest: float, target: float) -> bool:
    """Say whether a smaller penalty may reach the target. Separable data stop gaining weights."""
    halvings, recent = round(math.log2(largest / path[-1].head.lam)), path[-4:]
    if halvings < _SURE_HALVINGS or len(recent) == 1:
        return halvings < _MOST_HALVINGS
    left, growth = _MOST_HALVINGS - halvings, (recent[-1].size - recent[0].size) / (len(recent) - 1)
    return left > 0 and path[-1].size + max(2 * growth, 0.5) * left >= _REACHED * target


def fit_path(
    problem: Problem,
    target: float,
    tau: float | None,
    alpha: float,
    max_rounds: int = 200,
    sparser: Head | None = None,
) -> Head:
    """Lower the penalty until the target is met, from a `sparser` head of this problem if given.

    Without `tau`, the target is an NEC.
    """
    if not target > 0 or not 0 < alpha <= 1:
        raise McbmError("The search needs a target above 0, and alpha above 0 and at most 1.")
    search = _Search(problem, tau, alpha, max_rounds)
    each = max(_SAMPLE_A_CLASS, _SAMPLE // problem.classes)
    if len(problem.y) <= 3 * each * problem.classes:
        return search.along_path(target, sparser)
    on_sample = search._replace(problem=problem.sample(each))  # It shows where to look.
    return fit_near(problem, target, on_sample.along_path(target, sparser), tau, alpha, max_rounds)


def fit_near(
    problem: Problem,
    target: float,
    start: Head,
    tau: float | None,
    alpha: float,
    max_rounds: int = 200,
) -> Head:
    """Like `fit_path`, from the head for the same target in a similar problem."""
    search = _Search(problem, tau, alpha, max_rounds)
    point, under, over = search.visit(start.lam, start), list[_Point](), None
    # Where the other problem's path ended short of the target, this one's would too.
    enough = _CLOSE * target if start.reached else 0
    for step in range(_MOST_STEPS):
        under, over = (under, point) if point.size > target else ([*under, point], over)
        if under and (over or under[-1].size >= enough):
            break
        factor = _FIRST_STEP ** (2**step * (1 if over else -1))
        point = search.visit(point.head.lam * factor, point.head)
    if not under:
        return search.along_path(target, None)
    return search.closest(under, over, target)


class _Search(NamedTuple):
    problem: Problem
    tau: float | None
    alpha: float
    max_rounds: int

    def visit(self, lam: float, start: Head | None) -> _Point:
        head = solve_from(self.problem, start, lam, self.alpha, 1e-3, self.max_rounds)
        size = nec(head.weight) if self.tau is None else ncc(self.problem.x, head.weight, self.tau)
        return _Point(head, size)

    def along_path(self, target: float, sparser: Head | None) -> Head:
        """Halve the penalty until the target is passed, and then refine."""
        problem = self.problem
        slope, costs = problem.evaluate(problem.start()).gradient[:, :-1], problem.costs[..., :-1]
        steepest = max(float((-slope / costs[0]).max()), float((slope / costs[1]).max()), 1e-9)
        largest = 1.001 * steepest / self.alpha
        path = [self.visit(sparser.lam, sparser)] if sparser else []
        if not path or path[0].size > target:
            path = [self.visit(largest, None)]
        while path[-1].size <= target and _worth_going_on(path, largest, target):
            path.append(self.visit(path[-1].head.lam * 0.5, path[-1].head))
        over = path.pop() if path[-1].size > target else None
        return self.closest(path, over, target)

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
