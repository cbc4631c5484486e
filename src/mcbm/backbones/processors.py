"""What a transformers image processor does, found by giving it test pictures.

Its settings do not say: the same fields mean other steps in each model's processor.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from mcbm.backbones.preprocess import Preprocess, per_colour

Process = Callable[[Image.Image], Tensor]
"""From a photo to (channels, H, W)."""

_WIDE = (512, 256)


def measure(process: Process, config: dict[str, Any]) -> Preprocess:
    """Return the steps that come closest to the processor's."""
    black, white, red = (process(Image.new("RGB", (64, 64), c)) for c in ("black", "white", "red"))
    _, height, width = black.shape
    zero, one, reddish = (x[:, height // 2, width // 2].double() for x in (black, white, red))
    lit = (reddish - zero) / (one - zero)
    flipped = len(lit) == 3 and bool(lit[2] > lit[0] + 0.5)
    std, order = 1 / (one - zero), -1 if flipped else 1
    steps = Preprocess(
        (height, width),
        0,
        _as_stated((-zero * std).tolist()[::order], config.get("image_mean")),
        _as_stated(std.tolist()[::order], config.get("image_std")),
        Image.Resampling(int(config.get("resample", 2))).name.lower(),
        network_takes="BGR" if flipped else "RGB",
    )
    across, down = ((process(_ramp(axis))[0] - zero[0]) * std[0] for axis in (1, 0))
    if across.shape != steps.size:  # The size follows the photo's shape, so all of it is kept.
        return steps
    full_width, full_height = _full_length(across), _full_length(down.T)
    if abs(full_width - width) < 2 and abs(full_height - height) < 2:
        return steps
    resize = round(full_height) if abs(full_height - min(steps.size)) >= 2 else min(steps.size)
    return replace(steps, resize=resize, square=full_width < 1.5 * full_height)


def _ramp(axis: int) -> Image.Image:
    """Grey that rises from 0 to 1 along an axis. Dithering keeps its mean exact in 8 bits."""
    shape = _WIDE[::-1]
    level = 255 * (np.indices(shape)[axis] + 0.5) / shape[axis]
    dithered = level + np.random.default_rng(0).random(shape)
    return Image.fromarray(dithered.astype(np.uint8)).convert("RGB")


def _full_length(ramp: Tensor) -> float:
    """Return the length to which a ramp across was resized, from its slope in the crop."""
    rows, columns = (slice(n // 4, n - n // 4) for n in ramp.shape)  # The edge may be padding.
    profile = ramp[rows, columns].double().mean(0)
    places = torch.arange(len(profile)) - (len(profile) - 1) / 2
    return float(places.square().sum() / (places * profile).sum())


def _as_stated(measured: list[float], stated: Any) -> tuple[float, ...]:
    """Prefer the processor's own digits, where they are what was measured."""
    rounded = per_colour([round(value, 6) + 0.0 for value in measured])
    stated_values = per_colour(np.atleast_1d(np.nan if stated is None else stated).tolist())
    return (
        stated_values
        if len(stated_values) == 3 and np.allclose(rounded, stated_values, atol=1e-4)
        else rounded
    )
