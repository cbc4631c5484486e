"""Small pieces of mathematics that several stages share. All of them stream over rows."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

CHUNK = 4096
Z_95 = 1.959964
_RESIDENT_BELOW = {"cpu": 2**27, "cuda": 2**31, "mps": 2**30}  # bytes


def chunks(n: int, size: int = CHUNK) -> Iterator[slice]:
    return (slice(start, min(start + size, n)) for start in range(0, n, size))


def generator(seed: int) -> torch.Generator:
    return torch.Generator().manual_seed(seed)


def sample_rows(n: int, limit: int, seed: int = 0) -> Tensor:
    """Return at most `limit` of n row numbers, ascending."""
    return torch.randperm(n, generator=generator(seed))[:limit].sort().values


@dataclass(frozen=True)
class Picked:
    """Some rows of a large tensor, which are read only when they are indexed."""

    whole: Tensor
    rows: Tensor

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, part: slice | Tensor) -> Tensor:
        return self.whole[self.rows[part]]


Rows = Tensor | Picked


def moments(rows_of: Callable[[slice], Tensor], n: int) -> tuple[Tensor, Tensor]:
    """Return the mean and standard deviation of each column, on the CPU."""
    origin = rows_of(slice(0, 1))[0]
    total, squares = torch.zeros(2, len(origin), dtype=torch.float64)
    for rows in chunks(n):
        block = rows_of(rows) - origin
        total += block.sum(0).cpu()
        squares += block.square().sum(0).cpu()
    mean = total / n
    return (mean + origin.cpu()).float(), (squares / n - mean**2).clamp_min(0).sqrt().float()


def standardise(x: Tensor) -> Tensor:
    return (x - x.mean(0)) / x.std(0, correction=0).clamp_min(1e-9)


def times_before(keys: Tensor) -> Tensor:
    """Count for each key how often it has come before."""
    ordered, order = keys.sort(stable=True)
    turns = torch.arange(len(keys)).sub_(torch.searchsorted(ordered, ordered))
    return torch.empty_like(turns).index_copy_(0, order, turns)


def class_weights(y: Tensor) -> Tensor:
    """Return a weight per row, of mean 1, under which all classes count equally."""
    weight = 1 / torch.bincount(y)[y].float()
    return weight / weight.mean()


def class_means(values: Tensor, labels: Tensor, classes: int = 0) -> Tensor:
    """Return (classes, K) for values (N, K). A class that has no rows gets zeros."""
    counts = torch.bincount(labels, minlength=classes)
    sums = torch.zeros(len(counts), values.shape[1]).index_add_(0, labels, values)
    return sums / counts.clamp_min(1)[:, None]


def is_imbalanced(y: Tensor) -> bool:
    counts = torch.bincount(y)
    return bool(counts.max() >= 5 * counts[counts > 0].min())


def auc(scores: Tensor, positive: Tensor) -> Tensor:
    """Return the ROC-AUC of each column of scores (N, K) for the flags (N, K) or (N, 1).

    Ties count half. A column with only one kind of flag gives NaN.
    """
    columns = scores.T.contiguous()
    ordered = columns.sort(1).values
    below, up_to = (torch.searchsorted(ordered, columns, side=s) for s in ("left", "right"))
    ranks = (below + up_to + 1).T.double() / 2
    ones = positive.sum(0).double()
    wins = (ranks * positive).sum(0) - ones * (ones + 1) / 2
    return (wins / (ones * (len(scores) - ones))).float()


def auc_within(scores: Tensor, present: Tensor, groups: Tensor) -> float | None:
    """Return the ROC-AUC over pairs of rows that share a group; None if there is no such pair.

    `present` is 1, 0, or NaN where it is not known.
    """
    wins = pairs = 0.0
    for group in groups[present.isfinite()].unique():
        rows = (groups == group) & present.isfinite()
        flags = present[rows] > 0.5
        if group_pairs := int(flags.sum()) * int((~flags).sum()):
            wins = wins + group_pairs * float(auc(scores[rows, None], flags[:, None]))
            pairs = pairs + group_pairs
    return wins / pairs if pairs else None


def auc_interval(
    auc: float | None, present: Tensor, groups: Tensor, z: float = Z_95
) -> list[float] | None:
    """Return a 95% interval for `auc_within`: all true values from which it is no further than
    `z` of Hanley and McNeil's standard errors, in Newcombe's symmetric form."""
    if auc is None:
        return None
    known = present.isfinite()
    ones, zeros = (
        torch.bincount(groups[known], flags.double())
        for flags in (present[known] > 0.5, present[known] <= 0.5)
    )
    true, pairs, size = torch.linspace(0, 1, 1001).double(), ones * zeros, (ones + zeros) / 2 - 1
    shape = (1 - true) / (2 - true) + true / (1 + true)
    variance = true * (1 - true) * (pairs.sum() + (pairs * size).sum() * shape) / pairs.sum() ** 2
    inside = [auc, *true[(true - auc) ** 2 <= z**2 * variance].tolist()]
    return [min(inside), max(inside)]


class Ridge(NamedTuple):
    weight: Tensor
    """(F, K)"""
    left_out: Tensor
    """(N, K): each row, as the other rows predict it."""


def ridge(x: Tensor, y: Tensor, penalty: float | Tensor) -> Ridge:
    """Regress y (N, K) on x (N, F), without an intercept. The penalty is one, or one a feature."""
    scale = torch.as_tensor(penalty, dtype=torch.float64).rsqrt()
    z, wide = x.double() * scale, len(x) < x.shape[1]
    gram = z @ z.T if wide else z.T @ z
    gram.diagonal().add_(1)
    inverse = torch.linalg.inv(gram)
    if wide:
        error = inverse @ y.double()
        weight, slack = z.T @ error, inverse.diagonal()
    else:
        weight = inverse @ (z.T @ y.double())
        error, slack = y - z @ weight, 1 - (z @ inverse * z).sum(1)
    return Ridge((weight.T * scale).T.to(x.dtype), (y - error / slack[:, None]).to(x.dtype))


def top_rows(rows_of: Callable[[slice], Tensor], n: int, count: int) -> Tensor:
    """Return, for each column, the rows of its largest values: (columns, count)."""
    best = rows_of(slice(0, 0))
    where = best.long()
    for rows in chunks(n):
        block = rows_of(rows)
        numbers = torch.arange(rows.start, rows.stop)[:, None].expand_as(block)
        best, picked = torch.cat([best, block]).topk(min(count, rows.stop), dim=0)
        where = torch.cat([where, numbers]).gather(0, picked)
    return where.T


def minimise(
    start: Tensor, objective: Callable[[Tensor], tuple[Tensor, Tensor]], passes: int
) -> Tensor:
    """Run L-BFGS on a function that returns its value and its gradient."""
    point = start.clone()
    optimiser = torch.optim.LBFGS(
        [point],
        max_iter=passes,
        max_eval=passes,
        history_size=8,
        tolerance_grad=1e-6,
        tolerance_change=1e-6,
        line_search_fn="strong_wolfe",
    )

    def closure() -> Tensor:
        value, point.grad = objective(point)
        return value

    optimiser.step(closure)
    return point


class Whitener:
    """Coordinates in which a ridge-penalised logistic loss is nearly round, so L-BFGS is quick.

    Features are first centred and scaled to a mean square norm of 1, which lets one ridge
    strength serve every backbone.
    """

    def __init__(self, features: Rows, device: torch.device) -> None:
        sample = features[sample_rows(len(features), 4 * CHUNK)].float()
        mean = sample.mean(0)
        sample -= mean
        scale = sample.square().sum(1).mean().sqrt().clamp_min(1e-12)
        _, singular, axes = torch.linalg.svd(sample / scale, full_matrices=False)
        self.variances = (singular**2 / len(sample)).to(device)
        self.axes = (axes / scale).to(device)
        self.mean = mean.to(device)

    def fit(
        self,
        features: Tensor,
        outputs: int,
        loss: Callable[[slice, Tensor], tuple[Tensor, Tensor]],
        ridge: float,
        passes: int,
        curvature: float = 0.15,
    ) -> tuple[Tensor, Tensor]:
        """Minimise mean loss + ridge/2 |W|^2; return weight (outputs, D) and bias on the CPU.

        `loss(rows, logits)` returns the loss summed over those rows, and its gradient.
        `curvature` is a guess at its second derivative, and affects speed only.
        """
        n, device = len(features), self.mean.device
        stretch = (curvature * self.variances + ridge).rsqrt()
        basis, lift = stretch[:, None] * self.axes, curvature**-0.5

        def centred(rows: slice) -> Tensor:
            return features[rows].to(device, torch.float32) - self.mean

        # As many rows as fit stay on the device; the rest is read again on every pass.
        room = _RESIDENT_BELOW.get(device.type, 0) // (4 * len(self.mean))
        resident = {rows.start: centred(rows) for rows in chunks(n) if rows.stop <= room}

        def objective(point: Tensor) -> tuple[Tensor, Tensor]:
            weight, bias = point[:, :-1] @ basis, point[:, -1] * lift
            value = torch.zeros((), device=device)
            slope, offset = torch.zeros_like(weight), torch.zeros_like(bias)
            for rows in chunks(n):
                x = resident[rows.start] if rows.start in resident else centred(rows)
                part, gradient = loss(rows, torch.addmm(bias, x, weight.T))
                value += part
                slope.addmm_(gradient.T, x)
                offset += gradient.sum(0)
            pull = ridge * stretch**2 * point[:, :-1]
            gradient = torch.cat([slope @ basis.T / n + pull, offset[:, None] * lift / n], dim=1)
            return value / n + (pull * point[:, :-1]).sum() / 2, gradient

        point = minimise(torch.zeros(outputs, len(basis) + 1, device=device), objective, passes)
        weight = point[:, :-1] @ basis
        return weight.cpu(), (point[:, -1] * lift - weight @ self.mean).cpu()
