"""The smooth part of the head's objective, evaluated in blocks of rows.

Coefficients are held class by class, as (C, K + 1), with the bias last.
"""

import warnings
from collections.abc import Callable, Iterator
from itertools import accumulate
from typing import NamedTuple

import torch
from numpy.typing import ArrayLike
from torch import Tensor
from torch.nn import functional

from mcbm.maths import CHUNK, chunks, generator
from mcbm.runtime.errors import McbmError

_RESIDENT_BELOW = 2**31  # bytes; larger inputs are read again from their storage on every pass
_ALLOCATED_ABOVE = 2**26  # bytes
_DOUBTFUL = 6  # rows, for each one that a class has
_SURE = 0.9  # the probability of a row's own class
_GATHERED = 2**20  # values at once


class _Block(NamedTuple):
    x: Tensor
    """(K + 1, rows), ending in a row of ones."""
    y: Tensor
    """Ascending."""
    share: Tensor
    """Each row's share of the loss."""


class Evaluated(NamedTuple):
    point: Tensor
    loss: Tensor
    gradient: Tensor


class Problem:
    """Mean cross-entropy of a linear classifier on x (N, K), for class numbers y (N,).

    `costs` (2, K, C) scales each weight's L1 penalty: the first where the weight is positive, the
    second where it is negative. Infinity forbids that sign, as an exact constraint. `ridge` is
    an L2 penalty that stays, whatever the elastic net's strength. It is that of the cheapest
    weight, and grows with the cost, or costs would cease to matter as that strength falls.

    On a CPU, the solver keeps a large x, transposed, in a tensor from `allocate`, if that is given.
    """

    def __init__(
        self,
        x: Tensor | ArrayLike,
        y: Tensor | ArrayLike,
        sample_weight: Tensor | ArrayLike | None = None,
        device: torch.device | None = None,
        costs: Tensor | None = None,
        ridge: float = 0,
        allocate: Callable[..., Tensor] | None = None,
    ) -> None:
        self.x, self.ridge = torch.as_tensor(x).detach(), ridge
        self.device = device or self.x.device
        if self.device.type == "mps":  # It has neither float64 nor the sparse products.
            self.device = torch.device("cpu")
        self.dtype = torch.float64 if self.x.dtype == torch.float64 else torch.float32
        self.precision = 1e-9 if self.dtype == torch.float64 else 2e-6
        """The least gradient that can be told from zero."""
        self.y = torch.as_tensor(y).to(self.device, torch.long)
        if self.x.ndim != 2 or self.y.shape != self.x.shape[:1] or not self.x.numel():
            raise McbmError("The head needs x of shape (N, K) and class numbers y of shape (N,).")
        if self.y.min() < 0 or self.y.min() == self.y.max():
            raise McbmError("The head needs at least two classes, numbered from 0.")
        given = torch.ones(len(self.y)) if sample_weight is None else torch.as_tensor(sample_weight)
        self.share = given.to(self.device, self.dtype) / float(given.sum())
        self.classes = int(self.y.max()) + 1
        self.costs = self.share.new_zeros(2, self.classes, self.x.shape[1] + 1)
        self.costs[..., :-1] = 1 if costs is None else costs.mT
        self._resident: list[_Block] = []
        size = self.x.numel() * self.dtype.itemsize
        if allocate and self.device.type == "cpu" and size > _ALLOCATED_ABOVE:
            room = allocate(len(self.x), self.x.shape[1] + 1, dtype=self.dtype).split(CHUNK)
            self._resident = [
                block._replace(x=part.view_as(block.x).copy_(block.x))
                for block, part in zip(self._blocks(), room, strict=True)
            ]
        elif size < _RESIDENT_BELOW:
            self._resident = list(self._blocks())
        if not all(block.x.sum().isfinite() for block in self._blocks()):
            raise McbmError("The head's input holds NaN or infinity.")

    def _blocks(self) -> Iterator[_Block]:
        yield from self._resident
        for rows in chunks(0 if self._resident else len(self.x)):
            x = self.share.new_ones(self.x.shape[1] + 1, rows.stop - rows.start)
            y, order = self.y[rows].sort(stable=True)
            x[:-1] = self.x[rows].to(self.device)[order].T
            yield _Block(x, y[None], self.share[rows][order])

    def start(self) -> Tensor:
        """Return the best coefficients without any weight."""
        prior = self.share.new_zeros(self.classes).index_add_(0, self.y, self.share)
        coefficients = self.share.new_zeros(self.classes, self.x.shape[1] + 1)
        coefficients[:, -1] = prior.clamp_min(1e-9).log()
        return coefficients

    def sample(self, each: int) -> "Problem":
        """Return the problem for up to `each` rows of a class. The classes keep their shares."""
        rows = torch.randperm(len(self.y), generator=generator(0)).to(self.device)
        rows = rows[self.share[rows] > 0]
        rows = rows[self.y[rows].argsort(stable=True)]
        counts = self.y[rows].bincount(minlength=self.classes)
        rows = (
            torch.cat([class_rows[:each] for class_rows in rows.split(counts.tolist())])
            .sort()
            .values
        )
        share = self.share[rows] * (counts / each).clamp_min(1)[self.y[rows]]
        x = self.x[rows.to(self.x.device)]
        return Problem(x, self.y[rows], share, self.device, self.costs[..., :-1].mT, self.ridge)

    def _forward(self, columns: Tensor, values: Tensor) -> Iterator[tuple[_Block, Tensor]]:
        """Yield each block with its class probabilities."""
        for block in self._blocks():
            # A weighted bag of rows is a sparse product, and the fastest that torch has.
            logits = functional.embedding_bag(
                columns, block.x, mode="sum", per_sample_weights=values
            )
            yield block, logits.softmax(0)

    @staticmethod
    def _residual(block: _Block, probability: Tensor) -> Tensor:
        """Turn the probabilities, in place, into the loss's gradient for the logits."""
        return probability.mul_(block.share).scatter_add_(0, block.y, -block.share[None])

    def _probabilities(self, point: Tensor) -> Iterator[tuple[_Block, Tensor]]:
        columns = point.abs().topk(max(1, int(point.count_nonzero(1).max()))).indices
        return self._forward(columns, point.gather(1, columns))

    def _narrow(self, point: Tensor, rows: int) -> Iterator[tuple[_Block, Tensor]]:
        """Like `_probabilities`, for at most so many rows at once."""
        for block, probability in self._probabilities(point):
            for part in chunks(len(block.share), rows):
                yield _Block(*(values[..., part] for values in block)), probability[:, part]

    @staticmethod
    def _loss(block: _Block, probability: Tensor) -> Tensor:
        true = probability.gather(0, block.y)[0].double().clamp_min(1e-300)
        return -true.log() @ block.share.double()

    def evaluate(self, point: Tensor) -> Evaluated:
        loss, gradient = point.new_zeros((), dtype=torch.float64), torch.zeros_like(point)
        for block, probability in self._probabilities(point):
            loss += self._loss(block, probability)
            gradient.addmm_(self._residual(block, probability), block.x.T)
        return Evaluated(point, loss, gradient)

    def pattern(self, columns: Tensor) -> Tensor:
        """Return the sparse matrix that tells `loss` which gradients to compute."""
        starts = torch.arange(self.classes + 1, device=self.device) * columns.shape[1]
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Sparse CSR tensor support is in beta")
            return torch.sparse_csr_tensor(
                starts,
                columns.flatten(),
                self.share.new_zeros(columns.numel()),
                (self.classes, self.x.shape[1] + 1),
                check_invariants=False,
            )

    def loss(self, pattern: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        """Return the loss, and its gradient for the coefficients (C, m) in the pattern."""
        total = torch.zeros((), dtype=torch.float64, device=self.device)
        gradient = torch.zeros_like(values)
        for block, probability in self._forward(pattern.col_indices().view_as(values), values):
            total += self._loss(block, probability)
            residual = self._residual(block, probability)
            sampled = torch.sparse.sampled_addmm(pattern, residual, block.x.T, beta=0)
            gradient += sampled.values().view_as(values)
        return total, gradient

    def hessian(self, point: Tensor, chosen: Tensor) -> Tensor:
        """Return the Hessian for the flagged coefficients.

        A row that is sure of its own class couples only that class to the others. What this leaves
        out is small, and the result stays positive semi-definite.
        """
        (classes, columns), widths = chosen.nonzero().T, chosen.sum(1).tolist()
        between = point.new_zeros(len(classes), len(classes))
        within, strips = [point.new_zeros(n, n) for n in widths], between.split(widths)
        for block, probability in self._narrow(point, max(1, 2 * _GATHERED // len(classes))):
            x = functional.embedding(columns, block.x * block.share.sqrt())
            z = functional.embedding(classes, probability.clamp_(1e-8, 1 - 1e-7)).mul_(x)
            counts = block.y[0].bincount(minlength=self.classes).tolist()
            parts = x.split(widths), z.split(widths), 1 - probability, z.split(counts, dim=1)
            for total, strip, own_x, own_z, rest, shown, stop in zip(
                within, strips, *parts, accumulate(counts), strict=True
            ):
                total.addmm_(own_z * rest, own_x.T)
                strip.addmm_(own_z[:, stop - shown.shape[1] : stop], shown.T)
            unsure = probability.gather(0, block.y)[0] < _SURE
            others = z[:, unsure] * (classes[:, None] != block.y[:, unsure])
            between.addmm_(others, others.T, alpha=0.5)
        hessian = (between + between.T).neg_()
        for total, stop in zip(within, accumulate(widths), strict=True):
            hessian[stop - len(total) : stop, stop - len(total) : stop] = total
        return hessian

    def curvature(self, columns: Tensor, values: Tensor) -> Tensor:
        """Estimate each class's own block of the Hessian: (C, m, m).

        Only rows where the class is in doubt add much, so each class draws rows by that doubt. This
        is priority sampling (Duffield, Lund and Thorup, 2007). Even sampling stalls the solver.
        """
        width = columns.shape[1]
        hessian = values.new_zeros(self.classes, width, width)
        for block, probability in self._forward(columns, values):
            doubt = (probability * (1 - probability)).mul_(block.share).clamp_min_(1e-20)
            count = min(doubt.shape[1], _DOUBTFUL * doubt.shape[1] // self.classes + 1)
            luck = torch.rand(doubt.shape[1], generator=generator(0)).to(doubt).add_(1e-3)
            priority, rows = (doubt / luck).topk(count, sorted=False)
            root = doubt.gather(1, rows).maximum(priority.amin(1, keepdim=True)).sqrt_()
            for part in chunks(self.classes, max(1, _GATHERED // (width * count))):
                x = block.x[columns[part, :, None], rows[part, None]].mul_(root[part, None])
                hessian[part] += x @ x.mT
        return hessian
