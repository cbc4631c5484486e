"""The search for the penalty that gives a target sparsity."""

import math
from dataclasses import replace
from typing import NamedTuple

from numpy.typing import ArrayLike
from torch import Tensor

from mcbm.maths import sample_rows
from mcbm.runtime.errors import McbmError
from mcbm.sparse.measures import ncc, nec
from mcbm.sparse.problem import Problem
from mcbm.sparse.solver import Head, beside_input, solve_from

_CLOSE = 0.985  # of the target: near enough to stop refining
_AIM, _REACHED = (1 + _CLOSE) / 2, 0.9
_SURE_HALVINGS, _MOST_HALVINGS = 8, 14  # of the largest useful penalty
_AFTER_DEAREST = 16  # leaves four sure halvings after the dearest weights can enter
_REFINEMENTS = 12
_SAMPLE, _SAMPLE_A_CLASS = 8000, 30  # rows
_MEASURED, _FAR = 2000, 0.04  # rows that are enough to tell an NCC this far from the target
_STIFFNESS = 3  # To add 1% to the size, the penalty falls by about 3%.
_LONGEST_STEP, _MOST_STEPS = 4, 6  # of the penalty, from a similar problem's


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


def _worth_going_on(path: list[_Point], largest: float, problem: Problem, target: float) -> bool:
    """Say whether a smaller penalty may reach the target. Separable data stop gaining weights."""
    if path[-1].head.lam <= problem.precision:
        return False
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
    search = _Search(problem, target, tau, alpha, max_rounds)
    each = max(_SAMPLE_A_CLASS, _SAMPLE // problem.classes)
    if sparser or len(problem.y) <= 3 * each * problem.classes:
        return search.along_path(sparser)
    on_sample = search._replace(problem=problem.sample(each))  # It shows where to look.
    return fit_near(problem, target, on_sample.along_path(None), tau, alpha, max_rounds)


def fit_near(
    problem: Problem,
    target: float,
    start: Head,
    tau: float | None,
    alpha: float,
    max_rounds: int = 200,
) -> Head:
    """Like `fit_path`, from the head for the same target in a similar problem."""
    search = _Search(problem, target, tau, alpha, max_rounds)
    point, under, over = search.visit(start.lam, start), list[_Point](), None
    # Where the other problem's path ended short of the target, this one's would too.
    enough = _CLOSE * target if start.reached else 0
    for step in range(_MOST_STEPS):
        under, over = (under, point) if point.size > target else ([*under, point], over)
        if under and (over or under[-1].size >= enough or point.head.lam <= problem.precision):
            break
        factor = (point.size / (_AIM * target)) ** (_STIFFNESS * 1.5**step)
        lam = point.head.lam * min(max(factor, 1 / _LONGEST_STEP), _LONGEST_STEP)
        point = search.visit(max(lam, problem.precision), point.head)
    if not under:
        return search.along_path(None)
    return search.closest(under, over)


class _Search(NamedTuple):
    problem: Problem
    target: float
    tau: float | None
    alpha: float
    max_rounds: int

    def visit(self, lam: float, start: Head | None) -> _Point:
        head = solve_from(self.problem, start, lam, self.alpha, 1e-3, self.max_rounds)
        if self.tau is None:
            return _Point(head, nec(head.weight))
        x = self.problem.x
        rows = sample_rows(len(x), _MEASURED).to(x.device)
        size = ncc(x[rows], head.weight, self.tau)
        if len(rows) < len(x) and abs(size / self.target - 1) < _FAR:
            size = ncc(x, head.weight, self.tau)
        return _Point(head, size)

    def along_path(self, sparser: Head | None) -> Head:
        """Halve the penalty until the target is passed, and then refine."""
        problem, target = self.problem, self.target
        slope, costs = problem.evaluate(problem.start()).gradient[:, :-1], problem.costs[..., :-1]
        steepest = max(float((-slope / costs[0]).max()), float((slope / costs[1]).max()), 1e-9)
        largest = 1.001 * steepest / self.alpha
        path = [self.visit(sparser.lam, sparser)] if sparser else []
        if not path or path[0].size > target:
            path = [self.visit(largest, None)]
        # The size stalls while dear weights wait for a lower penalty, which is no reason to stop.
        dearest = float(costs[0].nan_to_num(posinf=0).max().clamp_min(1))
        counted_from = min(largest, _AFTER_DEAREST * max(float(-slope.min()), 1e-9) / dearest)
        while path[-1].size <= target and _worth_going_on(path, counted_from, problem, target):
            last = path[-1].head
            path.append(self.visit(max(last.lam / 2, problem.precision), last))
        over = path.pop() if path[-1].size > target else None
        return self.closest(path, over)

    def closest(self, seen: list[_Point], over: _Point | None) -> Head:
        """`seen` are not above the target. Refine between the last of them and one that is."""
        target = self.target
        for _ in range(_REFINEMENTS):
            under = seen[-1]
            if over is None or under.size >= _CLOSE * target:
                break
            share = (_AIM * target - under.size) / (over.size - under.size)
            share = min(max(share, 0.15), 0.85)
            lam = under.head.lam * math.pow(over.head.lam / under.head.lam, share)
            point = self.visit(lam, (under if share < 0.5 else over).head)
            seen, over = (seen, point) if point.size > target else ([*seen, point], over)
        best = max(seen, key=lambda point: (point.size, -point.head.lam))
        return replace(best.head, reached=best.size >= _REACHED * target)
