"""Photo files, known by the hash of their content."""

import hashlib
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from PIL import Image

from mcbm import progress
from mcbm.errors import McbmError
from mcbm.fields import added
from mcbm.runtime.images import UnreadableImageError, bits_used, open_image
from mcbm.store import index
from mcbm.store.files import cache_folder, stamp
from mcbm.store.records import key

_CHUNK = 2048


@dataclass(frozen=True)
class Photos:
    paths: list[str]
    digests: list[str]
    bits: int | None = added(None)
    """The depth at which those of more than 8 bits are read."""

    @classmethod
    def of(cls, paths: Sequence[Path]) -> "Photos":
        digests = check_photos(paths)
        return cls(list(map(str, digests)), list(digests.values()))

    def __len__(self) -> int:
        return len(self.paths)

    def take(self, rows: Iterable[int]) -> "Photos":
        rows = [int(row) for row in rows]
        paths, digests = [self.paths[row] for row in rows], [self.digests[row] for row in rows]
        return Photos(paths, digests, self.bits)

    @property
    def ids(self) -> list[str]:
        """What their pixels are cached under. One file has other pixels at another depth."""
        return [f"{own}-{self.bits}" for own in self.digests] if self.bits else self.digests

    def bits_used(self) -> list[int]:
        """Return the least depth that holds each photo's values; 0 for an ordinary photo."""
        known = cache_folder() / "depths.sqlite"
        found = index.look_up(known, self.digests)
        new = {d: path for d, path in zip(self.digests, self.paths, strict=True) if d not in found}
        with ThreadPoolExecutor(4) as pool:
            waiting = iter(new)
            while digests := list(islice(waiting, _CHUNK)):
                depths = pool.map(bits_used, (new[digest] for digest in digests))
                read = {d: str(bits or 0) for d, bits in zip(digests, depths, strict=True)}
                index.insert(known, read)
                found |= read
        return [int(found[digest]) for digest in self.digests]

    def open(self, row: int) -> Image.Image:
        """Decode a photo, making sure that it still is the one that was listed."""
        path = Path(self.paths[row])
        if not path.is_file() or digest_of(path) != self.digests[row]:
            raise UnreadableImageError(
                f"{path} has moved or changed since it was listed. Put it back, or run "
                "`mcbm fit` again on the photos as they are now."
            )
        return open_image(path, bits=self.bits)


def digest_of(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:32]


def check_photos(paths: Sequence[Path], skip_unreadable: bool = False) -> dict[Path, str]:
    """Return the content hash of every photo that decodes, and name all those that do not."""
    checked, stamps = cache_folder() / "photos.sqlite", {}  # so that each file is checked once
    for path in paths:
        with suppress(OSError):
            stamps[path] = key(*stamp(path))
    recalled = index.look_up(checked, stamps.values())
    digests = {path: recalled[stamp] for path, stamp in stamps.items() if stamp in recalled}
    new = [path for path in paths if path not in digests]
    problems = []
    with ThreadPoolExecutor(4) as pool, progress.bar("Checking photos", len(new)) as advance:
        for start in range(0, len(new), _CHUNK):
            chunk = new[start : start + _CHUNK]
            for path, result in zip(chunk, pool.map(_check, chunk), strict=True):
                if isinstance(result, str):
                    digests[path] = result
                else:
                    problems.append(f"\n  {result}")
            index.insert(checked, {stamps[p]: digests[p] for p in chunk if p in digests})
            advance(len(chunk))
    if problems and not skip_unreadable:
        raise McbmError(
            f"{len(problems)} of the photos cannot be read. Replace them, or pass "
            f"--skip-unreadable to go on without them:{''.join(problems)}"
        )
    if problems:
        progress.warn(f"{len(problems)} unreadable photos are left out:{''.join(problems)}")
    return digests


def _check(path: Path) -> str | UnreadableImageError:
    try:
        open_image(path, at_least=32)
    except UnreadableImageError as error:
        return error
    return digest_of(path)
