"""Writing that either completes or leaves the old file."""

import errno
import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import filelock
import platformdirs

from mcbm.runtime.errors import McbmError

PARTIAL = ".partial-"
_WRITER = ".lock"


class CacheError(McbmError, OSError):
    """The cache cannot be written to."""


def _cache_root() -> Path:
    return Path(os.environ.get("MCBM_CACHE") or platformdirs.user_cache_dir("mcbm")).expanduser()


def data_folder() -> Path:
    """Return the folder for data that belong to no run and cannot be rebuilt."""
    return Path(os.environ.get("MCBM_DATA") or platformdirs.user_data_dir("mcbm")).expanduser()


def cache_folder(*parts: str) -> Path:
    folder = _cache_root().joinpath(*parts)
    with cache_errors():
        folder.mkdir(parents=True, exist_ok=True)
    return used(folder)


def used(path: Path) -> Path:
    """Note that something in the cache is used now, so that it is the last to be removed."""
    with suppress(OSError):
        os.utime(path)
    return path


@contextmanager
def cache_errors() -> Iterator[None]:
    """Name the cache in an error of writing to it. It is often on another disk than the run."""
    try:
        yield
    except CacheError:
        raise
    except OSError as error:
        full = error.errno in (errno.ENOSPC, errno.EDQUOT)
        raise CacheError(
            f"The cache {_cache_root()} {'is full' if full else 'cannot be written to'} "
            f"({error.strerror}). {'Free space on its disk' if full else 'Check its permissions'}, "
            "or set MCBM_CACHE to another folder. The same command goes on from here."
        ) from error


@contextmanager
def caching_in(folder: Path) -> Iterator[None]:
    """Write to a folder of the cache, which `sweep_cache` meanwhile leaves alone."""
    with cache_errors(), filelock.FileLock(folder / _WRITER):
        yield


def sweep_cache() -> None:
    """Remove the unfinished files that killed processes left."""
    folders = ("vectors/*/*", "references/*", "graphs", "int8")
    for partial in [p for folder in folders for p in _cache_root().glob(f"{folder}/{PARTIAL}*")]:
        with suppress(OSError), filelock.FileLock(partial.parent / _WRITER, blocking=False):
            remove(partial)


def cache_photo(path: Path, content: bytes) -> Path:
    """Keep a photo that has no file of its own. One that a kill cut short is written again."""
    with cache_errors():
        if not path.exists() or path.read_bytes() != content:
            path.write_bytes(content)
    return path


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Yield a path to write a file or a new folder to; it becomes `path` if all goes well."""
    with together(path) as (partial,):
        yield partial


@contextmanager
def together(*paths: Path) -> Iterator[list[Path]]:
    """Like `atomic`. None is replaced until all are on the disk, and then they go in order."""
    partials = [path.with_name(f"{PARTIAL}{uuid.uuid4().hex[:8]}{path.suffix}") for path in paths]
    try:
        for path in paths:
            path.parent.mkdir(parents=True, exist_ok=True)
        yield partials
        for partial in partials:
            for written in filter(Path.is_file, [partial, *partial.rglob("*")]):
                with written.open("rb+") as file:
                    os.fsync(file.fileno())
        for partial, path in zip(partials, paths, strict=True):
            partial.replace(path)
    finally:
        for partial in partials:
            remove(partial)


def write_text(path: Path, text: str) -> None:
    with atomic(path) as partial:
        partial.write_text(text, encoding="utf-8", errors="replace")


def stamp(path: Path) -> tuple[object, ...]:
    """Return a value that changes whenever the file does."""
    status = path.stat()
    return str(path), status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino


def remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)
