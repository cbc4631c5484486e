"""Building a network from the name that a user gives."""

import importlib
import math
import re
import sys
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from torch import nn

from mcbm.backbones import formats, hub, preprocess
from mcbm.backbones.backbone import Spec
from mcbm.backbones.checkpoints import State
from mcbm.backbones.weights import apply_weights
from mcbm.errors import missing_extra
from mcbm.runtime.errors import McbmError, brief, nearest

_FORMS = "a hub id, a folder, an ONNX file, timm:NAME, torchvision:NAME or package.module:factory"
# What pytorchcv's models of CIFAR and SVHN were trained with. They see the whole photo.
_CIFAR: dict[str, Any] = {
    "resize": 0,
    "mean": (0.4914, 0.4822, 0.4465),
    "std": (0.2023, 0.1994, 0.2010),
}
_INCEPTIONS = {"googlenet": "aux1.", "inception_v3": "AuxLogits."}  # with their auxiliary heads


class Built(NamedTuple):
    net: nn.Module
    spec: Spec
    transform: hub.Transform | None = None
    """None if the model's library does not say how to prepare a photo."""


def build(source: str, state: State | None) -> Built:
    """Return the network, with `state` or else its published weights."""
    library, name = _identify(source)
    if library == "factory":
        built = user_net(call_factory(name), name)
    else:
        built = hub.fetch(source, partial(_published, library, name, state))
    if state is not None and built.spec.library != "transformers":
        apply_weights(built.net, state, "--weights")
    return built


def _published(library: str, name: str, state: State | None) -> Built:
    if library == "hub" and "architecture" not in (config := hub.read_config(name)):
        net = hub.transformers_net(name, state)
        return Built(net, *hub.transformers_spec(name, net))
    if library == "hub":
        prefix = "local-dir" if Path(name).is_dir() else "hf-hub"
        return _timm(f"{prefix}:{name}", state is None, config.get("model_args") or {})
    if library == "timm":
        return _timm(name, state is None, {})
    if library == "torchvision":
        return _torchvision(name, state)
    net = _pytorchcv(name, state is None)
    return Built(net, Spec("pytorchcv", name, _pytorchcv_steps(name, net)))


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

        quick = {"init_weights": False} if spec.architecture in _INCEPTIONS else {}
        arguments = spec.arguments | quick
        return torchvision.models.get_model(spec.architecture, weights=None, **arguments)
    return _pytorchcv(spec.architecture, pretrained=False)


def user_net(net: nn.Module, factory: str | None = None) -> Built:
    """Describe a user's own network. One built with timm or transformers knows its input."""
    config = getattr(net, "pretrained_cfg", None)
    steps = preprocess.from_timm({"interpolation": "bilinear"} if config is None else config)
    transform = _timm_transform(config) if config else None
    if origin := getattr(net, "name_or_path", None):
        described, transform = hub.fetch(origin, partial(hub.transformers_spec, origin, net))
        steps = described.preprocess
    spec = Spec("factory" if factory else "module", factory or type(net).__name__, steps)
    return Built(net, spec, transform)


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
    formats.refuse_object(net)
    if not isinstance(net, nn.Module):
        raise McbmError(f"{name} returned a {type(net).__name__}, not a torch.nn.Module.")
    return net


def _identify(source: str) -> tuple[str, str]:
    if Path(source).exists():
        formats.refuse_file(Path(source))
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


def _timm_transform(config: dict[str, Any]) -> hub.Transform:
    from timm import data

    resolved = data.resolve_data_config(pretrained_cfg=config)
    steps, mode = data.create_transform(**resolved), "L" if len(resolved["mean"]) == 1 else "RGB"
    return lambda photo: steps(photo.convert(mode))[None]


def _timm(name: str, pretrained: bool, arguments: dict[str, Any]) -> Built:
    import timm

    net = timm.create_model(name, pretrained=pretrained)
    config = net.pretrained_cfg
    shape = {k: config[k] for k in ("input_size", "fixed_input_size") if k in config}
    arguments = {**arguments, "num_classes": net.num_classes, "pretrained_cfg_overlay": shape}
    steps = preprocess.from_timm(config)
    spec = Spec("timm", config["architecture"], steps, arguments, config.get("label_names"))
    return Built(net, spec, _timm_transform(config))


def _torchvision(name: str, state: State | None) -> Built:
    from torchvision import models

    name, _, version = name.partition(".")
    if name not in (known := models.list_models(models)):
        raise McbmError(f"torchvision has no backbone {name!r}.{nearest(name, known)}")
    published = {weights.name: weights for weights in models.get_model_weights(name)}
    weights = published[version] if version else next(iter(published.values()))  # V1, as the paper
    options = {}
    if state is not None and name in _INCEPTIONS:
        # torchvision turns transform_input on with its own weights, which fine-tuning starts from.
        auxiliary = any(_INCEPTIONS[name] in key for key in state)
        options = {"transform_input": True, "aux_logits": auxiliary, "init_weights": False}
    net = models.get_model(name, weights=weights if state is None else None, **options)
    steps = weights.transforms()
    arguments = {k: getattr(net, k) for k in ("transform_input", "aux_logits") if hasattr(net, k)}
    described = preprocess.Preprocess(
        (steps.crop_size[0],) * 2,
        steps.resize_size[0],
        tuple(steps.mean),
        tuple(steps.std),
        steps.interpolation.value,
    )
    spec = Spec("torchvision", name, described, arguments)
    return Built(net, spec, lambda photo: steps(photo)[None])


def _pytorchcv_steps(name: str, net: nn.Module) -> preprocess.Preprocess:
    from pytorchcv.models.common import model_store

    size = getattr(net, "in_size", (224, 224))
    if re.search(r"_(cifar10|cifar100|svhn)$", name):
        return preprocess.Preprocess(size, **_CIFAR)
    header, *rows = model_store.load_csv(model_store.get_model_metainfos_file_path())
    kept = next((row[header.index("img_scale")] for row in rows if row[0] == name), "NA")
    return preprocess.Preprocess(
        size, math.ceil(size[0] / (0.875 if kept == "NA" else float(kept)))
    )


def _pytorchcv(name: str, pretrained: bool) -> nn.Module:
    try:
        from pytorchcv.model_provider import get_model
    except ImportError:
        raise missing_extra(f"The backbone {name}", "pytorchcv", "pytorchcv") from None
    return get_model(name, pretrained=pretrained)
