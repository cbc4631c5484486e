"""Small copies of photos, kept in the run so that a report can be rebuilt without them."""

import base64
import io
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


def thumbnails(photos: Photos, view: Preprocess, run: Path) -> list[str | None]:
    """Return what the backbone sees of each photo, as a data URL; None if the photo is gone."""
    scale = (144 if len(photos) <= _FEW else 80) / max(view.size)
    size = (max(1, round(view.size[0] * scale)), max(1, round(view.size[1] * scale)))
    small = replace(view, size=size, resize=round(view.resize * scale), interpolation="bicubic")
    file = run / "stages" / f"thumbnails-{records.key(small)}.safetensors"
    known: dict[str, str] = {}
    with suppress(records.DamagedError):
        known = records.load(file, dict[str, str])

    def make(row: int) -> str | None:
        with suppress(UnreadableImageError):
            return data_url(small.crop(photos.open(row)), "jpeg")
        return None

    new = [row for row, digest in enumerate(photos.digests) if digest not in known]
    with ThreadPoolExecutor(4) as pool:
        made = {
            photos.digests[row]: url
            for row, url in zip(new, pool.map(make, new), strict=True)
            if url
        }
    urls = [known.get(digest) or made.get(digest) for digest in photos.digests]
    if made:
        # Photos that this report does not show are kept too, for an undo, while they are few.
        shown = {d: url for d, url in zip(photos.digests, urls, strict=True) if url}
        records.save(file, known | made if len(known) < 2 * _FEW else shown)
    if gone := urls.count(None):
        progress.warn(f"{gone} photos have moved or changed, and are blank in the report.")
    return urls
