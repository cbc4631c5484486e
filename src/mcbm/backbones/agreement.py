"""Checking, on a few real photos, that a backbone is run as its own library runs it."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from PIL import Image
from torch import Tensor
from torch.nn import functional

from mcbm.backbones.backbone import Backbone, trial_batch
from mcbm.backbones.calling import image_encoder, pool, value_at
from mcbm.backbones.hub import Transform
from mcbm.backbones.taps import call
from mcbm.runtime.errors import McbmError

_PIXEL_SLACK = 3  # of 255, on average over blocks of pixels
_BLOCK = 4


@torch.no_grad()
def check_repeatable(backbone: Backbone, photos: Sequence[Image.Image]) -> None:
    pixels = _pixels(backbone, photos)
    first, second = (backbone.encode(pixels)["features"] for _ in range(2))
    if (first - second).norm() > 1e-3 * first.norm():
        raise McbmError(
            "The backbone gives other features each time that it sees the same photo, so no "
            "explanation of it would hold. Turn off what is random in it in eval mode, such as "
            "masking, or dropout that is called with training=True."
        )
    others = trial_batch(backbone.spec.preprocess).to(pixels)
    once, again = (
        backbone.encode(torch.cat([pixels[:1], other[None] * scale]))
        for other, scale in zip(others, (1, 0.2), strict=True)
    )
    if any((again[k][0] - x[0]).norm() > 1e-3 * x[0].norm() for k, x in once.items()):
        raise McbmError(
            "The backbone's answer for a photo depends on the other photos in its batch, so no "
            "explanation of it would hold. The usual cause is batch normalisation with "
            "track_running_stats=False. Give those layers running statistics, as with "
            "torch.optim.swa_utils.update_bn."
        )


@torch.no_grad()
def difference(
    backbone: Backbone, transform: Transform, photos: Sequence[Image.Image]
) -> str | None:
    """Say how our pixels or outputs differ from the library's own, if they do."""
    net, steps, taps = backbone.net, backbone.spec.preprocess, backbone.spec.taps
    pixels = steps.for_network(_pixels(backbone, photos))
    outputs = []
    for photo, ours in zip(photos, pixels, strict=True):
        inputs: Any = transform(photo)
        named = isinstance(inputs, Mapping)
        theirs = (inputs["pixel_values"] if named else inputs).to(backbone.device)
        if taps.convention != "patches":
            if theirs.shape[-2:] != ours.shape[1:]:
                return f"it makes a photo {tuple(theirs.shape[-2:])} pixels, and not {steps.size}"
            if len(theirs[0]) != len(ours):  # The user made a library's model grey.
                return None
            if (gap := 255 * min(steps.std) * _pixel_gap(ours, theirs[0])) > _PIXEL_SLACK:
                return f"its pixels differ by {gap:.0f} of 255 on average"
        if taps.convention == "patches":
            output = image_encoder(net)(**{k: v.to(backbone.device) for k, v in inputs.items()})
        else:
            output = image_encoder(net)(theirs)
        outputs.append(pool(value_at(output, taps.output)))
    expected, features = torch.cat(outputs), pool(call(net, pixels, taps))
    # A crop that lies a pixel further changes the outputs too, but less than another photo does.
    slack = 0.05 * expected.norm() + 0.5 * (expected - expected.mean(0)).norm()
    if (miss := (features - expected).norm()) > slack:
        return f"its outputs differ by {miss / expected.norm():.0%}"
    return None


def check_same(backbone: Backbone, transform: Transform, photos: Sequence[Image.Image]) -> None:
    how = difference(backbone, transform, photos)
    if backbone.spec.taps.convention == "patches" and any(p.width != p.height for p in photos):
        how = "it keeps each photo's shape, and mcbm needs one shape for all"
    if how:
        raise McbmError(
            f"The backbone's own library prepares photos differently: {how}. So the model that is "
            "explained would not be yours. Prepare the photos beforehand, or choose the steps, "
            "as with --preprocess.resize 0, which squeezes the whole photo in."
        )


def _pixels(backbone: Backbone, photos: Sequence[Image.Image]) -> Tensor:
    steps = backbone.spec.preprocess
    return steps.normalise(steps.stack(photos).to(backbone.device)).contiguous()


def _pixel_gap(ours: Tensor, theirs: Tensor) -> float:
    """Libraries round a crop's corner differently, so the best of the shifts by a pixel counts."""
    inner = ours[:, 1:-1, 1:-1]
    height, width = inner.shape[1:]
    shifted = (theirs[:, y : y + height, x : x + width] for y in range(3) for x in range(3))
    blocks = (
        functional.avg_pool2d(shifted_map - inner, _BLOCK, ceil_mode=True)
        for shifted_map in shifted
    )
    return min(float(block.abs().mean()) for block in blocks)
