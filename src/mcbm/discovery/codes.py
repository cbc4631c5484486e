"""SAE activations for a whole data set, held sparse."""

from collections.abc import Iterable, Sequence

import numpy as np
import scipy
import torch
from torch import Tensor

from mcbm.discovery.sae import Sae
from mcbm.maths import Rows, chunks

_MOST_PER_PHOTO = 256  # bounds memory even if the SAE is far from sparse


class Codes:
    """A (photos, units) matrix. A unit is a latent, or a group of merged latents."""

    def __init__(self, matrix: "scipy.sparse.csr_array") -> None:
        self._by_row = matrix
        self._by_unit = matrix.tocsc()
        self.photos, self.units = matrix.shape

    @classmethod
    def of(cls, sae: Sae, features: Rows, device: torch.device) -> "Codes":
        sae = sae.to(device)
        return cls.of_blocks(sae.encode(features[rows]) for rows in chunks(len(features), 1024))

    @classmethod
    def of_blocks(cls, dense: Iterable[Tensor]) -> "Codes":
        blocks = []
        for codes in dense:
            if codes.shape[1] > _MOST_PER_PHOTO:
                codes *= codes >= codes.topk(_MOST_PER_PHOTO, sorted=False).values.amin(1, True)
            blocks.append(scipy.sparse.csr_array(codes.cpu().numpy()))
        return cls(scipy.sparse.vstack(blocks, format="csr"))

    def only(self, rows: Tensor) -> "Codes":
        """Silence the rows that are not flagged."""
        flags = scipy.sparse.diags_array(rows.float().numpy())
        return self if rows.all() else Codes((flags @ self._by_row).tocsr())

    def dense(self, rows: slice) -> Tensor:
        return torch.from_numpy(self._by_row[rows].toarray())

    def of_rows(self, rows: Tensor) -> Tensor:
        return torch.from_numpy(self._by_row[rows.numpy()].toarray())

    def active(self, unit: int, within: slice) -> tuple[Tensor, Tensor]:
        """Return the rows in a range where a unit fires, and its values, strongest first."""
        span = slice(*self._by_unit.indptr[unit : unit + 2])
        rows = torch.from_numpy(self._by_unit.indices[span]).long()
        values = torch.from_numpy(self._by_unit.data[span])
        inside = (rows >= within.start) & (rows < within.stop)
        values, order = values[inside].sort(descending=True, stable=True)
        return rows[inside][order], values

    def totals(self, within: slice) -> tuple[Tensor, Tensor]:
        """Return how often each unit fires in a range, and the sum of its values."""
        part = self._by_row[within]
        counts = np.bincount(part.indices, minlength=self.units)
        return torch.from_numpy(counts), torch.from_numpy(part.sum(0))

    def grouped(self, groups: Sequence[Sequence[int]], train: slice) -> "Codes":
        """Make each group one unit: the largest of its members, each scaled to a top of 1."""
        top = self._by_row[train].max(0).toarray().clip(1e-12)
        result = scipy.sparse.csr_array((self.photos, len(groups)), dtype=np.float32)
        for place in range(max(map(len, groups), default=0)):
            pairs = [(group[place], k) for k, group in enumerate(groups) if place < len(group)]
            members, units = np.array(pairs).T
            pick = scipy.sparse.csr_array(
                (1 / top[members], (members, units)), (self.units, len(groups))
            )
            result = result.maximum(self._by_row @ pick)
        return Codes(result)
