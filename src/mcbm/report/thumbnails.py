"""Small copies of photos, kept in the run so that a report can be rebuilt without them."""

import base64
import io
import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from PIL import Image

from mcbm import progress
from mcbm.data.images import UnreadableImageError
from mcbm.data.photos import Photos
from mcbm.store import records

_SIDES = ((1000, 384), (3000, 256), (6000, 160))  # up to so many photos, so many pixels
_SMALLEST = 96
_MOST_KEPT = 9000
_FINE = 80  # Above this quality a picture is for the screen, where speed counts more than size.


class Thumbnail(NamedTuple):
    url: str | None
    """A data URL, or None if the photo is gone."""
    cropped: bool = False
    """Whether it shows only the model's crop, which is all that format 1 kept."""


def encoded(photo: Image.Image, kind: str, side: int | None, quality: int) -> bytes:
    """Return the photo as a file without metadata, and with no side longer than `side`."""
    small, buffer = photo.copy(), io.BytesIO()
    small.thumbnail((side, side) if side else photo.size)
    small.info.clear()
    small.save(buffer, kind, quality=quality, optimize=quality < _FINE)
    return buffer.getvalue()


def data_url(photo: Image.Image, kind: str, side: int | None = None, quality: int = 72) -> str:
    text = base64.b64encode(encoded(photo, kind, side, quality)).decode()
    return f"data:image/{kind};base64,{text}"


def thumbnails(photos: Photos, run: Path) -> list[Thumbnail]:
    side = next((side for most, side in _SIDES if len(photos) <= most), _SMALLEST)
    file, known = run / "stages" / f"thumbnails-{side}.safetensors", dict[str, str]()
    with suppress(records.DamagedError):
        known = records.load(file, dict[str, str])

    def make(row: int) -> str | None:
        with suppress(UnreadableImageError):
            return data_url(photos.open(row), "jpeg", side, quality=62)
        return None

    names = [f"{digest}-photo" for digest in photos.digests]
    new = [row for row, name in enumerate(names) if name not in known]
    with ThreadPoolExecutor(4) as pool:
        made = {names[row]: own for row, own in zip(new, pool.map(make, new), strict=True) if own}
    known |= made
    if made:
        # Photos that this report does not show are kept too, for an undo, while they are few.
        shown = {name: known[name] for name in names if name in known}
        records.save(file, known if len(known) < _MOST_KEPT else shown)
    earlier = _of_any_size(file.parent) if len(made) < len(new) else {}
    found = [
        Thumbnail(known[name]) if name in known else earlier.get(digest, Thumbnail(None))
        for name, digest in zip(names, photos.digests, strict=True)
    ]
    if gone := sum(own.url is None for own in found):
        progress.warn(f"{gone} photos have moved or changed, and are blank in the report.")
    return found


def _of_any_size(folder: Path) -> dict[str, Thumbnail]:
    """Return, by digest, what earlier reports kept. The key's ending tells the stored form."""
    found = {}
    for stored in records.load_all(folder.glob("thumbnails-*.safetensors"), dict[str, str]):
        for name, text in stored.items():
            digest, _, form = name.partition("-")
            found[digest] = Thumbnail(json.loads(text)[0] if form == "whole" else text, not form)
    return found
