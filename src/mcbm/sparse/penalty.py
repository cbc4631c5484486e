"""The elastic net's penalty, with a cost for each weight and sign."""

from typing import NamedTuple

import torch
from torch import Tensor


class L1(NamedTuple):
    """Each coefficient's penalty per unit above zero, and below. Infinity forbids that sign."""

    up: Tensor
    down: Tensor

    def of(self, point: Tensor) -> Tensor:
        return torch.where(point == 0, 0, self.slope(point) * point)

    def slope(self, point: Tensor) -> Tensor:
        """The derivative, where the point is not zero."""
        return torch.where(point > 0, self.up, -self.down)

    def violation(self, point: Tensor, gradient: Tensor) -> Tensor:
        """Say how far each coefficient is from optimal, given the smooth part's gradient."""
        at_zero = torch.maximum(-gradient - self.up, gradient - self.down)
        return torch.where(point != 0, (gradient + self.slope(point)).abs(), at_zero)


class Penalty(NamedTuple):
    l1: L1
    l2: Tensor

    @classmethod
    def scaled(cls, costs: Tensor, lam: float, alpha: float, ridge: float) -> "Penalty":
        """Build the penalty from `costs` (2, C, K + 1). The last column, the bias, is free."""
        l2, price = torch.full_like(costs[0], lam * (1 - alpha)), costs[..., :-1].amin(0)
        if ridge:
            l2[:, :-1] += ridge * (price / price.min()).nan_to_num(1, 1)
        l2[:, -1] = 0
        return cls(L1(*torch.where(costs.isinf(), torch.inf, lam * alpha * costs)), l2)

    def of(self, point: Tensor) -> Tensor:
        return (self.l1.of(point) + self.l2 / 2 * point**2).sum(dtype=torch.float64)
