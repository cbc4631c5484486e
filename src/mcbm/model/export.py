"""The model as one ONNX file."""

import contextlib
import io
import json
import logging
import warnings
from dataclasses import asdict
from pathlib import Path

import torch
from torch import Tensor, nn

from mcbm.backbones.backbone import trial_batch
from mcbm.errors import McbmError, brief, missing_extra
from mcbm.model.maps import region_maps
from mcbm.model.model import Model
from mcbm.store.files import atomic

_TOLERANCE = 2e-3


class _Outputs(nn.Module):
    def __init__(self, model: Model, names: list[str]) -> None:
        super().__init__()
        self.model, self.names = model, names

    def forward(self, image: Tensor) -> tuple[Tensor, ...]:
        model, trace = self.model, dict[str, Tensor]()
        trace["probabilities"] = model(image, _trace=trace).softmax(1)
        if "maps" in self.names and model._regions is not None:
            trace["maps"] = region_maps(model._layer, model._regions, trace["cells"])
        return tuple(trace[name] for name in self.names)


def export_onnx(model: Model, path: Path, maps: bool = False, unfamiliar: bool = False) -> float:
    """Write the file, once onnxruntime agrees with PyTorch; return their largest difference."""
    try:
        import onnx
        import onnxruntime
        import onnxscript  # noqa: F401  (torch's exporter needs it)
    except ImportError:
        raise missing_extra("Export", "onnx", "onnx onnxruntime onnxscript") from None
    if maps and model._regions is None:
        raise McbmError("Only a grounded model computes maps. Fit it with --grounding on.")
    if unfamiliar and model._unfamiliar is None:
        raise McbmError("A run of format 1 cannot tell unfamiliar photos. Fit it again first.")
    names = ["probabilities", "concepts", *["maps"] * maps, *["unfamiliar"] * unfamiliar]
    steps = model._backbone.spec.preprocess
    wrapped, pixels = _Outputs(model, names).cpu().eval(), trial_batch(steps)
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"), contextlib.redirect_stdout(io.StringIO()):
            program = torch.onnx.export(
                wrapped,
                (pixels,),
                input_names=["image"],
                output_names=names,
                dynamic_shapes=({0: torch.export.Dim("batch")},),
            )
    except Exception as error:  # Tracing runs the backbone's own code.
        raise McbmError(f"This backbone cannot be exported to ONNX: {brief(error)}") from error
    assert program is not None
    proto = program.model_proto
    for node in proto.graph.node:
        del node.metadata_props[:]  # stack traces, with this machine's paths
    described = {
        "classes": model.classes,
        "concepts": model.concepts,
        "weak_concepts": [concept.name for concept in model._concepts if concept.weak],
        "preprocessing": {**asdict(steps), "scale": 1 / 255, "channels": "RGB", "layout": "NCHW"},
    }
    onnx.helper.set_model_props(proto, {name: json.dumps(v) for name, v in described.items()})
    content = proto.SerializeToString()

    check = torch.cat([pixels, pixels[:1].flip(3)])  # another batch size than was traced
    session = onnxruntime.InferenceSession(content, providers=["CPUExecutionProvider"])
    with torch.no_grad():
        theirs = (torch.from_numpy(x).float() for x in session.run(None, {"image": check.numpy()}))
        pairs = zip((x.float() for x in wrapped(check)), theirs, strict=True)
        gap = max(float(((a - b) / (1 + a.abs())).abs().max()) for a, b in pairs)
    if not gap < _TOLERANCE:
        raise McbmError(f"The ONNX model differs from PyTorch by {gap:.1e}, so it was not saved.")
    with atomic(path) as partial:
        partial.write_bytes(content)
    return gap
