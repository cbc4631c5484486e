"""Matrix products that touch only the active entries of a batch's codes."""

import warnings
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional


class Active(NamedTuple):
    """The places, row by row, of a sparse matrix. Its values are given with each product."""

    rows: Tensor
    columns: Tensor
    height: int
    width: int

    def times(self, values: Tensor, dense: Tensor) -> Tensor:
        return _bags(self.columns, _starts(self.rows, self.height), values, dense)

    def sampled(self, left: Tensor, right: Tensor) -> Tensor:
        """Return the entries of `left @ right.T` at these places."""
        places = _starts(self.rows, self.height), self.columns.contiguous()
        with warnings.catch_warnings(action="ignore"):  # The format is called a beta.
            pattern = torch.sparse_csr_tensor(
                *places, left.new_zeros(len(self.rows)), (self.height, self.width)
            )
        return torch.sparse.sampled_addmm(pattern, left, right.T, beta=0).values()

    def transposed_times(
        self, pairs: Sequence[tuple[Tensor, Tensor]], blocks: Sequence[slice]
    ) -> Iterator[list[Tensor]]:
        """For each block of columns, yield `sparse.T @ dense` of each (values, dense)."""
        columns, order = self.columns.sort(stable=True)
        rows, starts = self.rows[order], _starts(columns, self.width)
        pairs = [(values[order], dense) for values, dense in pairs]
        for block in blocks:
            block_starts = starts[block.start : block.stop + 1]
            part = slice(int(block_starts[0]), int(block_starts[-1]))
            yield [
                _bags(rows[part], block_starts - block_starts[0], values[part], dense)
                for values, dense in pairs
            ]


def _starts(ascending: Tensor, count: int) -> Tensor:
    return torch.searchsorted(ascending.contiguous(), torch.arange(count + 1))


def _bags(indices: Tensor, starts: Tensor, values: Tensor, dense: Tensor) -> Tensor:
    return functional.embedding_bag(
        indices, dense, starts, mode="sum", per_sample_weights=values, include_last_offset=True
    )
