"""Photo files, known by the hash of their content, and failing that by their pixels."""

import hashlib
import json
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import chain, cycle, islice
from pathlib import Path

from PIL import Image

from mcbm import progress
from mcbm.fields import added
from mcbm.runtime.errors import McbmError
from mcbm.runtime.images import Traits, UnreadableImageError, open_image, opened, traits
from mcbm.runtime.reading import UNMANAGED, Reading, Samples
from mcbm.store import index
from mcbm.store.files import cache_folder, stamp
from mcbm.store.records import key

_CHUNK = 2048


@dataclass(frozen=True)
class Photos:
    paths: list[str]
    digests: list[str]
    """Of each file as the run first saw it. A new tag or comment in it changes nothing."""
    bits: int | None = added(None)
    """The depth at which those of more than 8 bits are read."""
    reading: Reading = added(UNMANAGED)
    """It is colour-managed only if that matters to one of them, so that others keep their ids."""
    pixels: list[str] | None = added(None)
    """A hash of what each shows, if that is known."""

    @classmethod
    def of(cls, paths: Sequence[Path], reading: Reading = UNMANAGED) -> "Photos":
        digests = check_photos(paths, reading=reading)
        return cls(list(map(str, digests)), list(digests.values()), None, reading).managed()

    def managed(self) -> "Photos":
        traits = self.traits()
        matters, revised = any(t.needs_managing for t in traits), any(t.revised for t in traits)
        return replace(self, reading=replace(self.reading, colour_managed=matters, revised=revised))

    def read_as(self, bits: int | None, reading: Reading) -> "Photos":
        managed = reading.colour_managed and self.reading.colour_managed
        return replace(self, bits=bits, reading=replace(reading, colour_managed=managed))

    def __len__(self) -> int:
        return len(self.paths)

    def take(self, rows: Iterable[int]) -> "Photos":
        rows = [int(row) for row in rows]
        paths, digests = [self.paths[row] for row in rows], [self.digests[row] for row in rows]
        pixels = self.pixels and [self.pixels[row] for row in rows]
        return replace(self, paths=paths, digests=digests, pixels=pixels)

    @cached_property
    def _digest_by(self) -> dict[str, str]:
        """By itself, by the photo's path, and by its pixels."""
        keys = chain(self.digests, self.paths, self.pixels or ())
        return dict(zip(keys, cycle(self.digests)))

    def find(self, path: Path) -> str | None:
        """Return the digest of the photo that a file shows, or that lay at a path."""
        if not path.is_file():
            return self._digest_by.get(str(path.absolute()))
        with suppress(UnreadableImageError):
            by = self._digest_by
            return by.get(digest_of(path)) or by.get(pixels_of(path, self.reading))
        return None

    @property
    def ids(self) -> list[str]:
        """Each photo's cache key: its content, and how it is read."""
        end = f"-{self.bits}" * bool(self.bits)
        end += f"-{key(self.reading)[:8]}" * (self.reading != UNMANAGED)
        return [digest + end for digest in self.digests] if end else self.digests

    def traits(self) -> list[Traits]:
        known, choice = cache_folder() / "traits.sqlite", _choice(self.reading)
        names = [digest + choice for digest in self.digests]
        texts = index.look_up(known, names)
        new = {n: path for n, path in zip(names, self.paths, strict=True) if n not in texts}
        with ThreadPoolExecutor(4) as pool:
            waiting = iter(new)
            while chunk := list(islice(waiting, _CHUNK)):
                results = pool.map(partial(traits, reading=self.reading), [new[n] for n in chunk])
                read = dict(zip(chunk, map(json.dumps, results), strict=True))
                index.insert(known, read)
                texts |= read
        parsed = {text: Traits(*json.loads(text)) for text in set(texts.values())}
        return [parsed[texts[name]] for name in names]

    def open(self, row: int, at_least: int = 1024) -> Image.Image:
        """Decode a photo, making sure that it still is the one that was listed."""
        path = Path(self.paths[row])
        same = path.is_file() and (
            digest_of(path) == self.digests[row]
            or (self.pixels and pixels_of(path, self.reading) == self.pixels[row])
        )
        if not same:
            raise UnreadableImageError(
                f"{path} has moved or changed since it was listed. Put it back, or run "
                "`mcbm fit` again on the photos as they are now."
            )
        return open_image(path, at_least, self.bits, self.reading)


@dataclass(frozen=True)
class Veiled(Photos):
    """Photos that may leave the machine. Those that are `hidden` open as blank pictures."""

    hidden: frozenset[str] = frozenset()

    def open(self, row: int, at_least: int = 1024) -> Image.Image:
        blank = self.digests[row] in self.hidden
        return Image.new("RGB", (64, 64), "white") if blank else super().open(row, at_least)


def _choice(reading: Reading) -> str:
    """Return what, beside a file itself, decides whether it can be read and what it holds."""
    return f"{reading.bands} {reading.page}"


def digest_of(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:32]


def pixels_of(path: Path, reading: Reading) -> str:
    """Hash what a photo shows. A large JPEG counts at an eighth of its size, which is quick."""
    reading = Reading(bands=reading.bands, page=reading.page)
    with opened(path, reading) as picture:  # A deep photo loses bits when it is shown.
        deep = picture.values.tobytes() if isinstance(picture, Samples) else b""
    shown = open_image(path, at_least=32, reading=reading)
    return hashlib.sha256(str(shown.size).encode() + shown.tobytes() + deep).hexdigest()[:24]


def pixels_by_path(digests: dict[Path, str], reading: Reading) -> dict[Path, str]:
    """Like `pixels_of`, for files that `check_photos` has seen, and so mostly from the cache."""
    known = index.look_up(_pixel_index(reading), digests.values())
    new = {digest: path for path, digest in digests.items() if digest not in known}
    with ThreadPoolExecutor(4) as pool:
        hashes = pool.map(partial(pixels_of, reading=reading), new.values())
        index.insert(_pixel_index(reading), read := dict(zip(new, hashes, strict=True)))
    return {path: known.get(digest) or read[digest] for path, digest in digests.items()}


def _pixel_index(reading: Reading) -> Path:
    return cache_folder() / f"pixels-{key(_choice(reading))[:8]}.sqlite"


def check_photos(
    paths: Sequence[Path], skip_unreadable: bool = False, reading: Reading = UNMANAGED
) -> dict[Path, str]:
    """Return the content hash of every photo that decodes, and name all those that do not."""
    checked, stamps = cache_folder() / "photos.sqlite", {}  # so that each file is checked once
    for path in paths:
        with suppress(OSError):
            stamps[path] = key(*stamp(path), _choice(reading))
    recalled = index.look_up(checked, stamps.values())
    digests = {path: recalled[stamp] for path, stamp in stamps.items() if stamp in recalled}
    new = [path for path in paths if path not in digests]
    problems = []
    with ThreadPoolExecutor(4) as pool, progress.bar("Checking photos", len(new)) as advance:
        for start in range(0, len(new), _CHUNK):
            chunk, pixels = new[start : start + _CHUNK], dict[str, str]()
            for path, result in zip(chunk, pool.map(partial(_check, reading), chunk), strict=True):
                if isinstance(result, tuple):
                    digests[path], pixels[result[0]] = result
                else:
                    problems.append(f"\n  {result}")
            index.insert(checked, {stamps[p]: digests[p] for p in chunk if p in digests})
            index.insert(_pixel_index(reading), pixels)
            advance(len(chunk))
    if problems and not skip_unreadable:
        raise McbmError(
            f"{len(problems)} of the photos cannot be read. Replace them, or pass "
            f"--skip-unreadable to go on without them:{''.join(problems)}"
        )
    if problems:
        progress.warn(f"{len(problems)} unreadable photos are left out:{''.join(problems)}")
    return digests


def _check(reading: Reading, path: Path) -> tuple[str, str] | UnreadableImageError:
    try:
        pixels = pixels_of(path, reading)
    except UnreadableImageError as error:
        return error
    return digest_of(path), pixels
