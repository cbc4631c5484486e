"""Building a network from the name that a user gives."""

import importlib
import re
import sys
from pathlib import Path
from typing import Any

from torch import nn

from mcbm.backbones import hub, preprocess
from mcbm.backbones.backbone import Spec
from mcbm.backbones.weights import State, apply_weights
from mcbm.errors import McbmError, brief, missing_extra, nearest

_FORMS = "a hub id, a folder, timm:NAME, torchvision:NAME, pytorchcv:NAME or package.module:factory"


def build(source: str, state: State | None) -> tuple[nn.Module, Spec]:
    """Return the network, with `state` or else its published weights."""
    library, name = _identify(source)
    with hub.fetching(source):
        if library == "hub" and "architecture" not in (config := hub.read_config(name)):
            net = hub.transformers_net(name, state)
            return net, hub.transformers_spec(name, net)
        if library == "hub":
            prefix = "local-dir" if Path(name).is_dir() else "hf-hub"
            net, spec = _timm(f"{prefix}:{name}", state is None, config.get("model_args", {}))
        elif library == "timm":
            net, spec = _timm(name, state is None, {})
        elif library == "torchvision":
            net, spec = _torchvision(name, state is None)
        elif library == "pytorchcv":
            net = _pytorchcv(name, state is None)
            side = getattr(net, "in_size", (224, 224))
            spec = Spec("pytorchcv", name, preprocess.Preprocess(side, round(side[0] / 0.875)))
        else:
            net = call_factory(name)
            spec = own_spec(net, name)
    if state is not None:
        apply_weights(net, state, "--weights")
    return net, spec


def rebuild(spec: Spec) -> nn.Module:
    """Return a library's architecture without weights. No code outside that library runs."""
    if not re.fullmatch(r"\w+", spec.architecture):
        raise McbmError(f"{spec.architecture!r} is not the name of an architecture.")
    if spec.library == "timm":
        import timm

        return timm.create_model(
            spec.architecture, pretrained=False, checkpoint_path=None, **spec.arguments
        )
    if spec.library == "torchvision":
        import torchvision

        return torchvision.models.get_model(spec.architecture, weights=None, **spec.arguments)
    return _pytorchcv(spec.architecture, pretrained=False)


def own_spec(net: nn.Module, factory: str | None = None) -> Spec:
    """Describe a user's own network. One built with timm or transformers knows its input."""
    steps = preprocess.from_timm(getattr(net, "pretrained_cfg", {"interpolation": "bilinear"}))
    if origin := getattr(net, "name_or_path", None):
        with hub.fetching(origin):
            steps = hub.transformers_spec(origin, net).preprocess
    return Spec("factory" if factory else "module", factory or type(net).__name__, steps)


def call_factory(name: str) -> nn.Module:
    module, _, attribute = name.rpartition(":")
    sys.path.insert(0, str(Path.cwd()))
    try:
        net = getattr(importlib.import_module(module), attribute)()
    except Exception as error:  # The user's own code may raise anything.
        raise McbmError(
            f"The backbone {name} could not be built: {brief(error)}. It must name a function "
            "without arguments, in a module that can be imported from the current folder."
        ) from error
    finally:
        sys.path.remove(str(Path.cwd()))
    if not isinstance(net, nn.Module):
        raise McbmError(f"{name} returned a {type(net).__name__}, not a torch.nn.Module.")
    return net


def _identify(source: str) -> tuple[str, str]:
    if Path(source).is_dir():
        return "hub", source
    if Path(source).is_file():
        raise McbmError(f"{source} is a file. Give it as --weights, with its --backbone.")
    if match := re.fullmatch(r"(timm(?=:)|torchvision|pytorchcv)[:/](.+)", source):
        return match[1], match[2]
    if re.fullmatch(r"[\w.]+:\w+", source):
        return "factory", source
    if re.fullmatch(r"[\w-][\w.-]*/[\w.-]+", source):
        return "hub", source
    import timm
    import torchvision

    if source.partition(".")[0] in timm.list_models() and "." in source:
        return "timm", source
    if source in torchvision.models.list_models(torchvision.models):
        return "torchvision", source
    if timm.is_model(source):
        return "timm", source
    if re.search(r"_(cub|cifar10|cifar100|svhn)$", source):
        return "pytorchcv", source
    raise McbmError(
        f"Unknown backbone {source!r}.{nearest(source, timm.list_models())} Give {_FORMS}."
    )


def _timm(name: str, pretrained: bool, arguments: dict[str, Any]) -> tuple[nn.Module, Spec]:
    import timm

    net = timm.create_model(name, pretrained=pretrained)
    config = net.pretrained_cfg
    shape = {k: config[k] for k in ("input_size", "fixed_input_size") if k in config}
    arguments = {**arguments, "num_classes": net.num_classes, "pretrained_cfg_overlay": shape}
    steps = preprocess.from_timm(config)
    return net, Spec("timm", config["architecture"], steps, arguments, config.get("label_names"))


def _torchvision(name: str, pretrained: bool) -> tuple[nn.Module, Spec]:
    from torchvision import models

    name, _, version = name.partition(".")
    if name not in (known := models.list_models(models)):
        raise McbmError(f"torchvision has no backbone {name!r}.{nearest(name, known)}")
    published = {weights.name: weights for weights in models.get_model_weights(name)}
    weights = published[version] if version else next(iter(published.values()))  # V1, as the paper
    net = models.get_model(name, weights=weights if pretrained else None)
    steps = weights.transforms()
    arguments = {k: getattr(net, k) for k in ("transform_input", "aux_logits") if hasattr(net, k)}
    described = preprocess.Preprocess(
        (steps.crop_size[0],) * 2,
        steps.resize_size[0],
        tuple(steps.mean),
        tuple(steps.std),
        steps.interpolation.value,
    )
    return net, Spec("torchvision", name, described, arguments)


def _pytorchcv(name: str, pretrained: bool) -> nn.Module:
    try:
        from pytorchcv.model_provider import get_model
    except ImportError:
        raise missing_extra(f"The backbone {name}", "pytorchcv", "pytorchcv") from None
    return get_model(name, pretrained=pretrained)
