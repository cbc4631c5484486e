"""From a photo to a backbone's input."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, TypeVar

import numpy as np
from PIL import Image

Array = TypeVar("Array", bound=Any)
_ADDED = {"added": True}  # At its default such a field is not stored, and changes no cache key.


@dataclass(frozen=True)
class Steps:
    """The defaults are the usual ones for ImageNet models."""

    size: tuple[int, int] = (224, 224)
    """Height and width."""
    resize: int = 256
    """The short side before the centre crop; 0 squeezes the whole photo into `size`.

    If it is below `size`, the rest of the crop is black."""
    mean: tuple[float, ...] = (0.485, 0.456, 0.406)
    std: tuple[float, ...] = (0.229, 0.224, 0.225)
    interpolation: str = "bilinear"
    square: bool = field(default=False, metadata=_ADDED)
    """Whether both sides, and not only the short one, are brought to `resize`."""
    network_takes: Literal["RGB", "BGR", "grey"] = field(default="RGB", metadata=_ADDED)
    """Pixels are RGB everywhere else, and `for_network` converts them at the last moment."""
    bit_depth: int | None = field(default=None, metadata=_ADDED)
    """The depth at which photos of more than 8 bits are read."""

    @property
    def pads(self) -> bool:
        return 0 < self.resize < min(self.size)

    def crop(self, image: Image.Image) -> Image.Image:
        """Return what the backbone sees of an RGB photo."""
        height, width = self.size
        method = Image.Resampling[self.interpolation.upper()]
        # Resampling only the crop gives the same pixels, and a very long photo costs no more.
        return self._resampled(image, self._pixel_box(*image.size), (width, height), method)

    def part(self, image: Image.Image, box: Sequence[float], size: tuple[int, int]) -> Image.Image:
        """Return a box of the crop, given as fractions of it, from the photo's own pixels."""
        start, end = np.reshape(self._pixel_box(*image.size), (2, 2))
        corners = (start + np.reshape(box, (2, 2)) * (end - start)).flatten().tolist()
        return self._resampled(image, corners, size[::-1], Image.Resampling.BICUBIC)

    def _resampled(
        self, image: Image.Image, box: Sequence[float], size: tuple[int, int], method: int
    ) -> Image.Image:
        corners = np.reshape(box, (2, 2))
        inside = corners.clip(0, image.size)
        if not self.pads:
            return image.resize(size, method, tuple(inside.flat))
        start, end = ((inside - corners[0]) / np.ptp(corners, axis=0) * size).round().astype(int)
        canvas = Image.new(image.mode, size)
        if (end > start).all():
            canvas.paste(image.resize(tuple(end - start), method, tuple(inside.flat)), tuple(start))
        return canvas

    def box(self, size: tuple[int, int]) -> tuple[float, float, float, float]:
        """Return the crop's left, top, right and bottom, as fractions of a photo of this size."""
        left, top, right, bottom = self._pixel_box(*size)
        return left / size[0], top / size[1], right / size[0], bottom / size[1]

    def _pixel_box(self, photo_width: int, photo_height: int) -> tuple[float, float, float, float]:
        if not self.resize:
            return 0, 0, photo_width, photo_height
        (height, width), short = self.size, min(photo_width, photo_height)
        full_width, full_height = (
            max(
                0 if self.pads else side,
                self.resize * (short if self.square else photo_side) // short,
            )
            for side, photo_side in ((width, photo_width), (height, photo_height))
        )
        left, top = round((full_width - width) / 2), round((full_height - height) / 2)
        return (
            left * photo_width / full_width,
            top * photo_height / full_height,
            (left + width) * photo_width / full_width,
            (top + height) * photo_height / full_height,
        )

    def crops(self, images: Sequence[Image.Image]) -> np.ndarray:
        """Return the crops as bytes: (N, height, width, 3)."""
        return np.stack([np.asarray(self.crop(image)) for image in images])

    def scaled(self, crops: Array, convert: Callable[[np.ndarray], Any] = np.asarray) -> Array:
        """Normalise crops. `convert` makes an array of their kind."""
        mean, std = convert(np.array([self.mean, self.std], np.float32) * 255)
        return (crops - mean) / std
