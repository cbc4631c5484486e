"""From a photo to a backbone's input."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any, Literal

import numpy as np
import torch
from PIL import Image

from mcbm.config import PreprocessOverrides
from mcbm.errors import McbmError
from mcbm.fields import added

_LUMA = (0.299, 0.587, 0.114)


@dataclass(frozen=True)
class Preprocess:
    """The defaults are the usual ones for ImageNet models."""

    size: tuple[int, int] = (224, 224)
    """Height and width."""
    resize: int = 256
    """The short side before the centre crop; 0 squeezes the whole photo into `size`.

    If it is below `size`, the rest of the crop is black."""
    mean: tuple[float, ...] = (0.485, 0.456, 0.406)
    std: tuple[float, ...] = (0.229, 0.224, 0.225)
    interpolation: str = "bilinear"
    square: bool = added(False)
    """Whether both sides, and not only the short one, are brought to `resize`."""
    network_takes: Literal["RGB", "BGR", "grey"] = added("RGB")
    """Pixels are RGB everywhere else, and `for_network` converts them at the last moment."""
    bit_depth: int | None = added(None)
    """The depth at which photos of more than 8 bits are read."""

    def overridden(self, overrides: PreprocessOverrides) -> "Preprocess":
        changes: dict[str, Any] = {k: v for k, v in asdict(overrides).items() if v is not None}
        changes |= {"square": False} if "resize" in changes else {}
        if size := overrides.size:
            changes["size"] = (size, size)
            changes.setdefault("resize", round(self.resize * size / min(self.size)))
        result = replace(self, **changes)
        if overrides.resize and result.pads:
            raise McbmError("--preprocess.resize is below the size of the crop. Raise it.")
        return result

    @property
    def pads(self) -> bool:
        return 0 < self.resize < min(self.size)

    def whole(self) -> "Preprocess":
        return replace(self, resize=0, square=False)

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
            max(0 if self.pads else side, self.resize * (short if self.square else own) // short)
            for side, own in ((width, photo_width), (height, photo_height))
        )
        left, top = round((full_width - width) / 2), round((full_height - height) / 2)
        return (
            left * photo_width / full_width,
            top * photo_height / full_height,
            (left + width) * photo_width / full_width,
            (top + height) * photo_height / full_height,
        )

    def stack(self, images: Sequence[Image.Image]) -> torch.Tensor:
        """Return the crops as bytes: (N, height, width, 3)."""
        return torch.from_numpy(np.stack([np.asarray(self.crop(image)) for image in images]))

    def normalise(self, crops: torch.Tensor) -> torch.Tensor:
        """Turn a stack into floats (N, 3, height, width), laid out channels-last."""
        mean, std = torch.tensor([self.mean, self.std], device=crops.device) * 255
        return ((crops - mean) / std).permute(0, 3, 1, 2)

    def for_network(self, pixels: torch.Tensor) -> torch.Tensor:
        """Give normalised RGB pixels the channels that the network takes."""
        if self.network_takes == "grey":
            shares = pixels.new_tensor(_LUMA) * pixels.new_tensor(self.std)
            return (pixels * (shares / shares.sum())[:, None, None]).sum(1, keepdim=True)
        return pixels.flip(1) if self.network_takes == "BGR" else pixels


def per_colour(values: Sequence[float]) -> tuple[float, ...]:
    """Repeat a grey model's one mean or deviation."""
    return tuple(values) * (3 if len(values) == 1 else 1)


def from_timm(config: dict[str, Any]) -> Preprocess:
    size = tuple(config.get("input_size", (3, 224, 224))[1:])
    kept = config.get("crop_pct") or 0.875
    squash = config.get("crop_mode") == "squash"
    resize = int(min(size) / min(kept, 1))
    return Preprocess(
        size,
        0 if squash and resize == min(size) else resize,
        per_colour(config.get("mean", Preprocess.mean)),
        per_colour(config.get("std", Preprocess.std)),
        config.get("interpolation", "bicubic"),
        square=squash and resize > min(size),
    )
