"""Finding photos and decoding them to upright 8-bit RGB."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, ImageFile, ImageOps

from . import depth
from .errors import McbmError, brief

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


def open_image(photo: Photo, at_least: int = 1024, bits: int | None = None) -> Image.Image:
    """Decode a photo by its content. A large JPEG is decoded reduced, to `at_least` a side.

    A photo of more than 8 bits is read as having `bits`.
    """
    with _opened(photo) as image:
        # With no depth chosen, 16-bit colour is left to Pillow, which takes the high byte.
        if (bits or len(image.getbands()) == 1) and (values := _deep(image)) is not None:
            return depth.to_8_bits(values, bits, image.mode).convert("RGB")
        if image is photo:
            return _to_rgb(ImageOps.exif_transpose(image))
        image.draft(None, (at_least, at_least))
        ImageOps.exif_transpose(image, in_place=True)
        return _to_rgb(image)


def upright_size(photo: Photo) -> tuple[int, int]:
    """Return its full width and height, which `open_image` may reduce."""
    with _opened(photo) as image:
        turned = image.getexif().get(ExifTags.Base.Orientation, 1) > 4
        return (image.height, image.width) if turned else image.size


def bits_used(photo: Photo) -> int | None:
    """Return the least depth that holds a deep photo's values; None for an ordinary photo."""
    with _opened(photo) as image:
        values = _deep(image)
    return None if values is None else depth.depth_holding(float(values.max()))


def _deep(image: Image.Image) -> np.ndarray | None:
    file = getattr(image, "filename", "")
    return depth.deep_values(image, (lambda: _open(file)) if file else None)


def _open(path: str | Path) -> ImageFile.ImageFile:
    Image.init()
    return Image.open(path, formats=[name for name in _FORMATS if name in Image.OPEN])


@contextmanager
def _opened(photo: Photo) -> Iterator[Image.Image]:
    if isinstance(photo, Image.Image):
        yield photo
        return
    try:
        with _open(photo) as image:
            if image.width * image.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            yield image
    except Exception as error:  # Decoders raise almost any type on a damaged file.
        raise UnreadableImageError(f"{photo}: {_cause(Path(photo), error)}") from error


def _cause(path: Path, error: Exception) -> str:
    if isinstance(error, FileNotFoundError):
        return "the file does not exist"
    if isinstance(error, Image.DecompressionBombError):
        return f"it is over the limit of {MAX_PIXELS // 10**6} megapixels; scale it down"
    if isinstance(error, MemoryError):
        return "there is not enough memory to decode it; scale it down, or allow more memory"
    if not isinstance(error, Image.UnidentifiedImageError):
        return brief(error)
    if not path.stat().st_size:
        return "the file is empty"
    if path.suffix.lower() in _HEIC_SUFFIXES and not HEIC:
        return "HEIC photos need the 'heic' extra: pip install pillow-heif"
    return "it is not an image in a known format"


def _to_rgb(image: Image.Image) -> Image.Image:
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def path_of(photo: Photo) -> str | None:
    return None if isinstance(photo, Image.Image) else str(photo)


def photos_in(items: Iterable[object]) -> list[Photo]:
    """Replace each folder by the photos below it."""
    photos: list[Photo] = []
    for item in items:
        if not isinstance(item, Photo):
            raise McbmError(f"Give paths or PIL images, not {type(item).__name__}.")
        if isinstance(item, Image.Image) or not Path(item).is_dir():
            photos.append(item)
        elif found := list(find_images(Path(item))):
            photos += found
        else:
            raise McbmError(f"There are no photos in {item}.")
    return photos
