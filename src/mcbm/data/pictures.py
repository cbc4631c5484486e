"""Photos as small files and data URLs, for pages and figures."""

import base64
import io
from collections.abc import Sequence

from PIL import Image, ImageOps

_FINE = 80  # Above this quality a picture is for the screen, where speed counts more than size.
_TILE, _GAP = 96, 3


def encoded(photo: Image.Image, side: int | None, quality: int) -> bytes:
    """Return the photo as a JPEG file without metadata, and with no side longer than `side`."""
    small, buffer = photo.copy(), io.BytesIO()
    small.thumbnail((side, side) if side else photo.size)
    small.info.clear()
    small.save(buffer, "jpeg", quality=quality, optimize=quality < _FINE)
    return buffer.getvalue()


def data_url(photo: Image.Image, side: int | None = None, quality: int = 72) -> str:
    return f"data:image/jpeg;base64,{base64.b64encode(encoded(photo, side, quality)).decode()}"


def from_data_url(url: str) -> Image.Image:
    return Image.open(io.BytesIO(base64.b64decode(url.partition(",")[2])), formats=["JPEG"])


def mosaic(pictures: Sequence[Image.Image]) -> Image.Image:
    """Lay up to four pictures out in a square."""
    step = _TILE + _GAP
    sheet = Image.new("RGB", (step + _TILE,) * 2, "white")
    for number, picture in enumerate(pictures[:4]):
        sheet.paste(ImageOps.fit(picture, (_TILE, _TILE)), (number % 2 * step, number // 2 * step))
    return sheet
