"""Pasting a mark into a photo, and covering it. Photos are crops, as bytes (H, W, 3)."""

from typing import NamedTuple

import numpy as np
import torch
from scipy import ndimage
from torch import Tensor

from mcbm.backbones.batches import batch_size, decode_batch
from mcbm.concepts.mark import Box, Mark
from mcbm.features.extract import channel_of, encode_batch
from mcbm.features.feature_set import FeatureSet
from mcbm.runtime.errors import McbmError

_PASTE_MARGIN, _COVER_MARGIN = 0.015, 0.035  # of the crop's side
_FEWEST = 3


class Patch(NamedTuple):
    row: int
    crop: Tensor
    mask: Tensor


def patches_of(mark: Mark, seen: FeatureSet, part: slice = slice(None)) -> list[Patch]:
    """Return some of the mark's places, as this backbone sees them."""
    data, steps = seen.dataset, seen.extractor().backbone.spec.preprocess
    row_of = {digest: row for row, digest in enumerate(data.photos.digests)}
    places, patches = [place for place in mark.places if place.digest in row_of], []
    if mark.label not in data.classes or len(places) < _FEWEST:
        raise McbmError("The photos that showed this mark are no longer training photos.")
    for place in places[part]:
        photo = data.photos.open(row := row_of[place.digest])
        if (mask := place.mask(steps.box(photo.size), steps.size)).any():
            patches.append(Patch(row, steps.stack([photo])[0], mask))
    if not patches:
        raise McbmError("The mark lies outside the part of the photos that this backbone sees.")
    return patches


def crops_of(features: FeatureSet, rows: Tensor) -> Tensor:
    return decode_batch(features.extractor().backbone, features.dataset.photos.take(rows.tolist()))


def encode(features: FeatureSet, crops: Tensor) -> tuple[Tensor, Tensor | None]:
    """Return rows like `features.vectors`, and the network's own outputs if it has such."""
    backbone, regions = features.extractor().fast, features.regions
    channels = ["features", *([channel_of(regions)] if regions else [])]
    extra = ["outputs"] * ("outputs" in features.extractor().backbone.shapes)
    parts = [
        encode_batch(backbone, batch, channels + extra, regions)
        for batch in crops.split(batch_size(backbone.device))
    ]
    rows = torch.cat([torch.cat([part[c].flatten(1) for c in channels], dim=1) for part in parts])
    return rows, torch.cat([part["outputs"] for part in parts]) if extra else None


def _opacity(mask: Tensor, margin: float) -> Tensor:
    """1 on the mask and its margin, and fading beyond, so that a patch has no edge of its own."""
    if not mask.any():
        return torch.zeros(*mask.shape, 1)
    distance = ndimage.distance_transform_edt(~mask.numpy()) / min(mask.shape)
    return torch.from_numpy(1 - (distance - margin) / 0.025).float().clamp(0, 1)[..., None]


def paste(target: Tensor, source: Tensor, mask: Tensor) -> Tensor:
    return target.float().lerp(source.float(), _opacity(mask, _PASTE_MARGIN)).round().byte()


def cover(crop: Tensor, mask: Tensor) -> Tensor:
    """Fill the mask from its surroundings: mirrored inward near the rim, and smooth deeper in."""
    opacity = _opacity(mask, _COVER_MARGIN)
    hole, pixels = (opacity[..., 0] == 1).numpy(), crop.float().numpy()
    if hole.all():
        return crop.float().mean((0, 1)).round().byte().expand_as(crop)
    _, rim = ndimage.distance_transform_edt(hole, return_indices=True)
    y, x = np.clip(2 * rim - np.indices(hole.shape), 0, np.array(hole.shape)[:, None, None] - 1)
    smooth = ndimage.gaussian_filter(pixels[*rim], (4, 4, 0))
    filling = np.where(hole[y, x, None], smooth, pixels[y, x])
    return crop.float().lerp(torch.from_numpy(filling), opacity).round().byte()


def elsewhere(mask: Tensor) -> Tensor:
    """Return the mask's mirror image that overlaps it least, without the overlap."""
    mirrored = min((mask.flip(axes) for axes in ([0, 1], [0], [1])), key=lambda m: (m & mask).sum())
    return mirrored & ~mask


def box_of(mask: Tensor) -> Box:
    """As fractions of the crop."""
    (top, left), (bottom, right) = (edge.tolist() for edge in mask.nonzero().aminmax(dim=0))
    height, width = mask.shape
    return left / width, top / height, (right + 1) / width, (bottom + 1) / height
