"""A user's ONNX file as a torch module. ONNX Runtime runs it, on the CPU."""

import ast
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import torch
from PIL import Image
from torch import Tensor, nn

from mcbm import progress
from mcbm.backbones import hub, onnx_graph, processors
from mcbm.backbones.backbone import Spec
from mcbm.backbones.preprocess import SCALINGS, Preprocess, from_timm
from mcbm.backbones.taps import Taps
from mcbm.backbones.tracing import session
from mcbm.config import PreprocessOverrides
from mcbm.runtime.errors import McbmError, brief

_DOMAIN = "mcbm"


class OnnxNet(nn.Module):
    """An ONNX graph as a module, whose empty layers are there for hooks to read.

    The graph is held in a buffer, so that it is saved and hashed with the head.
    """

    graph: Tensor

    def __init__(self, state: dict[str, Tensor]) -> None:
        super().__init__()
        self.register_buffer("graph", state["graph"])
        self.finer, self.maps, self.features = nn.Identity(), nn.Identity(), nn.Identity()
        weight = state.get("head.weight")
        self.head = None if weight is None else nn.Linear(weight.shape[1], len(weight))
        self.load_state_dict(state)
        dimensions = (output.type.tensor_type.shape.dim[1:] for output in self.model().graph.output)
        self._shapes = [[axis.dim_value for axis in axes] for axes in dimensions]

    def model(self) -> Any:
        return onnx.load_from_string(self.graph.cpu().numpy().tobytes())

    @cached_property
    def _session(self) -> Any:
        return session(self.model(), torch.get_num_threads())

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_session"}

    def forward(self, pixels: Tensor) -> Tensor:
        if torch.compiler.is_exporting():  # `splice` puts the graph in this node's place.
            results = torch.onnx.ops.symbolic_multi_out(
                f"{_DOMAIN}::BlackBox",
                [pixels],
                dtypes=[torch.float32] * len(self._shapes),
                shapes=[[pixels.shape[0], *shape] for shape in self._shapes],
                version=1,
            )
        else:
            given = {onnx_graph.INPUT: pixels.float().cpu().contiguous().numpy()}
            results = [torch.from_numpy(x).to(pixels) for x in self._session.run(None, given)]
        *maps, features, outputs = results
        for tap, feature_map in zip((self.finer, self.maps), maps, strict=False):
            tap(feature_map)
        features = self.features(features)
        return outputs if self.head is None else self.head(features)

    def splice(self, exported: Any) -> Any:
        """Return an exported model that holds this module, with the real graph in it."""
        inner, opset = self.model(), onnx_graph.opset_of(exported)
        if onnx_graph.opset_of(inner) < opset:
            inner = onnx.version_converter.convert_version(inner, opset)
        (scan,) = onnx.compose.add_prefix(inner, "black_box/").graph.node
        (node,) = (graph_node for graph_node in exported.graph.node if graph_node.domain == _DOMAIN)
        scan.input[:], scan.output[:] = node.input, node.output
        node.CopyFrom(scan)
        versions = {
            opset.domain: opset.version for opset in (*inner.opset_import, *exported.opset_import)
        }
        exported.ClearField("opset_import")
        del versions[_DOMAIN]
        exported.opset_import.extend(
            onnx.helper.make_opsetid(*version) for version in versions.items()
        )
        return exported


def build(path: Path, overrides: PreprocessOverrides) -> tuple[OnnxNet, Spec]:
    configured = None

    def open_size() -> tuple[int, int]:
        nonlocal configured
        if overrides.size:
            return Preprocess().overridden(overrides).size
        if size := _stated_size(metadata):
            return size
        return (configured := _steps_beside(path)).size

    try:
        model = onnx_graph.load(path)
        metadata = {entry.key: entry.value for entry in model.metadata_props}
        tapped = onnx_graph.tap(model, open_size)
        state = {"graph": np.frombuffer(bytearray(tapped.model.SerializeToString()), np.uint8)}
    except Exception as error:  # The errors of ONNX and its runtime have no common base.
        raise McbmError(f"{path} cannot be used as an ONNX model: {brief(error)}") from error
    state |= zip(("head.weight", "head.bias"), tapped.head or (), strict=False)
    net = OnnxNet({name: torch.from_numpy(value) for name, value in state.items()})
    ultralytics, side = metadata.get("author") == "Ultralytics", min(tapped.size)
    if ultralytics and metadata.get("task", "classify") != "classify":
        raise McbmError(f"{path} was trained to {metadata['task']}, and mcbm explains classifiers.")
    takes_bytes = model.graph.input[0].type.tensor_type.elem_type == onnx.TensorProto.UINT8
    if ultralytics:
        scaling, resize = "0 to 1", side
    elif takes_bytes or model.producer_name in ("tf2onnx", "keras2onnx"):
        scaling, resize = "0 to 255", 0
    else:
        scaling, resize = next(iter(SCALINGS)), round(side / 0.875) * (side == max(tapped.size))
    if not (overrides.mean or overrides.std or configured):
        progress.say(
            f"An ONNX file does not say how to prepare photos. They get {scaling}, and are "
            f"{'cropped' if resize else 'squeezed in whole'}. --preprocess sets other steps."
        )
    steps = configured or Preprocess(tapped.size, resize, **SCALINGS[scaling])
    return net, Spec("onnx", "ONNX", steps, classes=_classes(metadata), taps=Taps("features"))


def _stated_size(metadata: dict[str, str]) -> tuple[int, int] | None:
    for name in ("imgsz", "input_size", "image_size", "img_size"):
        with suppress(ValueError, SyntaxError, KeyError, TypeError):
            height, width = np.broadcast_to(np.ravel(ast.literal_eval(metadata[name]))[-2:], 2)
            return int(height), int(width)
    return None


def _steps_beside(path: Path) -> Preprocess:
    """Read the configuration that timm or transformers saved with the file."""
    for folder in [path.parent, *[path.parent.parent] * (path.parent.name == "onnx")]:
        config = hub.read_config(str(folder)) if (folder / "config.json").is_file() else {}
        if "pretrained_cfg" in config:
            return from_timm(config["pretrained_cfg"])
        if (folder / "preprocessor_config.json").is_file():
            return _steps_of(hub.pretrained("AutoImageProcessor", str(folder)))
        if size := _stated_size({name: repr(value) for name, value in config.items()}):
            return Preprocess().overridden(PreprocessOverrides(size=size))
    raise McbmError(
        "It takes pictures of any size, and does not say at which it was trained. Give that "
        "size, as with --preprocess.size 224."
    )


def _steps_of(processor: Any) -> Preprocess:
    def pixels(photo: Image.Image) -> Tensor:
        return processor(photo, return_tensors="pt")["pixel_values"][0]

    return processors.measure(pixels, processor.to_dict())


def _classes(metadata: dict[str, str]) -> list[str] | None:
    with suppress(ValueError, SyntaxError, KeyError, TypeError):
        names = ast.literal_eval(metadata.get("names") or metadata["classes"])
        return [str(names[number]) for number in range(len(names))]
    return None
