"""Finding the photo that a table cell means."""

from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path, PurePosixPath

from mcbm.runtime.images import SUFFIXES
from mcbm.runtime.names import tidy


def _parts(path: str) -> tuple[str, ...]:
    parts = PurePosixPath(path.replace("\\", "/")).parts
    return tuple(tidy(part) for part in parts if part not in ("/", ".."))


def _loosely(parts: tuple[str, ...]) -> tuple[str, ...]:
    *folders, name = (part.casefold() for part in parts or ("",))
    return (*folders, name.rsplit(".", 1)[0] if name.endswith(SUFFIXES) else name)


class PhotoIndex:
    """Matches paths by their ends, whatever their slashes, letter case and extension.

    Without a `root`, a photo's own folder, which is its class, counts as part of its name.
    """

    def __init__(self, photos: Iterable[Path], root: Path | None = None) -> None:
        self._by_stem: dict[str, list[tuple[tuple[str, ...], Path]]] = defaultdict(list)
        self._root = root
        for photo in photos:
            parts = _parts(str(photo))
            self._by_stem[_loosely(parts)[-1]].append((parts, photo))

    def matches(self, cell: str) -> list[Path]:
        """Return the photos that fit best: one, unless the cell is ambiguous or names none."""
        given = _parts(cell)
        loose = _loosely(given)
        fits = defaultdict(list)
        for parts, photo in self._by_stem.get(loose[-1], []):
            loose_parts = _loosely(parts)
            below_root = len(photo.relative_to(self._root or photo.parent.parent).parts)
            # All of the cell must fit, or (a path from another machine) all that is below the root.
            depth = len(loose) if loose_parts[-len(loose) :] == loose else below_root
            if loose_parts[-depth:] == loose[-depth:]:
                fits[depth, parts[-depth:] == given[-depth:], depth == below_root].append(photo)
        return fits[max(fits)] if fits else []
