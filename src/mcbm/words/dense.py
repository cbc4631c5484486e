"""An image-text model's embedding of a part of a photo, without a further pass."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from mcbm import maths
from mcbm.backbones.preprocess import Preprocess
from mcbm.data.photos import Photos
from mcbm.discovery.saliency import Saliency
from mcbm.features.cells import COLOURS
from mcbm.store.cache import scratch
from mcbm.words.clip import Clip


def region_embeddings(
    clip: Clip, photos: Photos, masks: Tensor, view: Preprocess, training: Photos
) -> Tensor:
    """Return unit embeddings (N, R, D) inside masks (N, R, H, W), which lie over `view`'s crop."""
    if "maps" not in clip.backbone.shapes:
        return clip.photos(photos)[:, None].expand(-1, masks.shape[1], -1)
    weight, bias = _token_projection(clip, training)
    cells, clip_steps = clip.extract(photos, "cells"), clip.backbone.spec.preprocess
    out = scratch(len(photos), masks.shape[1], len(bias))
    for rows in maths.chunks(len(photos), 64):
        sizes = [photos.open(row).size for row in range(len(photos))[rows]]
        source, target = (
            torch.tensor([steps.box(size) for size in sizes]) for steps in (view, clip_steps)
        )
        weights = _moved(masks[rows], source, target, cells.shape[1:3]).flatten(2)
        weights /= weights.sum(2, keepdim=True).clamp_min(1e-9)
        tokens = weights @ cells[rows].flatten(1, 2)[..., : weight.shape[1]]
        out[rows] = functional.normalize(functional.linear(tokens, weight, bias), dim=2)
    return out


def _moved(masks: Tensor, source: Tensor, target: Tensor, shape: tuple[int, ...]) -> Tensor:
    """Resample masks from one box of each photo to another. Boxes are (N, 4), as fractions."""
    steps = ((torch.arange(2 * n) + 0.5) / (2 * n) for n in reversed(shape))
    points = torch.stack(torch.meshgrid(*steps, indexing="xy"), dim=2)
    source, target = source[:, None, None], target[:, None, None]
    points = torch.lerp(target[..., :2], target[..., 2:], points)
    grid = 2 * (points - source[..., :2]) / (source[..., 2:] - source[..., :2]) - 1
    return functional.avg_pool2d(functional.grid_sample(masks, grid, align_corners=False), 2)


@torch.no_grad()
def _token_projection(clip: Clip, training: Photos) -> tuple[Tensor, Tensor]:
    """Return the weight and the bias that carry an average of tokens into the embedding space."""
    net: Any = clip.backbone.net
    if attention := getattr(getattr(net.vision_model, "head", None), "attention", None):
        # SigLIP pools by attention. A mask takes the place of the attention's weights.
        weight, bias = attention.in_proj_weight.chunk(3)[2], attention.in_proj_bias.chunk(3)[2]
        return (attention.out_proj.weight @ weight).cpu(), attention.out_proj(bias).cpu()
    # A model that pools by a class token gets a regression from the mean token.
    tokens = clip.extract(training, "cells")[..., : -len(COLOURS)].mean((1, 2))
    fitted = Saliency.fit(tokens, clip.photos(training))
    return fitted.lift.T, fitted.centre - tokens.mean(0) @ fitted.lift
