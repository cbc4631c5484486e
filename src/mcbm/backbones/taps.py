"""Finding, in any network, its features, its linear head and its last spatial layer."""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from mcbm.backbones.calling import Convention, convention_of, main_value, pool, run, value_at
from mcbm.backbones.head_search import FoundHead, Trace, find_head
from mcbm.fields import added
from mcbm.runtime.errors import McbmError, brief, nearest


class ForwardError(McbmError):
    """The network does not take these pixels."""


@dataclass(frozen=True)
class Taps:
    """Module names. Without `layer` or a head, the network's output is the features."""

    layer: str | None = None
    """Its output is the features."""
    head: str | None = None
    """The linear layer from the features to the network's output."""
    spatial: str | None = None
    """Its output is the feature map that saliency is drawn from."""
    channels_last: bool = False
    second_head: str | None = added(None)
    """A linear layer that is averaged with `head`. Its input follows that one's in the features."""
    other_head: str | None = added(None)
    """A head that is not linear in its pooled input, which is the features all the same."""
    output: str | None = added(None)
    """Where the logits are in what the network returns, if they are not its main value."""
    convention: Convention = added("plain")
    order: tuple[int, ...] | None = added(None)
    """The map's cell at each place, row by row, if they do not come in that order."""
    finer_order: tuple[int, ...] | None = added(None)
    """The same for the finer map. If empty, that map is of no use."""
    finer_flipped: bool = added(False)
    """Whether the finer map has its channels at the other end than the last map."""

    def layout(self, role: str) -> tuple[bool, tuple[int, ...] | None]:
        """Return whether the "maps" or the "finer" have their channels last, and their order."""
        if role == "maps":
            return self.channels_last, self.order
        return self.channels_last != self.finer_flipped, self.finer_order

    @property
    def heads(self) -> list[str]:
        """The modules whose inputs are the features."""
        return [name for name in (self.head, self.second_head, self.other_head) if name]


def call(net: nn.Module, pixels: Tensor, taps: Taps) -> Tensor:
    return value_at(run(net, pixels, taps.convention), taps.output)


def has_aspect(height: int, width: int, aspect: float) -> bool:
    """Say whether these can be the sides of a map of a picture with this height to width."""
    return abs(height - width * aspect) < max(1, aspect) + 2 * abs(aspect - 1)


def as_map(
    value: Tensor, aspect: float, channels_last: bool, order: tuple[int, ...] | None = None
) -> Tensor | None:
    """Return a feature map or a token sequence as (N, H, W, channels), without class tokens."""
    if order and (cells := as_map(value, aspect, channels_last)) is not None:
        return cells.flatten(1, 2)[:, list(order)].unflatten(1, cells.shape[1:3])
    if value.ndim == 4:
        return value if channels_last else value.permute(0, 2, 3, 1)
    if value.ndim != 3 or value.shape[1] < 4 or value.shape[2] < 2:
        return None
    height = max(1, int(math.sqrt(value.shape[1] * aspect)))
    width = max(1, round(height / aspect))
    return value[:, -height * width :].unflatten(1, (height, -1))


@contextmanager
def listening(
    modules: Mapping[str, nn.Module], hear: Callable[[str, Any, Any], None]
) -> Iterator[None]:
    """Call `hear(name, input, output)` whenever one of the modules has run."""
    with ExitStack() as stack:
        for name, module in modules.items():

            def hook(_: nn.Module, inputs: Any, output: Any, name: str = name) -> None:
                hear(name, main_value(inputs), main_value(output))

            stack.callback(module.register_forward_hook(hook).remove)
        yield


def named_layers(net: nn.Module, wanted: str | None) -> dict[str, nn.Module]:
    """Return the network's modules by name, among which must be the one that the user `wanted`."""
    modules = {name: module for name, module in net.named_modules() if name}
    if wanted is not None and wanted not in modules:
        raise McbmError(f"The backbone has no layer {wanted!r}.{nearest(wanted, modules)}")
    return modules


@torch.no_grad()
def find_taps(net: nn.Module, pixels: Tensor, layer: str | None, classes: int | None) -> Taps:
    """Watch one forward pass. The number of `classes` tells a head from other last layers."""
    modules, convention = named_layers(net, layer), convention_of(net)
    trace: Trace = []

    def hear(name: str, given: Any, output: Any) -> None:
        if isinstance(output, Tensor) and output.is_floating_point() and output.ndim > 1:
            trace.append((name, given, output.clone() if name == layer else output))

    try:
        with listening(modules, hear):
            output = run(net, pixels, convention)
    except Exception as error:  # The user's own code may raise anything.
        raise ForwardError(
            f"The backbone fails on a batch of shape {tuple(pixels.shape)}: {brief(error)}. If it "
            "needs another size, set --preprocess.size."
        ) from error

    embeds = hasattr(net, "get_image_features")  # Its last linear layer is no head.
    final = FoundHead(None) if embeds else find_head(net, trace, output, len(pixels), classes)
    _check_output(output, final.place, pixels)
    names = [name for name, _, _ in trace]
    if layer is not None and layer not in names:
        raise McbmError(f"The layer {layer!r} gives no features in a forward pass. Pick another.")
    if last := layer or next(iter(final.layers), None):
        trace = trace[: len(names) - names[::-1].index(last) - (layer is None)]
    spatial, channels_last = _find_spatial(trace, len(pixels), pixels.shape[2] / pixels.shape[3])
    if layer is not None and final.features is not None:
        features = pool(trace[-1][2], channels_last)
        same = features.shape == final.features.shape
        if not (same and final.linear and features.allclose(final.features, atol=1e-4)):
            final = FoundHead(final.place)
    head, second = (*final.layers, None, None)[:2] if final.linear else (None, None)
    other = final.layers[0] if final.layers and not final.linear else None
    return Taps(layer, head, spatial, channels_last, second, other, final.place, convention)


def _check_output(output: Any, place: str | None, pixels: Tensor) -> None:
    if place is None and not isinstance(main := main_value(output), Tensor):
        raise McbmError(
            f"The backbone returns a {type(main).__name__}, in which no logits or features were "
            "found. Wrap it in a module that returns them as a tensor."
        )
    if (rows := len(value_at(output, place))) != len(pixels):
        raise ForwardError(
            f"The backbone returns {rows} rows for a batch of shape {tuple(pixels.shape)}, and "
            "must return one a photo. If it needs another size, set --preprocess.size."
        )


@torch.no_grad()
def find_finer(net: nn.Module, pixels: Tensor, taps: Taps, side: int) -> str | None:
    """Return the outermost, last module whose map is two to three times `side` cells high."""
    heights: dict[str, list[int]] = {}
    aspect = pixels.shape[2] / pixels.shape[3]

    def hear(name: str, _: Any, output: Any) -> None:
        usable = isinstance(output, Tensor) and output.ndim > 2 and len(output) == len(pixels)
        feature_map = as_map(output, aspect, taps.layout("finer")[0]) if usable else None
        heights.setdefault(name, []).append(0 if feature_map is None else feature_map.shape[1])

    with listening(named_layers(net, None), hear):
        call(net, pixels, taps)
    fitting = [
        n
        for n, map_height in heights.items()
        if len(map_height) == 1 and 2 * side - 1 <= map_height[0] <= 3 * side
    ]
    return min(reversed(fitting), key=lambda name: name.count("."), default=None)


def _find_spatial(trace: Trace, batch: int, aspect: float) -> tuple[str | None, bool]:
    for name, _, value in reversed(trace):
        # Of (a, b, c), the two sides of a map are the neighbours that have the picture's shape.
        sides = [has_aspect(a, b, aspect) for a, b in pairwise(value.shape[1:])]
        last = sides == [True, False]
        feature_map = as_map(value, aspect, last) if len(value) == batch else None
        if feature_map is not None and feature_map.shape[1] > 1:
            return name, last
    return None, False
