"""Photos of more than 8 bits. Cameras store 10, 12 or 14 in 16, and the file does not say so."""

import re
from collections.abc import Callable

import numpy as np
from PIL import Image, ImageFile, ImageOps

DEPTHS = (1, 8, 10, 12, 14, 16, 24, 32)
"""With n bits, 2**n - 1 is white. Floats from 0 to 1 thus count as 1."""
DARK = 4  # bits short of the depth: such a photo uses a sixteenth of the range

_DEEP_COLOUR = re.compile(r"RGB[AX]?;16([BLN])")


def depth_holding(value: float) -> int:
    return next((bits for bits in DEPTHS if value <= 2**bits - 1), DEPTHS[-1])


def deep_values(
    image: Image.Image, reopen: Callable[[], ImageFile.ImageFile] | None
) -> np.ndarray | None:
    """Return a deep photo's upright values, (H, W) or (H, W, 3); None for any other photo.

    Colour shows its depth only in a file that is not yet loaded, and can be opened again.
    """
    if image.mode == "F" or image.mode.startswith("I"):
        return np.nan_to_num(np.asarray(ImageOps.exif_transpose(image), dtype=np.float32))
    if reopen is None or not _deep_colour_tiles(image):
        return None
    # Pillow keeps the high byte of 16-bit colour. Read in the other byte order, it keeps the low.
    with reopen() as first, reopen() as second:
        second.tile = _deep_colour_tiles(second)
        high, low = (np.asarray(ImageOps.exif_transpose(own))[..., :3] for own in (first, second))
    return high * np.float32(256) + low


def to_8_bits(values: np.ndarray, bits: int | None, mode: str) -> Image.Image:
    """Without `bits`, a photo gets the usual range of its Pillow `mode`."""
    if bits is None:
        top, ranges = float(values.max()), {"F": (1, 255, 65535), "I": (255, 65535)}
        white = next((limit for limit in ranges.get(mode, (65535,)) if top <= limit), top)
    else:
        white = 2**bits - 1
    return Image.fromarray(np.rint(values.clip(0, white) * (255 / white)).astype(np.uint8))


def _deep_colour_tiles(image: Image.Image) -> list:
    """Return the file's tiles in the other byte order, if they are of 16-bit colour."""
    swapped = []
    for tile in getattr(image, "tile", ()):
        plain = not isinstance(tile.args, tuple)
        layout, *rest = [tile.args] if plain else tile.args or [None]
        if match := _DEEP_COLOUR.fullmatch(str(layout)):
            other = match[0][:-1] + ("L" if match[1] == "B" else "B")  # Native is little-endian.
            swapped.append(tile._replace(args=other if plain else (other, *rest)))
    return swapped


def misfit(photo: object, used: int | None, bits: int | None) -> str | None:
    """Say how a photo that has `used` bits does not suit a model of `bits`, if it does not."""
    if bits is None and used:
        reading = "it is read on the scale of its file type, and may be too dark"
        own, run = f"{used} bits", "has no bit depth of its own"
    elif bits and not (used and bits - DARK < used <= bits):
        effect = "is clipped to white" if (used or 0) > bits else "is nearly black"
        reading = f"it {effect if used else 'may look different'}"
        own, run = f"{used or 8} bits", f"reads {bits}"
    else:
        return None
    return f"{photo or 'A photo'} uses {own}, and the run {run}: {reading}."
