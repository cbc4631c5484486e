"""Finding photos and decoding them to upright 8-bit RGB."""

import os
import re
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import ExifTags, Image, ImageFile, ImageOps

from . import colour, dicom, tiff
from .errors import McbmError, brief
from .reading import MAX_PIXELS, Reading, Samples, Span, check_pixels

try:
    import pillow_heif
except ImportError:
    HEIC = False
else:
    pillow_heif.register_heif_opener()
    HEIC = True

if Image.MAX_IMAGE_PIXELS is not None:
    Image.MAX_IMAGE_PIXELS = max(Image.MAX_IMAGE_PIXELS, MAX_PIXELS)

_HEIC_SUFFIXES = (".heic", ".heif")
SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".gif", ".bmp", ".tif", ".tiff"),
    *(".avif", ".jp2", ".ppm", ".pgm", ".dcm", ".dicom", ".ima", *_HEIC_SUFFIXES),
)
# Named, because some of Pillow's other readers start outside programs.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "JPEG2000", "PPM", "HEIF")
_CLUTTER = {"__MACOSX", "__pycache__", "@eaDir", "$RECYCLE.BIN", "DICOMDIR"}
_NO_SUFFIX = re.compile(r"[^.]*|.*\.\d+")  # Scanners write DICOM files under such names.
_DEEP_COLOUR = re.compile(r"RGB[AX]?;16B")
_USUAL = Reading()

Photo = str | Path | Image.Image


class UnreadableImageError(McbmError):
    """A file that cannot be decoded as a photo."""


def is_clutter(name: str) -> bool:
    return name.startswith(".") or name in _CLUTTER


def subfolders(folder: Path) -> list[Path]:
    return sorted(p for p in folder.iterdir() if p.is_dir() and not is_clutter(p.name))


def is_photo(file: Path | os.DirEntry[str]) -> bool:
    if file.name.lower().endswith(SUFFIXES):
        return True
    with suppress(OSError):
        return bool(_NO_SUFFIX.fullmatch(file.name)) and file.is_file() and _is_dicom(Path(file))
    return False


def _start(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(132)


def _is_dicom(path: Path) -> bool:
    """Without its preamble, a file starts with a tag of the groups 2 or 8."""
    start = _start(path)
    return start[128:] == b"DICM" or bool(re.match(rb"[\x02\x08]\0[\0-\x20]\0", start))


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
        elif is_photo(entry):
            yield Path(entry.path)


class Traits(NamedTuple):
    """What a data set must know of a photo, to read and split all of them alike."""

    span: Span | None
    """Of a photo of more than 8 bits."""
    needs_managing: bool
    patient: str
    revised: bool = False


def open_image(
    photo: Photo, at_least: int = 1024, bits: int | None = None, reading: Reading = _USUAL
) -> Image.Image:
    """Decode a photo by its content. A large JPEG is decoded reduced, to `at_least` a side.

    A photo of more than 8 bits is read as having `bits`.
    """
    with opened(photo, reading) as picture:
        if isinstance(picture, Samples):
            picture = picture.image(bits, reading)
        elif picture is photo:
            picture = ImageOps.exif_transpose(picture)
        else:
            picture.draft(None, (at_least, at_least))
            ImageOps.exif_transpose(picture, in_place=True)
        return colour.to_rgb(picture, reading.colour_managed)


def traits(photo: Photo, reading: Reading = _USUAL) -> Traits:
    with opened(photo, reading) as picture:
        if isinstance(picture, Samples):
            return Traits(picture.span, True, picture.patient, picture.revised)
        return Traits(None, colour.to_srgb(picture) is not None, "")


def orientation_of(photo: Path) -> int:
    """Return EXIF's number for how the stored pixels must be turned."""
    with suppress(Image.UnidentifiedImageError), _open(photo) as image:
        return int(image.getexif().get(ExifTags.Base.Orientation, 1))
    return 1


@contextmanager
def opened(photo: Photo, reading: Reading) -> Iterator[Image.Image | Samples]:
    """Yield an ordinary photo as Pillow opens it, and any other as its samples."""
    if isinstance(photo, Image.Image):
        # One that is not yet loaded still has all its bits and bands in its file.
        file, unread = getattr(photo, "filename", ""), getattr(photo, "tile", None)
        special = unread and (photo.format == "TIFF" or _is_deep_colour(photo))
        if not (special and file and photo.tell() == 0):
            yield _deep_grey(photo) or photo
            return
        photo = file
    try:
        with ExitStack() as files:
            yield _decode(Path(photo), reading, files)
    except Exception as error:  # Decoders raise almost any type on a damaged file.
        raise UnreadableImageError(f"{photo}: {_cause(Path(photo), error)}") from error


def _decode(path: Path, reading: Reading, files: ExitStack) -> Image.Image | Samples:
    if _is_dicom(path):
        return dicom.read(path, reading)
    if _start(path).startswith(tiff.STARTS):
        with suppress(Image.UnidentifiedImageError):
            if tiff.is_ordinary(image := files.enter_context(_open(path))) and not reading.bands:
                return image
        return tiff.read(path, reading)
    image = files.enter_context(_open(path))
    return _deep_colour(path) if _is_deep_colour(image) else _deep_grey(image) or image


def _open(path: Path) -> ImageFile.ImageFile:
    Image.init()
    with ExitStack() as on_failure:
        known = [name for name in _FORMATS if name in Image.OPEN]
        image = on_failure.enter_context(Image.open(path, formats=known))
        check_pixels(image.width * image.height)
        on_failure.pop_all()
    return image


def _deep_grey(image: Image.Image) -> Samples | None:
    if image.mode == "F" or image.mode.startswith("I"):
        profile = image.info.get("icc_profile")
        return Samples(np.asarray(ImageOps.exif_transpose(image)), profile=profile)
    return None


def _is_deep_colour(image: Image.Image) -> bool:
    return any(_DEEP_COLOUR.fullmatch(str(tile.args)) for tile in getattr(image, "tile", ()))


def _deep_colour(path: Path) -> Samples:
    """Pillow keeps the high byte of a 16-bit PNG, and in the other byte order the low one."""
    with _open(path) as first, _open(path) as second:
        second.tile = [tile._replace(args=f"{str(tile.args)[:-1]}L") for tile in second.tile]
        high, low = (np.asarray(ImageOps.exif_transpose(picture)) for picture in (first, second))
        alpha = high[..., 3] / 255 if first.mode == "RGBA" else None
        profile = first.info.get("icc_profile")
    return Samples((high * np.uint16(256) + low)[..., :3], alpha=alpha, profile=profile)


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
        elif inside := list(find_images(Path(item))):
            photos += inside
        else:
            raise McbmError(f"There are no photos in {item}.")
    return photos
