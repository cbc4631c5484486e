"""The pictures that a language model is shown."""

import math
from collections.abc import Sequence

import numpy as np
from PIL import Image, ImageDraw, ImageFont, ImageOps
from scipy import ndimage

from mcbm.backbones.preprocess import Preprocess
from mcbm.data.pictures import fitted_in

_CELL = 224
_BORDER = 4
_SINGLE = 512
SINGLE_CELLS = (_SINGLE / _CELL) ** 2


def _layout(count: int, columns: int | None) -> tuple[int, int]:
    columns = columns or math.ceil(math.sqrt(max(count, 1)))
    return columns, math.ceil(count / columns)


def cells(count: int, columns: int | None = None) -> int:
    """Return the size of a grid of this many photos, spare cells included."""
    return math.prod(_layout(count, columns))


def grid(
    images: Sequence[Image.Image], columns: int | None = None, numbered: bool = True
) -> Image.Image:
    """Lay photos out row by row in bordered cells, numbered from 1. Spare cells stay blank."""
    columns, rows = _layout(len(images), columns)
    sheet = Image.new("RGB", (columns * _CELL, rows * _CELL), "white")
    draw, font = ImageDraw.Draw(sheet), ImageFont.load_default(26)
    for number, image in enumerate(images):
        left, top = number % columns * _CELL, number // columns * _CELL
        inner = ImageOps.pad(image, (_CELL - 2 * _BORDER,) * 2, color="white")
        sheet.paste(ImageOps.expand(inner, _BORDER, "black"), (left, top))
        if numbered:
            draw.rectangle((left, top, left + 40, top + 32), "black")
            draw.text((left + 21, top + 17), str(number + 1), "white", font, anchor="mm")
    return sheet


def outlined(image: Image.Image, heat: np.ndarray) -> Image.Image:
    """Draw a white line inside a black one around the map's upper half. It shows on any photo."""
    shown = image.resize((_CELL, round(_CELL * image.height / image.width)))
    smooth = Image.fromarray(np.float32(heat)).resize(shown.size, Image.Resampling.BICUBIC)
    inside = np.asarray(smooth) > np.asarray(smooth).max() / 2
    for colour, width in (("black", 9), ("white", 5)):
        shown.paste(colour, mask=Image.fromarray(ndimage.maximum_filter(inside, width) & ~inside))
    return shown


def enlarged(photo: Image.Image, box: Sequence[float], view: Preprocess) -> Image.Image:
    """Return a box of the crop, given as fractions of it, at the size of a grid's cell."""
    return view.part(photo, box, (_CELL, _CELL))


def framed(photo: Image.Image, box: Sequence[float], view: Preprocess) -> Image.Image:
    """Return the crop with a white frame inside a black one around the box."""
    shown = fitted_in(view.crop(photo), _CELL)
    corners = np.multiply(box, shown.size * 2)
    for colour, width in (("black", 4), ("white", 2)):
        around = (corners + np.array([-1, -1, 1, 1]) * width).tolist()
        ImageDraw.Draw(shown).rectangle(around, outline=colour, width=width)
    return shown


def single(image: Image.Image) -> Image.Image:
    return fitted_in(image, _SINGLE) if max(image.size) > _SINGLE else image
