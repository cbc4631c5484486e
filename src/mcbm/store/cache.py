"""Vectors cached across runs, one per photo or phrase, and scratch arrays on disk."""

import math
import tempfile
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from mcbm import progress
from mcbm.maths import chunks
from mcbm.store import index, records
from mcbm.store.files import cache_errors, cache_folder, caching_in, stamp, used

_SHARD_BATCHES = 64
_intact: dict[Path, object] = {}
"""The stamps of the shards that this process has written or checked."""


def scratch(*shape: int, dtype: torch.dtype = torch.float32) -> torch.Tensor:
    """Return a memory-mapped tensor of zeros, whose file goes when the tensor does."""
    size = math.prod(shape) * dtype.itemsize
    if not size:
        return torch.zeros(shape, dtype=dtype)
    with cache_errors(), tempfile.TemporaryFile(dir=cache_folder()) as file:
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
        self._index = self.folder / "index.sqlite"
        """From each id, and from each shard's own name, to the shard's name."""

    def add(self, ids: Sequence[str], values: torch.Tensor) -> None:
        name = f"{records.key(ids)}.safetensors"
        with caching_in(self.folder):
            records.save(self.folder / name, _Shard(list(ids), values))
            _intact[self.folder / name] = stamp(self.folder / name)
        self._note(name, ids)

    def _note(self, shard: str, ids: Sequence[str]) -> None:
        index.insert(self._index, dict.fromkeys([shard, *ids], shard))

    def missing(self, ids: Sequence[str]) -> int:
        return len(set(ids)) - len(index.look_up(self._index, set(ids)))

    def peek(self, ids: Sequence[str]) -> dict[str, torch.Tensor]:
        """Return a few cached rows, for display: their shards are neither loaded nor checked."""
        wanted, entries = defaultdict(list), dict[str, torch.Tensor]()
        for name, shard in index.look_up(self._index, ids).items():
            wanted[shard].append(name)
        for shard, names in wanted.items():
            with suppress(records.DamagedError, ValueError):
                order = records.peek(self.folder / shard, "ids")
                rows = records.peek_rows(self.folder / shard, "values", [*map(order.index, names)])
                entries |= zip(names, rows, strict=True)
        return entries

    def read(self, ids: Sequence[str], out: torch.Tensor) -> list[int]:
        """Fill the rows of `out` that are cached, and return the others."""
        shards = {path.name for path in self.folder.glob("[!.]*.safetensors")}
        for name in shards.difference(index.look_up(self._index, shards)):
            with suppress(records.DamagedError):
                self._note(name, records.peek(self.folder / name, "ids"))
        wanted = defaultdict(list)
        for row, name in enumerate(ids):
            wanted[name].append(row)
        for name in sorted(set(index.look_up(self._index, wanted).values())):
            with suppress(records.DamagedError, FileNotFoundError):
                order = records.peek(path := _checked(self.folder / name), "ids")
                pairs = [(r, i) for i, row_id in enumerate(order) for r in wanted.get(row_id, [])]
                values = records.peek_rows(path, "values", [source for _, source in pairs])
                out[[row for row, _ in pairs]] = values.to(out.dtype).view(-1, *out.shape[1:])
                for row_id in order:
                    wanted.pop(row_id, None)
        return sorted(row for rows in wanted.values() for row in rows)

    def fill(
        self,
        ids: Sequence[str],
        out: torch.Tensor,
        compute: Callable[[list[int]], torch.Tensor],
        batch: int,
        task: str | None = None,
    ) -> torch.Tensor:
        """Return `out`, filled. `compute` makes the rows that are not cached, in batches."""
        missing = self.read(ids, out)
        with progress.bar(task, len(missing)) if task else nullcontext() as advance:
            for shard in (missing[part] for part in chunks(len(missing), _SHARD_BATCHES * batch)):
                for rows in (shard[part] for part in chunks(len(shard), batch)):
                    out[rows] = compute(rows)
                    if advance:
                        advance(len(rows))
                self.add([ids[row] for row in shard], out[shard])
        return out


def _checked(shard: Path) -> Path:
    """Raise if a shard is damaged. A fit reads each many times, but checks it only once."""
    if _intact.get(shard) != stamp(shard):
        records.load(shard, _Shard)
    _intact[shard] = stamp(used(shard))
    return shard
