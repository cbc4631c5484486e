"""From a photo to a backbone's input."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np
import torch
from PIL import Image

from mcbm.config import PreprocessOverrides
from mcbm.errors import McbmError


@dataclass(frozen=True)
class Preprocess:
    """The defaults are the usual ones for ImageNet models."""

    size: tuple[int, int] = (224, 224)
    """Height and width."""
    resize: int = 256
    """The short side before the centre crop; 0 squeezes the whole photo into `size`."""
    mean: tuple[float, ...] = (0.485, 0.456, 0.406)
    std: tuple[float, ...] = (0.229, 0.224, 0.225)
    interpolation: str = "bilinear"

    def overridden(self, overrides: PreprocessOverrides) -> "Preprocess":
        changes: dict[str, Any] = {k: v for k, v in asdict(overrides).items() if v is not None}
        if size := overrides.size:
            changes["size"] = (size, size)
            changes.setdefault("resize", round(self.resize * size / min(self.size)))
        result = replace(self, **changes)
        if 0 < result.resize < min(result.size):
            raise McbmError("--preprocess.resize is below the size of the crop. Raise it.")
        return result

    def crop(self, image: Image.Image) -> Image.Image:
        """Return what the backbone sees of an RGB photo."""
        height, width = self.size
        method = Image.Resampling[self.interpolation.upper()]
        # Resampling only the crop gives the same pixels, and a very long photo costs no more.
        return image.resize((width, height), method, self._pixel_box(*image.size))

    def box(self, size: tuple[int, int]) -> tuple[float, float, float, float]:
        """Return the crop's left, top, right and bottom, as fractions of a photo of this size."""
        left, top, right, bottom = self._pixel_box(*size)
        return left / size[0], top / size[1], right / size[0], bottom / size[1]

    def _pixel_box(self, photo_width: int, photo_height: int) -> tuple[float, float, float, float]:
        if not self.resize:
            return 0, 0, photo_width, photo_height
        (height, width), short = self.size, min(photo_width, photo_height)
        full_width = max(width, self.resize * photo_width // short)
        full_height = max(height, self.resize * photo_height // short)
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


def from_timm(config: dict[str, Any]) -> Preprocess:
    size = tuple(config.get("input_size", (3, 224, 224))[1:])
    kept = config.get("crop_pct") or 0.875
    squash = config.get("crop_mode") == "squash"
    return Preprocess(
        size,
        0 if squash else int(min(size) / min(kept, 1)),
        tuple(config.get("mean", Preprocess.mean)),
        tuple(config.get("std", Preprocess.std)),
        config.get("interpolation", "bicubic"),
    )


def from_transformers(config: dict[str, Any]) -> Preprocess:
    """Read the settings of an image processor."""
    size, crop = config.get("size") or {}, config.get("crop_size") or {}
    short = size.get("shortest_edge")
    if config.get("do_center_crop") and crop:
        shape, resize = (crop["height"], crop["width"]), short or size["height"]
    elif short:  # ConvNeXt's processor, also used for ResNets, crops only below 384.
        shape, resize = (short, short), int(short / config.get("crop_pct", 1)) if short < 384 else 0
    else:
        shape, resize = (size.get("height", 224), size.get("width", 224)), 0
    plain = not config.get("do_normalize", bool(config.get("image_mean")))
    return Preprocess(
        shape,
        resize,
        (0.0,) * 3 if plain else tuple(config["image_mean"]),
        (1.0,) * 3 if plain else tuple(config["image_std"]),
        Image.Resampling(int(config.get("resample", 2))).name.lower(),
    )
