"""Models on the Hugging Face hub, or in a folder of that form."""

import json
import math
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, TypeVar
from unittest.mock import patch

import torch
from PIL import Image
from torch import nn

from mcbm.backbones import preprocess, processors
from mcbm.backbones.backbone import Spec
from mcbm.backbones.calling import convention_of
from mcbm.backbones.checkpoints import State, unwrapped
from mcbm.backbones.doubts import doubt
from mcbm.backbones.weights import mismatch
from mcbm.errors import some
from mcbm.runtime.errors import McbmError, brief
from mcbm.store.records import key

T = TypeVar("T")
Transform = Callable[[Image.Image], Any]
"""A library's own steps, from a photo to a batch of one: a tensor, or keyword arguments."""


def fetch(model: str, load: Callable[[], T], needs: str | None = None) -> T:
    """Load from the hub's cache alone if that has the model, so that no network is waited for.

    Without the file that it `needs`, a library would make something up and not fail.
    """
    from huggingface_hub import constants, try_to_load_from_cache

    with suppress(Exception), patch.object(constants, "HF_HUB_OFFLINE", True):
        if not Path(model).is_dir() and (not needs or try_to_load_from_cache(model, needs)):
            return load()
    try:
        return load()
    except McbmError:
        raise
    except Exception as error:
        raise McbmError(
            f"The model {model} could not be downloaded or loaded: {brief(error)} "
            "Check its name and the network, or give a local folder."
        ) from error


def pretrained(kind: str, model: str, **options: Any) -> Any:
    """Load a model, tokeniser or processor with the transformers class of this name."""
    with quiet_transformers() as transformers:
        load = partial(getattr(transformers, kind).from_pretrained, model, **options)
        needs = "tokenizer_config.json" if kind in ("AutoTokenizer", "AutoProcessor") else None
        return fetch(model, partial(load, trust_remote_code=False), needs)


@contextmanager
def quiet_transformers() -> Iterator[Any]:
    """Yield the transformers module, with its notices and progress bars off."""
    import transformers

    logging = transformers.utils.logging
    verbosity, bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield transformers
    finally:
        logging.set_verbosity(verbosity)
        if bars:
            logging.enable_progress_bar()


def read_config(source: str) -> dict[str, Any]:
    from huggingface_hub import hf_hub_download

    local = Path(source).is_dir()
    file = Path(source, "config.json") if local else Path(hf_hub_download(source, "config.json"))
    return json.loads(file.read_bytes())


def transformers_net(source: str, state: State | None = None) -> nn.Module:
    """Load the vision part of a model, with its classifier if it has one."""
    with quiet_transformers() as transformers:
        config = transformers.AutoConfig.from_pretrained(source, trust_remote_code=False)
        if state is not None:
            state = unwrapped(state, _weight_names(transformers, config), "--weights")
        net, loading = _model_class(transformers, config, state).from_pretrained(
            source if state is None else None,
            config=config,
            state_dict=state,
            dtype="float32",
            output_loading_info=True,
        )
    missing = {name for name in loading["missing_keys"] if not name.startswith("text_model")}
    if any(name.startswith("pooler") for name in missing):  # It would be random.
        net.pooler = None
    if missing := {name for name in missing if not name.startswith("pooler")}:
        raise mismatch("--weights" if state else source, f"it lacks {some(sorted(missing), 3)}")
    unused = [name for name in loading["unexpected_keys"] if state and name.endswith("weight")]
    if unused:
        doubt(
            f"{type(net).__name__} has no place for {some(sorted(unused), 3)} of --weights. If "
            "that is your head, give your model as --backbone package.module:factory."
        )
    if hasattr(net, "text_model"):
        texts = [weight for name, weight in net.named_parameters() if name.startswith("text_")]
        net.text_mark = key([weight.flatten()[:: 1 + weight.numel() // 4096] for weight in texts])
        net.text_model = None
    return net


def _classes(auto: Any, config: Any) -> tuple[Any, ...]:
    """Return what an auto class would choose from. It takes no state dict itself."""
    classes = auto._model_mapping.get(type(config), ())
    return classes if isinstance(classes, tuple) else (classes,)


def _weight_names(transformers: Any, config: Any) -> set[str]:
    autos = (transformers.AutoModel, transformers.AutoModelForImageClassification)
    with torch.device("meta"):
        nets = [kind(config) for auto in autos for kind in _classes(auto, config)]
    return {name for net in nets for name in net.state_dict()}


def _model_class(transformers: Any, config: Any, state: State | None) -> Any:
    stated = " ".join(config.architectures or [])
    classifies, distilled = "ForImageClassification" in stated, "WithTeacher" in stated
    if state is not None:
        heads = {k: v for k, v in state.items() if re.match(r"\w*classifier", k) and v.ndim == 2}
        classifies, distilled = bool(heads), any("distill" in name for name in heads)
        if heads:  # The checkpoint's label names are not the user's.
            config.id2label = {i: f"LABEL_{i}" for i in range(len([*heads.values()][-1]))}
            config.label2id = None
    auto = transformers.AutoModelForImageClassification if classifies else transformers.AutoModel
    kinds = _classes(auto, config)
    if not kinds:
        raise ValueError(f"transformers has no {auto.__name__} for {config.model_type}.")
    return max(kinds, key=lambda kind: ("WithTeacher" in kind.__name__) == distilled)


def transformers_spec(source: str, net: Any) -> tuple[Spec, Transform]:
    with quiet_transformers() as transformers:
        processor = transformers.AutoImageProcessor.from_pretrained(source, trust_remote_code=False)
    grey, naflex = getattr(net.config, "num_channels", 3) == 1, convention_of(net) == "patches"
    side = math.isqrt(processor.max_num_patches) if naflex else 0

    def transform(photo: Image.Image) -> Any:
        if naflex:  # Batches need one shape, so it gets the square that a square photo gives.
            photo = photo.resize((side * processor.patch_size,) * 2, processor.resample)
        return dict(processor(photo.convert("L") if grey else photo, return_tensors="pt"))

    def pixels(photo: Image.Image) -> torch.Tensor:
        values = transform(photo)["pixel_values"][0]
        if naflex:
            patches = values[: side**2].view(side, side, *[processor.patch_size] * 2, 3)
            return patches.permute(4, 0, 2, 1, 3).flatten(3).flatten(1, 2)
        return values

    config = processor.to_dict()
    labels = [name for _, name in sorted((net.config.id2label or {}).items())]
    wrapped = getattr(net, "timm_model", None) and config["data_config"]
    spec = Spec(
        "transformers",
        type(net).__name__,
        preprocess.from_timm(wrapped) if wrapped else processors.measure(pixels, config),
        classes=None if not labels or labels[0] == "LABEL_0" else labels,
    )
    return spec, transform
