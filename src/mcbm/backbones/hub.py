"""Models on the Hugging Face hub, or in a folder of that form."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from torch import nn

from mcbm.backbones import preprocess
from mcbm.backbones.backbone import Spec
from mcbm.backbones.weights import State, mismatch
from mcbm.errors import McbmError, brief, some


@contextmanager
def fetching(model: object) -> Iterator[None]:
    """Turn the many ways in which a model can fail to load into one message."""
    try:
        yield
    except McbmError:
        raise
    except Exception as error:
        raise McbmError(
            f"The model {model} could not be downloaded or loaded: {brief(error)} "
            "Check its name and the network, or give a local folder."
        ) from error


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
        classifies = any("ForImageClassification" in name for name in config.architectures or [])
        if state is not None:
            heads = [v for k, v in state.items() if k.startswith("classifier") and v.ndim == 2]
            if classifies := bool(heads):  # The checkpoint's label names are not the user's.
                config.id2label = {i: f"LABEL_{i}" for i in range(len(heads[-1]))}
                config.label2id = None
        auto = (
            transformers.AutoModelForImageClassification if classifies else transformers.AutoModel
        )
        kind = auto._model_mapping[type(config)]  # The auto class itself takes no state dict.
        net, found = (kind[0] if isinstance(kind, tuple) else kind).from_pretrained(
            source if state is None else None,
            config=config,
            state_dict=state,
            dtype="float32",
            output_loading_info=True,
        )
    missing = {name for name in found["missing_keys"] if not name.startswith("text_model")}
    if any(name.startswith("pooler") for name in missing):  # It would be random.
        net.pooler = None
    if missing := {name for name in missing if not name.startswith("pooler")}:
        raise mismatch("--weights" if state else source, f"it lacks {some(sorted(missing), 3)}")
    if hasattr(net, "text_model"):
        net.text_model = None
    return net


def transformers_spec(source: str, net: Any) -> Spec:
    with quiet_transformers() as transformers:
        processor = transformers.AutoImageProcessor.from_pretrained(source, trust_remote_code=False)
    labels = [name for _, name in sorted((net.config.id2label or {}).items())]
    return Spec(
        "transformers",
        type(net).__name__,
        preprocess.from_transformers(processor.to_dict()),
        classes=None if not labels or labels[0] == "LABEL_0" else labels,
    )
