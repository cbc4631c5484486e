"""Putting a user's weights into a network, whose head they may have changed."""

from typing import Any

from torch import Tensor, nn

from mcbm.backbones.checkpoints import State, unwrapped
from mcbm.errors import some
from mcbm.runtime.errors import McbmError, brief


def apply_weights(net: nn.Module, state: State, origin: object) -> None:
    """Load `state`. Heads are added, resized or removed to fit it, and the input may be grey."""
    state = unwrapped(state, net.state_dict().keys(), origin)
    _refit_layers(net, state)
    try:
        outcome = net.load_state_dict(state, strict=False)
    except RuntimeError as error:
        raise mismatch(origin, brief(error)) from error
    if outcome.missing_keys:
        raise mismatch(origin, f"it lacks {some(outcome.missing_keys, 3)}")
    if outcome.unexpected_keys:
        raise mismatch(origin, f"it also has {some(outcome.unexpected_keys, 3)}")


def _refit_layers(net: nn.Module, state: State) -> None:
    modules = {name: module for name, module in net.named_modules() if name}
    layers: dict[str, Any] = {
        name: module
        for name, module in modules.items()
        if isinstance(module, nn.Linear | nn.Conv2d)
    }
    names = [name for name in layers if isinstance(layers[name], nn.Linear)] or list(layers)
    # Distilled and auxiliary heads are as wide as the last one.
    widths = {len(layers[name].weight) for name in (*names[-1:], *list(layers)[-1:])}
    for name, module in modules.items():
        weight, biased = state.get(f"{name}.weight"), f"{name}.bias" in state
        if weight is None:
            headless = bool(names) and not any(k.startswith(f"{names[-1]}.") for k in state)
            last = headless and name in names[-2:] and isinstance(module, nn.Linear)
            if last and len(layers[name].weight) == len(layers[names[-1]].weight):
                net.set_submodule(name, nn.Identity())
        elif isinstance(module, nn.Identity) and weight.shape[2:] in ((), (1, 1)):
            if weight.ndim > 1:  # The library's model ships without a head.
                net.set_submodule(name, _layer_for(weight, biased))
        elif name in layers and weight.shape != (built_shape := layers[name].weight.shape):
            head = weight.shape[1:] == built_shape[1:] and built_shape[0] in widths
            grey = name == next(iter(layers)) and weight.shape == (
                built_shape[0],
                1,
                *built_shape[2:],
            )
            if head or (grey and type(module) is nn.Conv2d):
                net.set_submodule(name, _layer_for(weight, biased, module))


def _layer_for(weight: Tensor, bias: bool, like: Any = None) -> nn.Module:
    outputs, inputs, *kernel = weight.shape
    if not kernel:
        return nn.Linear(inputs, outputs, bias)
    steps = {name: getattr(like, name) for name in ("stride", "padding", "dilation") if like}
    return nn.Conv2d(inputs, outputs, (kernel[0], kernel[1]), bias=bias, **steps)


def mismatch(origin: object, detail: str) -> McbmError:
    return McbmError(
        f"The weights in {origin} do not fit the backbone: {detail}. Give the architecture that "
        "they were trained with; your own is --backbone package.module:factory."
    )
