"""Small copies of photos, kept in the run so that a report can be rebuilt without them."""

from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from mcbm import progress
from mcbm.data.photos import Photos
from mcbm.data.pictures import data_url
from mcbm.runtime.images import UnreadableImageError
from mcbm.store import migrate, records

_SIDES = ((1000, 384), (3000, 256), (6000, 160))  # up to so many photos, so many pixels
_SMALLEST = 96
_MOST_KEPT = 9000


class Thumbnail(NamedTuple):
    url: str | None
    """A data URL, or None if the photo is gone."""
    cropped: bool = False
    """Whether it shows only the model's crop."""


def thumbnails(photos: Photos, run: Path) -> list[Thumbnail]:
    side = next((side for most, side in _SIDES if len(photos) <= most), _SMALLEST)
    file, known = run / "stages" / f"thumbnails-{side}.safetensors", dict[str, str]()
    with suppress(records.DamagedError):
        known = records.load(file, dict[str, str])

    def make(row: int) -> str | None:
        with suppress(UnreadableImageError):
            return data_url(photos.open(row), side, quality=62)
        return None

    names = [f"{photo_id}-photo" for photo_id in photos.ids]
    new = [row for row, name in enumerate(names) if name not in known]
    with ThreadPoolExecutor(4) as pool:
        made = {
            names[row]: thumbnail
            for row, thumbnail in zip(new, pool.map(make, new), strict=True)
            if thumbnail
        }
    known |= made
    if made:
        # Photos that this report does not show are kept too, for an undo, while they are few.
        shown = {name: known[name] for name in names if name in known}
        records.save(file, known if len(known) < _MOST_KEPT else shown)
    earlier = _of_any_size(file.parent) if len(made) < len(new) else {}
    pictures = [
        Thumbnail(known[name]) if name in known else earlier.get(digest, Thumbnail(None))
        for name, digest in zip(names, photos.digests, strict=True)
    ]
    if gone := sum(picture.url is None for picture in pictures):
        progress.warn(f"{gone} photos have moved or changed, and are blank in the report.")
    return pictures


def _of_any_size(folder: Path) -> dict[str, Thumbnail]:
    """Return, by digest, what earlier reports kept."""
    by_digest = {}
    for stored in records.load_all(folder.glob("thumbnails-*.safetensors"), dict[str, str]):
        for name, text in stored.items():
            by_digest[name.partition("-")[0]] = Thumbnail(*migrate.thumbnail(name, text))
    return by_digest


def forget_thumbnails(run: Path, digests: Collection[str]) -> None:
    for file in list(run.glob("stages/thumbnails-*.safetensors")):
        stored = next(records.load_all([file], dict[str, str]), {})
        kept = {name: url for name, url in stored.items() if name.partition("-")[0] not in digests}
        if len(kept) < len(stored) or not stored:
            records.save(file, kept)
