"""Turn an image classifier into a Mechanistic Concept Bottleneck Model."""

import importlib
from typing import TYPE_CHECKING, Any

from mcbm.errors import McbmError

if TYPE_CHECKING:
    from mcbm import sparse
    from mcbm.bottleneck.model import Model
    from mcbm.pipeline.fitting import estimate, fit
    from mcbm.pipeline.run import Run
    from mcbm.pipeline.saved import load

__all__ = ["McbmError", "Model", "Run", "estimate", "fit", "load", "sparse"]

# Imported on first use, so that `mcbm --help` does not wait for torch.
_HOMES = {
    "Model": "bottleneck.model",
    "Run": "pipeline.run",
    "estimate": "pipeline.fitting",
    "fit": "pipeline.fitting",
    "load": "pipeline.saved",
}


def __getattr__(name: str) -> Any:
    if name == "sparse":
        return importlib.import_module("mcbm.sparse")
    if name in _HOMES:
        return getattr(importlib.import_module(f"mcbm.{_HOMES[name]}"), name)
    raise AttributeError(f"module 'mcbm' has no attribute {name!r}")
