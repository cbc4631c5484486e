"""Vectors cached across runs, one per photo or phrase, and scratch arrays on disk."""

import math
import tempfile
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from mcbm.store import records
from mcbm.store.files import cache_folder


def scratch(*shape: int, dtype: torch.dtype = torch.float32) -> torch.Tensor:
    """Return a memory-mapped tensor of zeros, whose file goes when the tensor does."""
    size = math.prod(shape) * dtype.itemsize
    if not size:
        return torch.zeros(shape, dtype=dtype)
    with tempfile.TemporaryFile(dir=cache_folder()) as file:
        # Really writing the file makes a full disk an error now, not a bus error later.
        block = bytes(min(size, 1 << 24))
        for start in range(0, size, len(block)):
            file.write(block[: size - start])
        file.flush()
        raw = np.memmap(file, dtype=np.uint8, mode="r+", shape=(size,))
    return torch.from_numpy(raw).view(dtype).view(shape)


@dataclass(frozen=True)
class _Shard:
    ids: list[str]
    values: torch.Tensor


class VectorCache:
    """What one encoder made of each input, in shards that are written whole or not at all."""

    def __init__(self, encoder: str, channel: str) -> None:
        self.folder = cache_folder("vectors", encoder, channel)

    def add(self, ids: Sequence[str], values: torch.Tensor) -> None:
        records.save(self.folder / f"{records.key(ids)}.safetensors", _Shard(list(ids), values))

    def read(self, ids: Sequence[str], out: torch.Tensor) -> list[int]:
        """Fill the rows of `out` that are cached, and return the others. Drops damaged shards."""
        wanted = defaultdict(list)
        for row, name in enumerate(ids):
            wanted[name].append(row)
        for path in sorted(self.folder.glob("[!.]*.safetensors")):
            try:
                if wanted.keys().isdisjoint(records.peek(path, "ids")):
                    continue
                shard = records.load(path, _Shard)
            except records.DamagedError:
                path.unlink(missing_ok=True)
                continue
            pairs = [(row, i) for i, name in enumerate(shard.ids) for row in wanted.pop(name, [])]
            rows, sources = torch.tensor(pairs).T
            out[rows] = shard.values[sources].to(out.dtype)
        return sorted(row for rows in wanted.values() for row in rows)
