"""Photos that are given as NumPy arrays or tensors."""

import numpy as np
import torch
from PIL import Image

from mcbm.runtime.errors import McbmError

Array = np.ndarray | torch.Tensor


def to_image(array: Array) -> Image.Image:
    """Read (H, W), (H, W, channels) or (channels, H, W), in grey, RGB or RGBA."""
    transformed = isinstance(array, torch.Tensor) and array.is_floating_point()
    if not transformed:
        values = array.cpu().numpy() if isinstance(array, torch.Tensor) else array
        transformed = values.dtype.kind == "f" and not 0 <= values.min() <= values.max() <= 1
    if transformed:
        raise McbmError(
            "These photos are already transformed to floats, and mcbm needs them as they were "
            "taken: it resizes and normalises them itself, and shows them. Pass PIL images, paths "
            "or uint8 arrays; build a data set without its transform. If your model's steps are "
            'not the usual ones, give them to `fit`, as preprocess={"size": ..., "mean": ..., '
            '"std": ...}.'
        )
    if values.ndim == 3 and values.shape[0] in (1, 3, 4) and values.shape[2] not in (1, 3, 4):
        values = values.transpose(1, 2, 0)
    if values.ndim == 3 and values.shape[2] == 1:
        values = values[..., 0]
    if not values.size or values.ndim < 2 or values.shape[2:] not in ((), (3,), (4,)):
        raise McbmError(
            f"An array of shape {tuple(array.shape)} is no photo. Give (height, width) or "
            "(height, width, 3)."
        )
    if values.dtype.kind in "fb":
        values = np.rint(values * 255.0)
    elif values.dtype == np.uint16 and values.ndim == 2:
        return Image.fromarray(values)
    elif values.min() < 0 or values.max() > 255:
        raise McbmError(
            f"A photo's array has {values.dtype} values outside 0 to 255. Give uint8; grey may "
            "also be uint16."
        )
    return Image.fromarray(values.astype(np.uint8))
