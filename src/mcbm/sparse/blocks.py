"""A round of the solver for large heads, with only each class's own block of the Hessian.

Every class gets a working set, its non-zero weights and its worst violators, and takes a few
proximal Newton steps there. Anderson acceleration makes up for the blocks between classes. The
device is read once a round, not every step.
"""

import torch
from torch import Tensor

from mcbm.sparse.penalty import L1, Penalty
from mcbm.sparse.problem import Evaluated, Problem

_STEPS = 4
_NEW_PER_ROUND = 10
_INNER_STEPS = 16
_RHO = 0.15  # the Douglas-Rachford step, relative to the diagonal


def block_round(
    problem: Problem, at: Evaluated, violation: Tensor, penalty: Penalty, enough: float
) -> Tensor:
    point, columns = at.point, _working_set(at.point, violation)
    working_penalty = Penalty(
        L1(*(side.gather(1, columns) for side in penalty.l1)), penalty.l2.gather(1, columns)
    )
    values = _round(problem, columns, point.gather(1, columns), working_penalty, enough)
    return torch.zeros_like(point).scatter_(1, columns, values)


def _working_set(point: Tensor, violation: Tensor) -> Tensor:
    priority = violation.masked_fill(point != 0, torch.inf)
    priority[:, -1] = torch.inf
    kept, wanted = int(priority.isinf().sum(1).max()), int((priority > 0).sum(1).max())
    return priority.topk(min(wanted, kept + max(_NEW_PER_ROUND, kept // 2))).indices.sort().values


def _round(
    problem: Problem,
    columns: Tensor,
    start: Tensor,
    penalty: Penalty,
    enough: float,
) -> Tensor:
    """Return a point of the working set that is no worse than `start`."""
    pattern, (l1, l2) = problem.pattern(columns), penalty
    # The blocks can understate the Hessian by up to 2, and do so exactly with two classes.
    hessian = problem.curvature(columns, start) * (1 + 2 / problem.classes)
    model = _NewtonModel(hessian + torch.diag_embed(l2), l1)
    point = best = best_target = start
    lowest = torch.full((), torch.inf, dtype=torch.float64, device=start.device)
    length = start.new_ones(())
    targets: list[Tensor] = []
    moves: list[Tensor] = []
    step = 0
    while True:
        loss, gradient = problem.loss(pattern, point)
        value = loss + penalty.of(point)
        better = value <= lowest * (1 + torch.finfo(start.dtype).eps)
        best, lowest = torch.where(better, point, best), torch.where(better, value, lowest)
        step += 1
        if step > _STEPS and (step > 9 * _STEPS or not torch.equal(best, start)):
            return best
        gradient = gradient + l2 * point
        # Looking costs nothing on a CPU, but would stall a GPU.
        if point.is_cpu and step > 1 and l1.violation(point, gradient).max() <= enough:
            return point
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

    def __init__(self, hessian: Tensor, l1: L1) -> None:
        diagonal = hessian.diagonal(dim1=1, dim2=2)
        diagonal += 1e-4 * diagonal + 1e-6 * diagonal.amax(1, keepdim=True) + 1e-12
        self.hessian, self.l1 = hessian, L1(*(side[:, None] for side in l1))
        self.rho = _RHO * diagonal[:, None] * torch.where(self.l1.up + self.l1.down > 0, 1, 1e-3)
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


def _shrink(values: Tensor, l1: L1, curvature: Tensor) -> Tensor:
    return values - values.clamp(-l1.down / curvature, l1.up / curvature)
