"""PyTorch's ONNX exporter and ONNX Runtime, without their chatter."""

import contextlib
import io
import logging
import warnings
from pathlib import Path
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


def session(model: Any, threads: int = 0) -> Any:
    """Open an ONNX model, its bytes or its file with ONNX Runtime, on the CPU and quietly."""
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 4
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    source = model if isinstance(model, bytes | Path) else model.SerializeToString()
    return onnxruntime.InferenceSession(source, options, ["CPUExecutionProvider"])
