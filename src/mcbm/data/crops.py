"""Boxes, cut out of their photos as examples of their classes."""

import io
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

import numpy as np
import tifffile
from PIL import Image

from mcbm import progress
from mcbm.data.boxes import Box
from mcbm.data.listing import Example
from mcbm.errors import some
from mcbm.runtime import tiff
from mcbm.runtime.images import open_image, opened
from mcbm.runtime.reading import MAX_PIXELS, Reading, Samples
from mcbm.store.files import atomic, cache_errors, cache_folder
from mcbm.store.records import key

_MARGIN = 0.15  # of the box's long side. A usual centre crop then still shows all of the box.
_LARGEST = 768  # pixels

_Pixels = tuple[int, int, int, int]


def cut_out(examples: list[Example], digests: dict[Path, str], reading: Reading) -> list[Example]:
    """Replace each box by a file in the cache, of which a run takes a copy."""
    by_photo, folder = defaultdict[Path, list[Example]](list), cache_folder("unpacked", "memory")
    for example in examples:
        by_photo[example.path] += [example] if example.box and example.path in digests else []
    crops, empty = [example for example in examples if not example.box], []
    wholes: dict[str, Path] = {}
    for path, boxed in progress.track(by_photo.items(), "Cutting out boxes", len(by_photo)):
        source = _Source(path, reading) if boxed else None
        for example in boxed:
            assert source and example.box
            if (square := _square(example.box, source.image.size, path)) is None:
                empty.append(path.name)
                continue
            name = key(digests[path], square, example.label, reading.bands, reading.page)[:12]
            file = folder / f"{path.stem[:100]}-{name}{source.suffix}"
            if not file.exists():
                with cache_errors(), atomic(file) as partial:
                    partial.write_bytes(source.part(square))
            whole = wholes.setdefault(source.patient or digests[path], path)
            crops.append(replace(example, path=file, box=None, cut_from=whole))
    if empty:
        progress.warn(f"Boxes that are empty or off their photo are left out: {some(empty)}.")
    return list(dict.fromkeys(crops))


def _square(box: Box, size: tuple[int, int], path: Path) -> _Pixels | None:
    """Return the square around a box, moved and cut to lie on the photo."""
    start, end = np.sort(np.reshape(box.fractions(path, size), (2, 2)).clip(0, 1), axis=0) * size
    if not (end > start).all():
        return None
    sides = np.minimum(np.ceil((1 + 2 * _MARGIN) * (end - start).max()), size)
    corner = ((start + end - sides) / 2).round().clip(0, size - sides)
    left, top, right, bottom = map(int, (*corner, *(corner + sides)))
    return left, top, right, bottom


class _Source:
    """A photo to cut from. A deep one keeps its values, which get the scale of their data set."""

    def __init__(self, path: Path, reading: Reading) -> None:
        self.image = open_image(path, MAX_PIXELS, reading=reading)
        with opened(path, reading) as picture:
            self.patient = picture.patient if isinstance(picture, Samples) else ""
            self._deep = picture if isinstance(picture, Samples) and picture.span else None
        self.suffix = ".tif" if self._deep else ".png"

    def part(self, box: _Pixels) -> bytes:
        buffer = io.BytesIO()
        if self._deep is None:
            part = self.image.crop(box)
            part.thumbnail((_LARGEST, _LARGEST), Image.Resampling.LANCZOS)
            part.info.clear()
            part.save(buffer, "PNG", compress_level=1)
        else:
            deep = self._deep.part(box)
            grey = "miniswhite" if deep.zero_is_white else "minisblack"
            kind = "rgb" if deep.values.ndim == 3 else grey
            tifffile.imwrite(
                buffer,
                deep.values,
                photometric=kind,
                iccprofile=deep.profile,
                software=tiff.CUT_OUT,
            )
        return buffer.getvalue()


def without_patient_data(path: Path, reading: Reading) -> bytes:
    """Return a photo's file, or only its pixels if it is about a patient."""
    source = _Source(path, reading)
    return source.part((0, 0, *source.image.size)) if source.patient else path.read_bytes()
