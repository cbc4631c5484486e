"""The runtime's preprocessing, for torch and for a fit's settings."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

import torch
from PIL import Image

from mcbm.config import PreprocessOverrides
from mcbm.runtime.errors import McbmError
from mcbm.runtime.preprocess import Steps

_LUMA = (0.299, 0.587, 0.114)


@dataclass(frozen=True)
class Preprocess(Steps):
    def overridden(self, overrides: PreprocessOverrides) -> "Preprocess":
        changes: dict[str, Any] = {k: v for k, v in asdict(overrides).items() if v is not None}
        changes |= {"square": False} if "resize" in changes else {}
        if size := overrides.size:
            height, width = changes["size"] = (size, size) if isinstance(size, int) else tuple(size)
            cropped = round(self.resize * height / min(self.size))
            changes.setdefault("resize", cropped if height == width else 0)
        result = replace(self, **changes)
        if overrides.resize and result.pads:
            raise McbmError("--preprocess.resize is below the size of the crop. Raise it.")
        return result

    def whole(self) -> "Preprocess":
        return replace(self, resize=0, square=False)

    def stack(self, images: Sequence[Image.Image]) -> torch.Tensor:
        return torch.from_numpy(self.crops(images))

    def normalise(self, crops: torch.Tensor) -> torch.Tensor:
        """Turn a stack into floats (N, 3, height, width), laid out channels-last."""
        scaled = self.scaled(crops, lambda array: torch.from_numpy(array).to(crops.device))
        return scaled.permute(0, 3, 1, 2)

    def for_network(self, pixels: torch.Tensor) -> torch.Tensor:
        """Give normalised RGB pixels the channels that the network takes."""
        if self.network_takes == "grey":
            shares = pixels.new_tensor(_LUMA) * pixels.new_tensor(self.std)
            return (pixels * (shares / shares.sum())[:, None, None]).sum(1, keepdim=True)
        return pixels.flip(1) if self.network_takes == "BGR" else pixels


SCALINGS: dict[str, dict[str, Any]] = {
    "ImageNet's mean and deviation": {"mean": Preprocess.mean, "std": Preprocess.std},
    "0 to 1": {"mean": (0.0,) * 3, "std": (1.0,) * 3},
    "-1 to 1": {"mean": (0.5,) * 3, "std": (0.5,) * 3},
    "0 to 255": {"mean": (0.0,) * 3, "std": (1 / 255,) * 3},
    "0 to 255 less ImageNet's mean, in the order blue, green, red": {
        "mean": (123.68 / 255, 116.779 / 255, 103.939 / 255),
        "std": (1 / 255,) * 3,
        "network_takes": "BGR",
    },
}
"""What networks usually take their pixels as."""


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
