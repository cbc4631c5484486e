"""Predicting and explaining with NumPy. Installed by itself, this package is `mcbm_runtime`.

So it imports nothing else of mcbm, and its own modules only by relative names.
"""

import os
from pathlib import Path
from typing import TYPE_CHECKING

from .errors import McbmError

if TYPE_CHECKING:
    from .shipped import Shipped

__all__ = ["McbmError", "load"]

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # ONNX Runtime reads it when it is imported.


def load(path: str | Path) -> "Shipped":
    """Open a file that `mcbm export` has written."""
    from .shipped import Shipped

    return Shipped(Path(path))
