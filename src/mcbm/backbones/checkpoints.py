"""Reading the weights out of a checkpoint, as training code saves them, without running code."""

import re
from collections import Counter
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

from mcbm.backbones import formats, inert
from mcbm.backbones.doubts import doubt
from mcbm.errors import some
from mcbm.runtime.errors import McbmError

State = dict[str, torch.Tensor]

_WRAPPERS = ("state_dict", "model_state_dict", "model_state", "model", "net", "network", "weights")
_TRAINING_ONLY = re.compile(r"[^.]*(criteri|loss|metric|class_weight|pos_weight|n_averaged)")
_AVERAGED = re.compile(r"(^|[._])(ema|swa|teacher)", re.IGNORECASE)


def read_weights(path: Path) -> State:
    if not path.is_file():
        raise McbmError(f"The weights file {path} does not exist. Check --weights.")
    if path.suffix.lower() == ".onnx":
        raise McbmError(f"{path} is a whole model. Give it as --backbone, without --weights.")
    formats.refuse_file(path)
    refusal = (
        "Whole pickled models are refused, because they can run code: save model.state_dict()."
    )
    try:
        if path.suffix == ".safetensors":
            return safetensors.torch.load_file(path)
        content = inert.read(path)
    except Exception as error:  # Unpickling a damaged file raises almost any type.
        raise McbmError(
            f"{path} is damaged, or holds more than weights ({type(error).__name__}). {refusal}"
        ) from error
    states = _states_in(content)
    if len(states) > 1:
        raise McbmError(
            f"{path} holds several models: {some(states)}. Save one state_dict() alone."
        )
    if not states:
        raise McbmError(f"{path} is not a state dict. {refusal}")
    return next(iter(states.values()))


def _states_in(content: Any, place: str = "") -> dict[str, State]:
    """Return the state dicts that could be the model's, by their place in a checkpoint."""
    if not isinstance(content, Mapping):
        return {}
    for name in _WRAPPERS:
        if states := _states_in(content.get(name), name):
            return states
    tensors = {k: v for k, v in content.items() if isinstance(k, str) and torch.is_tensor(v)}
    if tensors and (len(tensors) == len(content) or any("." in name for name in tensors)):
        return {place: tensors}
    states = {
        state_name: state
        for name, inner in content.items()
        if not re.match(r"opt|sched|lr_|callback|loops|rng", str(name))
        for state_name, state in _states_in(inner, str(name)).items()
        if any(value.ndim > 1 for value in state.values())
    }
    return {
        state_name: state
        for state_name, state in states.items()
        if not _AVERAGED.search(state_name)
    } or states


def unwrapped(state: State, expected: Collection[str], origin: object) -> State:
    """Return the weights of a network that has the `expected` names, without wrappers' prefixes.

    A layer outside the network stays in, to be reported: it is likely to be the user's head.
    """
    compiled = "" if any("_orig_mod." in name for name in expected) else "_orig_mod."
    state = {name.replace(compiled, ""): value for name, value in state.items()}
    hits = Counter(
        name[:start]
        for name in state
        for start in (0, *(dot.end() for dot in re.finditer(r"\.", name)))
        if name[start:] in expected
    )
    best = [prefix for prefix, count in hits.items() if count == max(hits.values())] or [""]
    outermost = [a for a in best if not any(a != b and a.startswith(b) for b in best)]
    prefix, *rivals = [a for a in outermost if not _AVERAGED.search(a)] or outermost
    if rivals:
        raise McbmError(
            f"{origin} holds the network more than once: {some([prefix, *rivals])} Save one "
            "state_dict() alone."
        )
    kept, left_out = {}, []
    for name, value in state.items():
        inner = name.removeprefix(prefix)
        if name.startswith(prefix) and inner in expected:
            kept[inner] = value
        elif _TRAINING_ONLY.match(inner) or name.startswith(tuple(set(outermost) - {prefix})):
            continue
        elif name.startswith(prefix):
            kept[inner] = value
        elif value.squeeze().ndim > 1 or name.endswith(".weight"):
            kept[f"the outer {name}"] = value  # It must not pass for a layer of the same name.
        else:
            left_out.append(name)
    if left_out:
        doubt(
            f"{origin} also holds {some(left_out)}, outside the network. If your code changes the "
            "pixels or the logits with them, give that code as --backbone "
            "package.module:factory. If it does not, remove them from the file."
        )
    return kept
