"""Writing that either completes or leaves the old file."""

import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import platformdirs

PARTIAL = ".partial-"


def cache_folder(*parts: str) -> Path:
    root = os.environ.get("MCBM_CACHE") or platformdirs.user_cache_dir("mcbm")
    folder = Path(root).expanduser().joinpath(*parts)
    folder.mkdir(parents=True, exist_ok=True)
    return folder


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
    found = path.stat()
    return str(path), found.st_size, found.st_mtime_ns, found.st_ctime_ns, found.st_ino


def remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)
