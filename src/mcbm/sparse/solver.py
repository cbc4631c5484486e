"""Multinomial regression with an elastic net (paper, equation 4).

Each round checks the optimality conditions of the whole problem, gives every class a working set
(its non-zero weights and its worst violators), and takes a few proximal Newton steps there. The
Newton model keeps each class's own block of the Hessian; Anderson acceleration makes up for the
blocks between classes. Those matter most with few classes, where the whole Hessian is cheap, so a
small problem that is slow to converge gets that. The device is read once a round, not every step.

The L1 penalty of each weight can be scaled, separately for each sign: see `Problem.costs`.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from numpy.typing import ArrayLike
from torch import Tensor

from mcbm.errors import McbmError
from mcbm.sparse.problem import Problem

_STEPS = 6
_NEW_PER_ROUND = 6
_INNER_STEPS = 16
_PATIENCE = 2  # rounds before the whole Hessian is used
_WHOLE_BELOW = 400  # coefficients
_RHO, _WHOLE_RHO = 0.15, 0.05  # Douglas-Rachford steps, relative to the diagonal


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


class _L1(NamedTuple):
    """Each coefficient's penalty per unit above zero, and below. Infinity forbids that sign."""

    up: Tensor
    down: Tensor

    def of(self, point: Tensor) -> Tensor:
        return torch.where(point == 0, 0, self.slope(point) * point)

    def slope(self, point: Tensor) -> Tensor:
        """The derivative, where the point is not zero."""
        return torch.where(point > 0, self.up, -self.down)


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
        point = torch.cat([start.weight.T, start.bias[:, None]], dim=1)
    penalised = torch.ones_like(point[0])
    penalised[-1] = 0
    l1 = _L1(*torch.where(problem.costs.isinf(), torch.inf, lam * alpha * problem.costs))
    l2 = lam * (1 - alpha) * penalised
    enough = max(tol * lam, 2e-6 if problem.dtype == torch.float32 else 1e-9)
    for done in range(max_rounds + 1):
        gradient = problem.full_gradient(point) + l2 * point
        violation = _violation(point, gradient, l1)
        residual = max(0.0, float(violation.max()))
        if residual <= enough or done == max_rounds:
            break
        columns = _working_set(point, violation)
        whole = done >= _PATIENCE and columns.numel() <= _WHOLE_BELOW
        values = point.gather(1, columns)
        own = _L1(*(side.gather(1, columns) for side in l1))
        values = _round(problem, columns, values, own, l2[columns], whole, enough / 2)
        point = torch.zeros_like(point).scatter_(1, columns, values)
    bias = point[:, -1]
    return Head(point[:, :-1].T.contiguous(), bias - bias.mean(), lam, residual <= enough, residual)


def _violation(point: Tensor, gradient: Tensor, l1: _L1) -> Tensor:
    at_zero = torch.maximum(-gradient - l1.up, gradient - l1.down)
    return torch.where(point != 0, (gradient + l1.slope(point)).abs(), at_zero)


def _working_set(point: Tensor, violation: Tensor) -> Tensor:
    priority = violation.masked_fill(point != 0, torch.inf)
    priority[:, -1] = torch.inf
    kept, wanted = int(priority.isinf().sum(1).max()), int((priority > 0).sum(1).max())
    return priority.topk(min(wanted, kept + max(_NEW_PER_ROUND, kept // 2))).indices.sort().values


def _round(
    problem: Problem,
    columns: Tensor,
    start: Tensor,
    l1: _L1,
    l2: Tensor,
    whole: bool,
    enough: float,
) -> Tensor:
    """Return a point of the working set that is no worse than `start`."""
    pattern = problem.pattern(columns)
    if whole:
        hessian = problem.whole_curvature(columns, start)
        start, l2, l1 = start.view(1, -1), l2.view(1, -1), _L1(*(side.view(1, -1) for side in l1))
    else:
        # The blocks can understate the Hessian by up to 2, and do so exactly with two classes.
        hessian = problem.curvature(columns, start) * (1 + 2 / problem.classes)
    model = _NewtonModel(hessian + torch.diag_embed(l2), l1, _WHOLE_RHO if whole else _RHO)
    point = best = best_target = start
    lowest = torch.full((), torch.inf, dtype=torch.float64, device=start.device)
    length = start.new_ones(())
    targets: list[Tensor] = []
    moves: list[Tensor] = []
    step = 0
    while True:
        loss, gradient = problem.loss(pattern, point.view(columns.shape))
        value = loss + (l1.of(point) + l2 / 2 * point**2).sum(dtype=torch.float64)
        better = value <= lowest * (1 + torch.finfo(start.dtype).eps)
        best, lowest = torch.where(better, point, best), torch.where(better, value, lowest)
        step += 1
        if step > _STEPS and (step > 6 * _STEPS or not torch.equal(best, start)):
            return best.view(columns.shape)
        gradient = gradient.view_as(point) + l2 * point
        # Looking costs nothing on a CPU, but would stall a GPU.
        if point.is_cpu and step > 1 and _violation(point, gradient, l1).max() <= enough:
            return point.view(columns.shape)
        target = model.minimiser(point, gradient)
        # A failed extrapolation falls back to the plain step, and that to ever shorter ones.
        best_target = torch.where(better, target, best_target)
        length = torch.where(better, 1.0 if step == 1 else 2.5, length * 0.4)
        targets = [*targets[-_STEPS:], target]
        moves = [*moves[-_STEPS:], target - point]
        leap = _extrapolate(torch.stack(targets, 2), torch.stack(moves, 2), model.hessian)
        leap = torch.where((leap * target > 0) | (l1.up + l1.down == 0), leap, 0)
        point = torch.where(better, leap, torch.lerp(best, best_target, length))


def _extrapolate(targets: Tensor, moves: Tensor, hessian: Tensor) -> Tensor:
    """Mix the last targets (C, m, history) so that their mixed move is shortest."""
    gram = (moves.flatten(0, 1).T @ (hessian @ moves).flatten(0, 1)).double()
    gram.diagonal().mul_(1 + 1e-4).add_(1e-30)
    mix = torch.linalg.solve_ex(gram, torch.ones_like(gram[0])).result
    return targets @ (mix / mix.sum()).to(targets.dtype)


class _NewtonModel:
    """One small lasso per class, solved together by over-relaxed Douglas-Rachford steps."""

    def __init__(self, hessian: Tensor, l1: _L1, rho: float) -> None:
        diagonal = hessian.diagonal(dim1=1, dim2=2)
        diagonal += 1e-4 * diagonal + 1e-6 * diagonal.amax(1, keepdim=True) + 1e-12
        self.hessian, self.l1 = hessian, _L1(*(side[:, None] for side in l1))
        self.rho = rho * diagonal[:, None] * torch.where(self.l1.up + self.l1.down > 0, 1, 1e-3)
        self.inverse = torch.linalg.inv_ex(hessian + torch.diag_embed(self.rho[:, 0])).inverse
        identity = torch.eye(hessian.shape[1], dtype=hessian.dtype, device=hessian.device)
        self.reflection = 1.7 * (2 * self.rho.mT * self.inverse - identity)
        self.carry = identity * (1 - 1.7 / 2) + self.reflection / 2
        self.safe_curvature = hessian.abs().sum(2)[:, None]

    def minimiser(self, point: Tensor, gradient: Tensor) -> Tensor:
        point, gradient = point[:, None], gradient[:, None]
        limit, floor = self.l1.up / self.rho, -self.l1.down / self.rho
        # Iterating on the distance from `point` keeps small steps precise in float32.
        offset = -1.7 * gradient @ self.inverse
        state = torch.where(
            point != 0, self.l1.slope(point) / self.rho, (-gradient / self.rho).clamp(floor, limit)
        )
        for _ in range(_INNER_STEPS):
            dual = (point + state).clamp_(floor, limit)
            state = torch.baddbmm(offset, state, self.carry).baddbmm_(
                dual, self.reflection, alpha=-1
            )
        quick = _shrink(point + state, self.l1, self.rho)
        sure = _shrink(point - gradient / self.safe_curvature, self.l1, self.safe_curvature)

        def change(target: Tensor) -> Tensor:
            move = target - point
            smooth = move * torch.baddbmm(gradient, move, self.hessian, alpha=0.5)
            return (smooth + (self.l1.of(target) - self.l1.of(point))).sum(2, keepdim=True)

        return torch.where(change(quick) <= change(sure), quick, sure)[:, 0]


def _shrink(values: Tensor, l1: _L1, curvature: Tensor) -> Tensor:
    return values - values.clamp(-l1.down / curvature, l1.up / curvature)
