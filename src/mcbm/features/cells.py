"""What regions are made of: each cell of the feature map, with the colours of its pixels."""

import math

import torch
from torch import Tensor
from torch.nn import functional

from mcbm.backbones.preprocess import Preprocess

COLOURS = {
    "black": ((18, 18, 18), (42, 42, 46), (24, 27, 42)),
    "white": ((242, 242, 242), (205, 205, 210), (218, 214, 200)),
    "grey": ((85, 85, 90), (122, 122, 125), (160, 160, 164), (108, 118, 134)),
    "brown": ((72, 54, 40), (115, 85, 60), (102, 90, 74)),
    "buff": ((190, 165, 125), (158, 140, 112), (215, 195, 160)),
    "yellow": ((238, 212, 50), (198, 178, 50), (226, 214, 115)),
    "orange": ((238, 140, 30), (218, 108, 40)),
    "rufous": ((155, 82, 45),),
    "red": ((200, 35, 35), (135, 25, 30), (230, 70, 60)),
    "pink": ((235, 160, 180), (220, 90, 150)),
    "purple": ((125, 65, 160), (170, 140, 205), (80, 40, 100)),
    "blue": ((50, 90, 200), (100, 160, 220), (35, 58, 120), (60, 130, 170)),
    "green": ((60, 140, 60), (40, 85, 45), (130, 180, 80)),
    "olive": ((120, 120, 62),),
}
"""Typical sRGB values of each colour word. Stored models read these, so they must not change."""

_MOST_CELLS = 20  # a side
_SAMPLES = 4  # pixels a side, per cell
_SOFTNESS = 8.0  # in Lab units
_TO_XYZ = ((0.4339, 0.3762, 0.1899), (0.2126, 0.7152, 0.0722), (0.0178, 0.1095, 0.8727))
_TO_LAB = ((0.0, 0.7 * 116, 0.0), (500.0, -500.0, 0.0), (0.0, 200.0, -200.0))  # Light varies more.


def cell_features(encoded: dict[str, Tensor], pixels: Tensor, steps: Preprocess) -> Tensor:
    """Return (N, H, W, channels): the last map, any finer one, then each colour's share."""
    maps = [
        encoded[name].float().permute(0, 3, 1, 2) for name in ("maps", "finer") if name in encoded
    ]
    if (step := math.ceil(max(maps[-1].shape[2:]) / _MOST_CELLS)) > 1:
        maps[-1] = functional.avg_pool2d(maps[-1], step, ceil_mode=True)
    height, width = maps[-1].shape[2:]
    if len(maps) > 1:
        maps[0] = functional.interpolate(maps[0], (height, width), mode="bilinear")
    small = functional.interpolate(
        pixels.float(), (_SAMPLES * height, _SAMPLES * width), mode="bilinear"
    ).permute(0, 2, 3, 1)
    shares = colour_shares(small * small.new_tensor(steps.std) + small.new_tensor(steps.mean))
    colours = functional.avg_pool2d(shares.permute(0, 3, 1, 2), _SAMPLES)
    return torch.cat([*maps, colours], dim=1).permute(0, 2, 3, 1)


def colour_shares(rgb: Tensor) -> Tensor:
    """Share out pixels (..., 3), from 0 to 1, among the colour words by their distance in Lab."""
    swatches = _lab(
        rgb.new_tensor([swatch for swatches in COLOURS.values() for swatch in swatches]) / 255
    )
    words = [
        [float(word == other) for other in COLOURS]
        for word, swatches in COLOURS.items()
        for _ in swatches
    ]
    nearness = _lab(rgb.clamp(0, 1)) @ swatches.T - swatches.square().sum(1) / 2
    return (nearness / _SOFTNESS**2).softmax(-1) @ rgb.new_tensor(words)


def _lab(rgb: Tensor) -> Tensor:
    linear = torch.where(rgb > 0.04045, ((rgb + 0.055) / 1.055) ** 2.4, rgb / 12.92)
    xyz = linear @ rgb.new_tensor(_TO_XYZ).T
    curved = torch.where(xyz > 0.008856, xyz.clamp_min(1e-6) ** (1 / 3), 7.787 * xyz + 16 / 116)
    return curved @ rgb.new_tensor(_TO_LAB).T
