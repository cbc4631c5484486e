"""Keeping the cache within its size: what was used longest ago goes, unless a fit is using it."""

import math
import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import filelock

from mcbm.runtime.errors import McbmError
from mcbm.store.files import cache_errors, cache_folder, remove

_LIMIT_GB = 20
# MCBM_CACHE may name a folder with other files in it, and audits once kept paid answers here.
_KINDS = {
    "features": ("vectors/*/*/[!.]*.safetensors",),
    "converted models": ("graphs/[!.]*.safetensors", "int8/[!.]*.safetensors"),
    "unpacked photos": ("unpacked/*",),
    "dry runs": ("stages/[!.]*.safetensors",),
    "indexes": ("photos.sqlite", "traits.sqlite", "pixels-*.sqlite", "vectors/*/*/index.sqlite"),
}


class _Entry(NamedTuple):
    used: float
    size: int
    kind: str
    path: Path


def _entries() -> Iterator[_Entry]:
    for kind, patterns in _KINDS.items():
        for path in (path for pattern in patterns for path in cache_folder().glob(pattern)):
            with suppress(FileNotFoundError):
                size = sum(p.stat().st_size for p in [path, *path.rglob("*")] if p.is_file())
                yield _Entry(path.stat().st_mtime, size, kind, path)


def _limit() -> float:
    given = os.environ.get("MCBM_CACHE_GB") or _LIMIT_GB
    with suppress(ValueError):
        if 0 <= float(given) < math.inf:
            return float(given) * 1e9
    raise McbmError(f"MCBM_CACHE_GB must be a number of gigabytes, and is {given!r}.")


def contents() -> dict[str, Any]:
    """Return the cache's folder and its limit, and the bytes of each kind of thing in it."""
    sizes = dict.fromkeys(_KINDS, 0)
    for entry in _entries():
        sizes[entry.kind] += entry.size
    return {"folder": str(cache_folder()), "limit": int(_limit()), "bytes": sizes}


@contextmanager
def using_cache() -> Iterator[None]:
    """Protect all that is read or written meanwhile. Then bring the cache within its limit."""
    limit, mark = _limit(), cache_folder("in-use", uuid.uuid4().hex)
    lock = filelock.FileLock(mark.with_suffix(".lock"))
    try:
        with cache_errors():
            lock.acquire()
        yield
        shrink(limit)
    finally:
        lock.release()
        _forget(mark)


def _forget(mark: Path) -> None:
    with suppress(OSError):
        mark.rmdir()
        mark.with_suffix(".lock").unlink()


def _in_use_since() -> float:
    """Return when the oldest running fit began. The mark of one that was killed is not locked."""
    starts = [math.inf]
    for lock in cache_folder("in-use").glob("*.lock"):
        try:
            with filelock.FileLock(lock, blocking=False):
                _forget(lock.with_suffix(""))
        except filelock.Timeout:
            with suppress(FileNotFoundError):
                starts.append(lock.with_suffix("").stat().st_mtime)
    return min(starts)


def shrink(limit: float) -> int:
    """Remove what was used longest ago until `limit` bytes are left. Return the bytes freed."""
    entries, since, freed = sorted(_entries()), _in_use_since(), 0
    excess = sum(entry.size for entry in entries) - limit
    for entry in entries:
        # Reading an index leaves no trace, so any fit may be using it.
        idle = since == math.inf if entry.kind == "indexes" else entry.used < since
        if idle and (freed < excess or not limit):
            with suppress(OSError):
                remove(entry.path)
                freed += entry.size
    return freed
