"""Whether two photos share their fine detail, once one is laid over the other.

Products off one line share their outline and their large features. Only copies share the grain.
"""

from functools import reduce

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn import functional

SIDE = 160  # pixels
_SEARCH = (20, 20, 40, 40, 40, 80, 80, 80)  # the side at each step of the alignment
_TILE, _EDGE = 32, 16


def grey(photo: Image.Image) -> np.ndarray:
    return np.asarray(photo.convert("L").resize((SIDE, SIDE), Image.Resampling.LANCZOS))


def shared_detail(first: Tensor, second: Tensor, start: Tensor) -> Tensor:
    """Return each pair's correlation in a typical tile, for two stacks of `grey` pictures.

    `start` has affine maps (pairs, 2, 3) that roughly lay the second over the first.
    """
    first, second = (
        functional.layer_norm(stack[:, None].float(), (SIDE, SIDE)) for stack in (first, second)
    )
    moved = _warped(second, _alignment(first, second, start), "bicubic")
    a, b = (_detail(x)[..., _EDGE:-_EDGE, _EDGE:-_EDGE] for x in (first, moved))
    product, *squares = (functional.avg_pool2d(x, _TILE).flatten(1) for x in (a * b, a * a, b * b))
    flat = squares[0] + squares[1] < 0.05  # A blank tile says nothing.
    correlations = product / (squares[0] * squares[1]).sqrt().clamp_min(1e-6)
    return correlations.masked_fill(flat, torch.nan).nanmedian(1).values.nan_to_num(0)


def _blurred(x: Tensor, side: int) -> Tensor:
    """Sums of shifted views are several times as fast as `avg_pool2d` on one channel."""
    length, x = x.shape[2], functional.pad(x, (side // 2,) * 4, "replicate")
    for axis in (2, 3):
        first, *others = (x.narrow(axis, k, length) for k in range(side))
        x = reduce(Tensor.add_, others, first.clone())
    return x / side**2


def _warped(x: Tensor, affine: Tensor, mode: str = "bilinear") -> Tensor:
    grid = functional.affine_grid(affine, list(x.shape), align_corners=False)
    return functional.grid_sample(x, grid, mode, "border", align_corners=False)


def _alignment(first: Tensor, second: Tensor, affine: Tensor) -> Tensor:
    """Refine the maps that lay the second pictures over the first (Lucas and Kanade)."""
    pyramid = {
        side: [_blurred(functional.avg_pool2d(x, SIDE // side), 3) for x in (first, second)]
        for side in set(_SEARCH)
    }
    for side in _SEARCH:
        a, b = pyramid[side]
        moved, at = _warped(b, affine), (torch.arange(side) * 2 + 1) / side - 1
        down, across = (slope[:, 0] * side / 2 for slope in torch.gradient(moved, dim=(2, 3)))
        terms = torch.stack(
            [at.expand(side, -1), at[:, None].expand(-1, side), torch.ones(side, side)]
        )
        slopes = torch.cat(
            [across[:, None] * terms, down[:, None] * terms, moved, moved * 0 + 1], 1
        )
        inner = slice(side // 10, -(side // 10))  # The edges are where a crop has lost something.
        slopes, error = (x[..., inner, inner].flatten(2) for x in (slopes, a - moved))
        step = torch.linalg.solve(slopes @ slopes.mT + 0.1 * torch.eye(8), slopes @ error.mT)
        affine = affine + affine[..., :2] @ step[:, :6].view(-1, 2, 3).clamp(-0.05, 0.05)
    return affine


def _detail(x: Tensor) -> Tensor:
    """Keep the grain: no shading, no straight lines, and no more of an edge than of a speck."""
    x = _blurred(x, 3) - _blurred(x, 7)
    for axis in (2, 3):  # NumPy sorts several times as fast as torch finds a median.
        x -= torch.from_numpy(np.sort(x.numpy(), axis).take([(SIDE - 1) // 2], axis))
    return x / (_blurred(x * x, 7).sqrt() + 0.004)
