"""TIFF files that Pillow would misread: deep, with further bands, or with several pages."""

import itertools
import math
from pathlib import Path
from typing import Any

import numpy as np
from PIL import ExifTags, Image

from .errors import reader
from .reading import Reading, Samples, check_pixels

STARTS = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_WHITE_IS_ZERO, _BLACK_IS_ZERO, _RGB, _PALETTE, _CMYK, _YCBCR = 0, 1, 2, 3, 5, 6
_COLOURS = {_WHITE_IS_ZERO: 1, _BLACK_IS_ZERO: 1, _PALETTE: 1, _RGB: 3, _YCBCR: 3, _CMYK: 4}
_PREMULTIPLIED, _ALPHA = 1, 2
_JPEG = (6, 7, 33007, 34892)
CUT_OUT = "mcbm"
"""The software tag of a box that was cut from a photo, whose bands have been chosen."""


def is_ordinary(image: Any) -> bool:
    """Say whether a TIFF that Pillow has opened is one picture of bytes, with at most an alpha."""
    tag = image.tag_v2.get
    bits, photometric, description, bands = tag(258, (1,)), tag(262), tag(270, ""), tag(277, 1)
    subfiles, extras, formats = tag(330), tag(338, ()), tag(339, (1,))
    colours = _COLOURS.get(photometric, 0) + (extras in ((_PREMULTIPLIED,), (_ALPHA,)))
    single = not (image.is_animated or subfiles or "images=" in str(description))  # ImageJ's count
    return single and max(bits) <= 8 and set(formats) == {1} and bands == colours


def read(path: Path, reading: Reading) -> Samples:
    with reader("tifffile", "tiff", "such a TIFF").TiffFile(path) as file:
        pictures = _full_size(file.series)
        check_pixels(sum(picture.size // _band_count(picture) for picture in pictures))
        pages = [(page, picture.keyframe) for picture in pictures for page in _pages(picture)]
        if len({(page.shape, kind.photometric == _WHITE_IS_ZERO) for page, kind in pages}) > 1:
            if reading.page in ("max", "mean"):
                raise ValueError(
                    "its pages differ in size or kind, so have no projection. Use --page N"
                )
            pages = [pages[reading.page_number(len(pages))]]
        values, first = reading.pick_page(np.stack([page for page, _ in pages])), pages[0][1]
        bands = None if first.software == CUT_OUT else reading.bands
        converted = any(kind.photometric in (_PALETTE, _YCBCR) for _, kind in pages)
        revised = converted or bool(bands and values.shape[2] == 3)
        return _samples(values, first, bands)._replace(revised=revised)


def _full_size(series: list[Any]) -> list[Any]:
    """Leave out masks, thumbnails, a pyramid's levels, and a scanned slide's label."""
    height, width = max(((s.keyframe.imagelength, s.keyframe.imagewidth) for s in series), key=sum)

    def is_minor(series: Any) -> bool:
        page = series.keyframe
        alike = abs(page.imagewidth * height - page.imagelength * width) <= max(height, width)
        named = page.is_reduced or series.name in ("Label", "Macro", "Thumbnail")
        return page.is_mask or (page.imagewidth < width and (alike or named))

    return [picture for picture in series if not is_minor(picture)]


def _band_count(series: Any) -> int:
    return math.prod(n for n, axis in zip(series.shape, series.axes, strict=True) if axis in "CS")


def _pages(series: Any) -> np.ndarray:
    """Return (pages, H, W, bands), with the colours of a palette or of YCbCr as RGB."""
    last = [series.axes.index(axis) for axis in "YXCS" if axis in series.axes]
    values = np.moveaxis(series.asarray(), last, range(-len(last), 0))
    values = values.reshape(-1, *(series.shape[k] for k in last[:2]), _band_count(series))
    first = series.keyframe
    if first.photometric == _PALETTE:
        palettes = [page.aspage().colormap.T for page in series.pages]
        pairs = zip(values, itertools.cycle(palettes))
        return np.stack([_in_colour(page, palette) for page, palette in pairs])
    if first.photometric == _YCBCR and first.compression not in _JPEG:  # Its decoder gives RGB.
        if values.dtype != np.uint8 or values.shape[3] != 3:
            raise ValueError("its YCbCr values are not three bytes a pixel. Save it as RGB")
        size = values.shape[2:0:-1]
        pages = (Image.frombytes("YCbCr", size, page.tobytes()) for page in values)
        return np.stack([np.asarray(page.convert("RGB")) for page in pages])
    return values


def _in_colour(page: np.ndarray, palette: np.ndarray) -> np.ndarray:
    """Keep any alpha. Some programs write a palette's 16 bits as 8."""
    colours = (palette >> 8 * int(palette.max() > 255)).astype(np.uint8)
    return np.dstack([colours[page[..., 0].astype(int)], page[..., 1:].astype(np.uint8)])


def _samples(values: np.ndarray, page: Any, bands: tuple[int, ...] | None) -> Samples:
    kind, count, alpha = page.photometric, values.shape[2], None
    if kind not in _COLOURS or values.dtype.kind == "c":
        raise ValueError(f"its values ({kind.name}, {values.dtype}) are not read. Save it as RGB")
    bits = 8 if kind == _PALETTE else page.bitspersample
    kind, full = _RGB if kind == _PALETTE else kind, 1 if values.dtype.kind == "f" else 2**bits - 1
    if page.tags.get("GDAL_NODATA") and values.dtype != np.uint8:
        values = np.where(values == page.nodata, np.nan, values)
    if count == _COLOURS[kind] + 1 and page.extrasamples in ((_PREMULTIPLIED,), (_ALPHA,)):
        count, alpha = count - 1, values[..., -1] / full
    if bands:
        if max(bands) > values.shape[2]:
            raise ValueError(f"it has {values.shape[2]} bands, and the run reads band {max(bands)}")
        values, alpha = values[..., [band - 1 for band in bands]], None
    elif count != _COLOURS[kind]:
        raise ValueError(
            f"it has {count} bands, and does not say which make the picture. Fit with --bands 1 2 "
            "3 for those that are red, green and blue, or --bands 2 2 2 for band 2 in grey"
        )
    elif kind == _CMYK:
        values = (255 * (1 - values[..., :3] / full) * (1 - values[..., 3:4] / full)).astype("u1")
    elif alpha is not None and page.extrasamples == (_PREMULTIPLIED,):
        values = (values[..., :count] / alpha[..., None].clip(1e-6)).astype(values.dtype)
    else:
        values = values[..., :count]
    if bits < 8:
        values = values.astype(np.uint8) * np.uint8(255 // full)
    orientation = page.tags.valueof(ExifTags.Base.Orientation, 1)
    values = values[..., 0] if values.shape[2] == 1 else values
    return Samples(values, kind == _WHITE_IS_ZERO, alpha, orientation, page.iccprofile)
