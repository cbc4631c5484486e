"""Photos as small files, data URLs and lit maps, for pages and figures."""

import base64
import io
from collections.abc import Sequence

import numpy as np
import scipy
from PIL import Image, ImageDraw, ImageOps

_FINE = 80  # Above this quality a picture is for the screen, where speed counts more than size.
_TILE, _GAP = 96, 3
_OUTLINED = 0.4  # of a map's top


def encoded(photo: Image.Image, side: int | None, quality: int) -> bytes:
    """Return the photo as a JPEG file without metadata, and with no side longer than `side`."""
    small, buffer = photo.copy(), io.BytesIO()
    small.thumbnail((side, side) if side else photo.size)
    small.info.clear()
    small.save(buffer, "jpeg", quality=quality, optimize=quality < _FINE)
    return buffer.getvalue()


def fitted_in(photo: Image.Image, side: int) -> Image.Image:
    """Scale a photo's long side to `side`. Its short side keeps at least a pixel."""
    width, height = (max(1, round(length * side / max(photo.size))) for length in photo.size)
    return photo.resize((width, height))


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


def spotlight(image: Image.Image, heat: np.ndarray) -> Image.Image:
    """Darken what is not salient. A coloured overlay would hide the colours that names speak of."""
    light = (255 * (0.3 + 0.7 * (1.5 * heat).clip(max=1))).astype(np.uint8)
    mask = Image.fromarray(light).resize(image.size, Image.Resampling.BICUBIC)
    return Image.composite(image, Image.new("RGB", image.size), mask)


def with_map(
    photo: Image.Image, box: tuple[float, float, float, float], heat: np.ndarray | None
) -> Image.Image:
    """Frame the crop `box`, given as fractions, on the whole photo, and outline any map in it."""
    left, top, right, bottom = (round(f * n) for f, n in zip(box, photo.size * 2, strict=True))
    corners, shown = (left, top, max(right, left + 1), max(bottom, top + 1)), photo.copy()
    if heat is not None and heat.any():
        size, place = photo.crop(corners).size, Image.new("L", photo.size)
        smooth = Image.fromarray(heat.astype(np.float32)).resize(size, Image.Resampling.BILINEAR)
        place.paste(Image.fromarray(np.asarray(smooth) >= _OUTLINED), corners)
        shown = Image.composite(photo, photo.point(lambda value: 0.75 * value), place)
        inside, width = np.asarray(place) > 0, max(photo.size) // 200 + 2
        for colour, reach in (("black", width), ("#ffd400", width - 1 - width // 4)):
            grown, shrunk = (
                step(inside, iterations=reach)
                for step in (scipy.ndimage.binary_dilation, scipy.ndimage.binary_erosion)
            )
            shown.paste(colour, mask=Image.fromarray(grown & ~shrunk))
    if corners != (0, 0, *photo.size):
        ImageDraw.Draw(shown).rectangle(corners, outline="white", width=max(photo.size) // 320 + 1)
    return shown
