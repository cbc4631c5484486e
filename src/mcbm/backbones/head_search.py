"""Finding a network's logits among its outputs, and the layers that made them."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from mcbm.backbones.calling import main_value, pool, tensors_in, value_at
from mcbm.backbones.doubts import doubt
from mcbm.errors import some

Trace = list[tuple[str, Any, Tensor]]
"""Each module's name, input and output, in the order in which they ended."""


class FoundHead(NamedTuple):
    place: str | None
    """Of the logits in the network's output; None if they are its main value."""
    layers: tuple[str, ...] = ()
    """One, or two whose outputs are averaged, as in a distilled model."""
    linear: bool = False
    """Whether the logits follow from the layers' pooled inputs by the layers' weights alone."""
    features: Tensor | None = None
    """Those inputs."""


def find_head(
    net: nn.Module, trace: Trace, output: Any, batch: int, classes: int | None
) -> FoundHead:
    """Of several heads, take the one with a logit for each of the data's `classes`."""
    main = main_value(output)
    fitting = {classes, 1 if classes == 2 else None}
    by_output: dict[str | None, tuple[FoundHead, Tensor]] = {}
    for output_name, tensor in tensors_in(output).items():
        place = None if tensor is main else output_name
        if place is not None and (tensor.ndim > 2 or tensor.shape[:1] != (batch,)):
            continue
        logits = pool(value_at(output, place))
        meant = (
            logits.shape[1] in {*fitting, getattr(net, "num_classes", None)}
            or "logit" in output_name
        )
        head = _linear(net, trace, logits) or (_other(net, trace, logits) if meant else None)
        if head:
            by_output[place] = head._replace(place=place), logits
    # An embedding that is returned beside the logits often ends in a linear layer too.
    inputs = [head.features for head, _ in by_output.values()]
    last = [
        candidate
        for candidate in by_output.values()
        if not any(_close(candidate[1], x) for x in inputs)
    ]
    heads = [head for head, logits in last if logits.shape[1] in fitting]
    heads.sort(key=lambda head: head.place is not None)
    # A distilled model returns its two halves beside their mean.
    if any(not set(head.layers) <= set(heads[0].layers) for head in heads):
        doubt(
            "The backbone has several outputs with a value for each class, from "
            f"{some(repr(head.layers[0]) for head in heads)}. Wrap it to return only the "
            "one that decides."
        )
    others = sorted((head for head, _ in last), key=lambda head: head.place is not None)
    return next(iter(heads or others), FoundHead(None))


def _close(a: Tensor, b: Tensor | None) -> bool:
    slack = 1e-3 if a.is_cpu else 1e-2  # A GPU's convolutions may round to 10 bits.
    return b is not None and a.shape == b.shape and bool((a - b).norm() <= slack * a.norm())


def _linear(net: nn.Module, trace: Trace, output: Tensor) -> FoundHead | None:
    def gives_output(logits: Tensor) -> bool:
        forms = (logits, logits.softmax(1), logits.log_softmax(1), logits.sigmoid())
        return any(_close(output, form) for form in forms)

    layers = []
    for name, given, _ in reversed(trace):
        module = net.get_submodule(name)
        if isinstance(module, nn.Linear | nn.Conv2d) and isinstance(given, Tensor):
            features, weight = pool(given), module.weight.flatten(1)
            if weight.shape == (output.shape[1], features.shape[1]):
                logits = functional.linear(features, weight, module.bias)
                if logits.shape == output.shape and gives_output(logits):
                    return FoundHead(None, (name,), True, features)
                layers.append((name, features, logits))
    if len(layers) > 1:
        (second, later, b), (first, earlier, a) = layers[:2]
        if first != second and a.shape == b.shape and gives_output((a + b) / 2):
            return FoundHead(None, (first, second), True, torch.cat([earlier, later], dim=1))
    return None


def _other(net: nn.Module, trace: Trace, output: Tensor) -> FoundHead | None:
    """Find a head with more to it: a cosine, a temperature, a ReLU or a maximum over the map."""
    for name, given, produced in reversed(trace):
        module = net.get_submodule(name)
        weights = list(module.parameters(recurse=False))
        if not weights or isinstance(module, nn.BatchNorm1d):
            continue
        # More than three values: the features of a one-layer network are not its pixels.
        deep = isinstance(given, Tensor) and given.ndim > 1 and pool(given).shape[1] > 3
        if deep and any(w.ndim > 1 for w in weights) and pool(produced).shape == output.shape:
            return FoundHead(None, (name,), False, pool(given))
        break
    return None
