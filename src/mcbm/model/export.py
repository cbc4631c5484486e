"""The model as an ONNX file."""

import json
import tempfile
from dataclasses import asdict
from pathlib import Path
from typing import Any

import onnx_ir
import torch
from torch import Tensor, nn

from mcbm import progress
from mcbm.backbones.backbone import trial_batch
from mcbm.backbones.onnx_graph import opset_of
from mcbm.backbones.onnx_net import OnnxNet
from mcbm.backbones.preprocess import Preprocess
from mcbm.backbones.tracing import session, to_onnx
from mcbm.model.maps import with_whole_photo
from mcbm.model.model import Model
from mcbm.runtime.errors import McbmError
from mcbm.runtime.explainer import EXTRAS
from mcbm.runtime.shipped import FORMAT
from mcbm.store.files import PARTIAL, together

_TOLERANCE, _OPSET = 2e-3, 20


class _Outputs(nn.Module):
    def __init__(self, model: Model, names: list[str]) -> None:
        super().__init__()
        self.model, self.names = model, names

    def forward(self, image: Tensor) -> tuple[Tensor, ...]:
        return tuple(map(self.all_of(image).__getitem__, self.names))

    def all_of(self, image: Tensor) -> dict[str, Tensor]:
        model, trace = self.model, dict[str, Tensor]()
        trace["probabilities"] = model(image, _trace=trace).softmax(1)
        trace |= model._located(trace)
        if "maps" in self.names:
            trace["maps"] = with_whole_photo(trace["mcbm.cells"], model._layer, trace["concepts"])
        if "mcbm.unfamiliar" in trace:
            trace["unfamiliar"] = trace["mcbm.unfamiliar"]
            trace["mcbm.unfamiliar"] = trace["unfamiliar"].float()
        return trace


def export_onnx(
    model: Model, path: Path, record: dict[str, Any], maps: bool = False, unfamiliar: bool = False
) -> float:
    """Write the file, once onnxruntime agrees with PyTorch; return their largest difference."""
    if maps and model._regions is None:
        raise McbmError("Only a grounded model computes maps. Fit it with --grounding on.")
    if unfamiliar and model._unfamiliar is None:
        raise McbmError("This run cannot tell unfamiliar photos yet. Fit it again first.")
    names = ["probabilities", "concepts", *["maps"] * maps, *["unfamiliar"] * unfamiliar]
    steps = model._backbone.spec.preprocess
    wrapped, pixels = _Outputs(model, names).cpu().eval(), trial_batch(steps)
    with torch.no_grad():
        computed = wrapped.all_of(pixels)
    whole = _Outputs(model, [*names, *(name for name in EXTRAS if name in computed)])
    # Tracing assumes a batch of two or more, and torch 2.9 must be told. The file takes any.
    net, batch = model._backbone.net, {0: torch.export.Dim("batch", min=2)}
    opset = max(_OPSET, opset_of(net.model())) if isinstance(net, OnnxNet) else _OPSET
    program = to_onnx(whole, pixels, whole.names, dynamic_shapes=(batch,), opset_version=opset)
    if isinstance(net, OnnxNet):
        program.model = onnx_ir.from_proto(net.splice(program.model_proto))
    for _ in whole.names[len(names) :]:  # They stay in the graph, where the runtime finds them.
        program.model.graph.outputs.pop()
    explainer = model._explainer()
    described = {
        "classes": model.classes,
        "concepts": model.concepts,
        "named_concepts": [concept.name for concept in explainer.concepts if concept.named],
        "confirmed_concepts": [concept.name for concept in explainer.concepts if concept.confirmed],
        "weak_concepts": [concept.name for concept in explainer.concepts if concept.weak],
        "preprocessing": _described(steps),
        "reading": asdict(model._backbone.spec.reading),
        "record": record,
        "explainer": explainer.to_plain() | {"format": FORMAT},
    }
    program.model.metadata_props.update({name: json.dumps(v) for name, v in described.items()})
    check = torch.cat([pixels, pixels[:1].flip(3)])  # another batch size than was traced
    path.parent.mkdir(parents=True, exist_ok=True)
    # Weights over 1.5 GB go in a second file, which the first refers to by its final name.
    with tempfile.TemporaryDirectory(prefix=PARTIAL, dir=path.parent) as folder:
        written = Path(folder, path.name)
        program.save(written)
        gap = _largest_difference(wrapped, written, check)
        if not gap < _TOLERANCE:
            raise McbmError(
                f"The ONNX model differs from PyTorch by {gap:.1e}, so it was not saved."
            )
        files = sorted(Path(folder).iterdir(), key=lambda file: file == written)
        with together(*(path.with_name(file.name) for file in files)) as partials:
            for file, partial in zip(files, partials, strict=True):
                file.replace(partial)
    if len(files) > 1:
        progress.say(f"The weights are too large for one file. Keep {files[0].name} beside it.")
    return gap


def _described(steps: Preprocess) -> dict[str, Any]:
    """Describe the input for the file's metadata. It is always RGB, which the graph converts."""
    steps_stated = {name: value for name, value in asdict(steps).items() if name != "network_takes"}
    crop = "centre" if steps.resize else "none"
    return steps_stated | {"crop": crop, "scale": 1 / 255, "channels": "RGB", "layout": "NCHW"}


@torch.no_grad()
def _largest_difference(model: nn.Module, file: Path, pixels: Tensor) -> float:
    theirs = (
        torch.from_numpy(x).float() for x in session(file).run(None, {"image": pixels.numpy()})
    )
    pairs = zip((x.float() for x in model(pixels)), theirs, strict=True)
    return max(float(((a - b) / (1 + a.abs())).abs().max()) for a, b in pairs)
