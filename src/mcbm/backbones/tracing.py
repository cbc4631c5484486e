"""PyTorch's ONNX exporter, without its chatter."""

import contextlib
import io
import logging
import warnings
from typing import Any

import torch
from torch import Tensor, nn

from mcbm.runtime.errors import McbmError, brief


def to_onnx(module: nn.Module, pixels: Tensor, outputs: list[str], **options: Any) -> Any:
    """Return the ONNX program. Its input is called "image"."""
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"), contextlib.redirect_stdout(io.StringIO()):
            program = torch.onnx.export(
                module.eval(), (pixels,), input_names=["image"], output_names=outputs, **options
            )
    except Exception as error:  # Tracing runs the backbone's own code.
        raise McbmError(f"This backbone cannot be exported to ONNX: {brief(error)}") from error
    assert program is not None
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # stack traces, with this machine's paths
    return program
