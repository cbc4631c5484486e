"""Reading a user's weights without running their code."""

from collections.abc import Mapping
from pathlib import Path

import safetensors.torch
import torch
from torch import nn

from mcbm.errors import McbmError, brief, some

State = dict[str, torch.Tensor]


def read_weights(path: Path) -> State:
    if not path.is_file():
        raise McbmError(f"The weights file {path} does not exist. Check --weights.")
    try:
        if path.suffix == ".safetensors":
            return safetensors.torch.load_file(path)
        state = torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:  # Unpickling a damaged file raises almost any type.
        raise McbmError(
            f"{path} is damaged, or holds more than weights ({type(error).__name__}). Whole "
            "pickled models are refused, because they can run code: save model.state_dict()."
        ) from error
    for wrapper in ("state_dict", "model_state_dict", "model"):
        if isinstance(state, Mapping) and isinstance(state.get(wrapper), Mapping):
            state = state[wrapper]
    if not isinstance(state, Mapping) or not all(map(torch.is_tensor, state.values())):
        raise McbmError(f"{path} is not a state dict. Save it with model.state_dict().")
    return dict(state)


def apply_weights(net: nn.Module, state: State, origin: object) -> None:
    """Load `state`. The head is resized to fit it, or removed if it has none."""
    own = net.state_dict()
    for prefix in ("module.", "_orig_mod.", "model."):
        if own.keys().isdisjoint(state):
            state = {name.removeprefix(prefix): value for name, value in state.items()}
    linear = [(name, m) for name, m in net.named_modules() if name and isinstance(m, nn.Linear)]
    for name, head in linear[-1:]:
        weight = state.get(f"{name}.weight")
        if weight is None:
            net.set_submodule(name, nn.Identity())
        elif len(weight) != head.out_features:
            net.set_submodule(name, nn.Linear(head.in_features, len(weight), head.bias is not None))
    try:
        outcome = net.load_state_dict(state, strict=False)
    except RuntimeError as error:
        raise mismatch(origin, brief(error)) from error
    if outcome.missing_keys:
        raise mismatch(origin, f"it lacks {some(outcome.missing_keys, 3)}")
    if outcome.unexpected_keys:
        raise mismatch(origin, f"it also has {some(outcome.unexpected_keys, 3)}")


def mismatch(origin: object, detail: str) -> McbmError:
    return McbmError(
        f"The weights in {origin} do not fit the backbone: {detail}. Give the architecture that "
        "they were trained with; your own is --backbone package.module:factory."
    )
