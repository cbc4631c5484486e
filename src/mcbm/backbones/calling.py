"""Calling any network on a batch of pixels, and finding the tensors in what it returns."""

import dataclasses
from collections.abc import Mapping
from typing import Any, Literal

import torch
from torch import Tensor, nn

Convention = Literal["plain", "patches", "unmasked"]

_OUTPUT_NAMES = ("logits", "image_embeds", "pooler_output", "last_hidden_state")


def convention_of(net: nn.Module) -> Convention:
    kind = getattr(getattr(net, "config", None), "model_type", None)
    if kind in ("siglip2", "siglip2_vision_model"):  # NaFlex; the other SigLIP 2s are "siglip".
        return "patches"
    return "unmasked" if kind == "vit_mae" else "plain"


def image_encoder(net: nn.Module) -> Any:
    return getattr(net, "get_image_features", net)


def run(net: Any, pixels: Tensor, convention: Convention) -> Any:
    if convention == "plain":
        return image_encoder(net)(pixels)
    side = getattr(net.config, "vision_config", net.config).patch_size
    rows, columns = (length // side for length in pixels.shape[2:])
    flat = pixels.new_ones(pixels.shape[0], rows * columns, dtype=torch.long)
    if convention == "unmasked":  # ViT-MAE drops patches, and orders them by random noise.
        net.config.mask_ratio = 0.0
        return net(pixels, noise=flat.cumsum(1))
    patches = pixels.unflatten(3, (columns, side)).unflatten(2, (rows, side))
    return image_encoder(net)(
        pixel_values=patches.permute(0, 2, 4, 3, 5, 1).flatten(3).flatten(1, 2),
        pixel_attention_mask=flat,
        spatial_shapes=flat[:, :1] * flat.new_tensor([rows, columns]),
    )


def main_value(output: Any) -> Any:
    """Return the value under a usual name, or else the first."""
    if isinstance(output, Mapping):
        named = (output[name] for name in _OUTPUT_NAMES if output.get(name) is not None)
        return next(named, next(iter(output.values()), None))
    return output[0] if isinstance(output, tuple | list) and output else output


def tensors_in(output: Any, place: str = "") -> dict[str, Tensor]:
    """Return the float tensors in nested tuples, dicts and dataclasses, by places such as "[1]"."""
    if isinstance(output, Tensor):
        return {place: output} if output.is_floating_point() else {}
    if dataclasses.is_dataclass(output) and not isinstance(output, Mapping):
        output = {field.name: getattr(output, field.name) for field in dataclasses.fields(output)}
    items = dict(enumerate(output)) if isinstance(output, tuple | list) else output
    return {
        inner: tensor
        for name, item in (items.items() if isinstance(items, Mapping) else ())
        for inner, tensor in tensors_in(item, f"{place}[{name!r}]").items()
    }


def value_at(output: Any, place: str | None) -> Tensor:
    """Return one of `tensors_in`, or the main value. A squeezed logit gets its axis back."""
    value = main_value(output) if place is None else tensors_in(output)[place]
    return value.reshape(-1, 1) if value.ndim < 2 else value


def pool(value: Tensor, channels_last: bool = False) -> Tensor:
    if value.ndim == 4:
        return value.mean((1, 2) if channels_last and value.shape[-1] > 1 else (2, 3))
    return value.mean(1) if value.ndim == 3 and value.shape[2] > 1 else value.flatten(1)
