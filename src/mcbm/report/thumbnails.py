"""Small copies of photos, kept in the run so that a report can be rebuilt without them."""

import base64
import io
import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import torch
from PIL import Image

from mcbm import progress
from mcbm.backbones.preprocess import Preprocess
from mcbm.data.images import UnreadableImageError, spotlight
from mcbm.data.photos import Photos
from mcbm.store import records

Thumbnail = tuple[str | None, list[float]]

_FEW = 3000  # photos; a report with more gets smaller ones


def data_url(image: Image.Image, kind: str) -> str:
    buffer = io.BytesIO()
    image.info.clear()
    image.save(buffer, kind, quality=72, optimize=True)
    return f"data:image/{kind};base64,{base64.b64encode(buffer.getvalue()).decode()}"


def shade(heat: torch.Tensor) -> str:
    """Return a tiny black picture whose transparency, laid over a photo, is the spotlight."""
    white = Image.new("RGB", (heat.shape[1], heat.shape[0]), "white")
    opacity = spotlight(white, heat.numpy()).convert("L").point(lambda light: 255 - light)
    return data_url(Image.merge("LA", (Image.new("L", white.size), opacity)), "png")


def thumbnails(photos: Photos, view: Preprocess, run: Path) -> list[Thumbnail]:
    """Return each whole photo as a data URL, None if it is gone, and the crop's box in it."""
    scale = (144 if len(photos) <= _FEW else 80) / max(view.size)
    size = (max(1, round(view.size[0] * scale)), max(1, round(view.size[1] * scale)))
    small = replace(view, size=size, resize=round(view.resize * scale), interpolation="bicubic")
    file = run / "stages" / f"thumbnails-{records.key(small)}.safetensors"
    known: dict[str, str] = {}
    with suppress(records.DamagedError):
        known = records.load(file, dict[str, str])

    def make(row: int) -> str | None:
        with suppress(UnreadableImageError):
            photo = photos.open(row)
            box = [round(side, 3) for side in view.box(photo.size)]
            photo.thumbnail((round(1.2 * max(size)),) * 2)
            return json.dumps([data_url(photo, "jpeg"), box])
        return None

    names = [f"{digest}-whole" for digest in photos.digests]
    new = [row for row, name in enumerate(names) if name not in known]
    with ThreadPoolExecutor(4) as pool:
        made = {names[row]: own for row, own in zip(new, pool.map(make, new), strict=True) if own}
    known |= made
    if made:
        # Photos that this report does not show are kept too, for an undo, while they are few.
        shown = {name: known[name] for name in [*names, *photos.digests] if name in known}
        records.save(file, known if len(known) < 3 * _FEW else shown)
    # Format 1 kept only the crop, under the bare digest.
    found: list[Thumbnail] = [
        json.loads(known[name]) if name in known else (known.get(digest), [0, 0, 1, 1])
        for name, digest in zip(names, photos.digests, strict=True)
    ]
    if gone := sum(url is None for url, _ in found):
        progress.warn(f"{gone} photos have moved or changed, and are blank in the report.")
    return found
