"""Finding photos and decoding them to upright 8-bit RGB."""

import os
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageOps

from mcbm.errors import McbmError, brief

try:
    import pillow_heif
except ImportError:
    HEIC = False
else:
    pillow_heif.register_heif_opener()
    HEIC = True

MAX_PIXELS = 250_000_000
if Image.MAX_IMAGE_PIXELS is not None:
    Image.MAX_IMAGE_PIXELS = max(Image.MAX_IMAGE_PIXELS, MAX_PIXELS)

_HEIC_SUFFIXES = (".heic", ".heif")
SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".gif", ".bmp", ".tif", ".tiff"),
    *(".avif", ".jp2", ".ppm", ".pgm", *_HEIC_SUFFIXES),
)
# Named, because some of Pillow's other readers start outside programs.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "JPEG2000", "PPM", "HEIF")
_CLUTTER = {"__MACOSX", "__pycache__", "@eaDir", "$RECYCLE.BIN"}

Photo = str | Path | Image.Image


class UnreadableImageError(McbmError):
    """A file that cannot be decoded as a photo."""


def is_clutter(name: str) -> bool:
    return name.startswith(".") or name in _CLUTTER


def subfolders(folder: Path) -> list[Path]:
    return sorted(p for p in folder.iterdir() if p.is_dir() and not is_clutter(p.name))


def find_images(folder: Path, _above: frozenset[Path] = frozenset()) -> Iterator[Path]:
    """Yield the photos below a folder, sorted. Links are followed, but not in circles."""
    real = folder.resolve()
    if real in _above:
        return
    for entry in sorted(os.scandir(folder), key=lambda entry: entry.name):
        if is_clutter(entry.name):
            continue
        if entry.is_dir():
            yield from find_images(Path(entry.path), _above | {real, *real.parents})
        elif entry.name.lower().endswith(SUFFIXES):
            yield Path(entry.path)


def open_image(photo: Photo, at_least: int = 1024) -> Image.Image:
    """Decode a photo by its content. A large JPEG is decoded reduced, to `at_least` a side."""
    if isinstance(photo, Image.Image):
        return _to_rgb(photo)
    Image.init()
    try:
        with Image.open(photo, formats=[name for name in _FORMATS if name in Image.OPEN]) as image:
            if image.width * image.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            image.draft(None, (at_least, at_least))
            image.load()
            return _to_rgb(image)
    except Exception as error:  # Decoders raise almost any type on a damaged file.
        raise UnreadableImageError(f"{photo}: {_cause(Path(photo), error)}") from error


def _cause(path: Path, error: Exception) -> str:
    if isinstance(error, FileNotFoundError):
        return "the file does not exist"
    if isinstance(error, Image.DecompressionBombError):
        return f"it is over the limit of {MAX_PIXELS // 10**6} megapixels; scale it down"
    if not isinstance(error, Image.UnidentifiedImageError):
        return brief(error)
    if not path.stat().st_size:
        return "the file is empty"
    if path.suffix.lower() in _HEIC_SUFFIXES and not HEIC:
        return "HEIC photos need mcbm's 'heic' extra: pip install pillow-heif"
    return "it is not an image in a known format"


def _to_rgb(image: Image.Image) -> Image.Image:
    image = ImageOps.exif_transpose(image)
    if image.mode == "F" or image.mode.startswith("I"):
        image = _to_8_bits(image)
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def _to_8_bits(image: Image.Image) -> Image.Image:
    """Scale deep greyscale, which Pillow's own conversion would clip to white."""
    values = np.nan_to_num(np.asarray(image, dtype=np.float32))
    top = float(values.max())
    ranges = {"F": (1, 255, 65535), "I": (255, 65535)}.get(image.mode, (65535,))
    white = next((limit for limit in ranges if top <= limit), top)
    return Image.fromarray(np.rint(values.clip(0) * (255 / white)).astype(np.uint8))


def spotlight(image: Image.Image, heat: np.ndarray) -> Image.Image:
    """Darken what is not salient. A coloured overlay would hide the colours that names speak of."""
    light = (255 * (0.3 + 0.7 * (1.5 * heat).clip(max=1))).astype(np.uint8)
    mask = Image.fromarray(light).resize(image.size, Image.Resampling.BICUBIC)
    return Image.composite(image, Image.new("RGB", image.size), mask)


def with_map(
    photo: Image.Image, box: tuple[float, float, float, float], heat: np.ndarray | None
) -> Image.Image:
    """Outline the crop `box`, given as fractions, on the whole photo, and light any map in it."""
    left, top, right, bottom = (round(f * n) for f, n in zip(box, photo.size * 2, strict=True))
    corners, shown = (left, top, max(right, left + 1), max(bottom, top + 1)), photo.copy()
    if heat is not None:
        shown = spotlight(photo, np.zeros((1, 1)))
        shown.paste(spotlight(photo.crop(corners), heat), corners)
    if corners != (0, 0, *photo.size):
        ImageDraw.Draw(shown).rectangle(corners, outline="white", width=max(photo.size) // 320 + 1)
    return shown
