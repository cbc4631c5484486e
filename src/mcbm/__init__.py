"""Turn an image classifier into a Mechanistic Concept Bottleneck Model."""

import importlib
import os
from typing import TYPE_CHECKING, Any

from mcbm.runtime.errors import McbmError

if TYPE_CHECKING:
    from mcbm import sparse
    from mcbm.api import estimate, fit, load
    from mcbm.model.model import Model
    from mcbm.run import Run

__all__ = ["McbmError", "Model", "Run", "estimate", "fit", "load", "sparse"]

# Libraries that would report to their makers, beside the runtime's. transformers would post the id
# of a model that has no safetensors file, to have it converted.
for _switch in (
    "HF_HUB_DISABLE_TELEMETRY",
    "DISABLE_SAFETENSORS_CONVERSION",
):
    os.environ.setdefault(_switch, "1")

# Imported on first use, so that `mcbm --help` does not wait for torch.
_HOMES = {"Model": "model.model", "Run": "run", "estimate": "api", "fit": "api", "load": "api"}


def __getattr__(name: str) -> Any:
    if name == "sparse":
        return importlib.import_module("mcbm.sparse")
    if name in _HOMES:
        return getattr(importlib.import_module(f"mcbm.{_HOMES[name]}"), name)
    raise AttributeError(f"module 'mcbm' has no attribute {name!r}")
