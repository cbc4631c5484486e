"""Finding the feature maps, the features and the head in a user's ONNX file."""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx
import onnx.inliner
from onnx import helper, numpy_helper

from mcbm.backbones.tracing import session
from mcbm.runtime.errors import McbmError

INPUT, OUTPUTS = "mcbm_image", ("mcbm_finer", "mcbm_maps", "mcbm_features", "mcbm_outputs")
_WEIGHTED = ("Gemm", "MatMul", "Conv")
_SQUASHING = ("Softmax", "LogSoftmax", "Sigmoid", "Identity", "Cast")
_FLOAT = onnx.TensorProto.FLOAT

Shape = tuple[int, ...]


class Tapped(NamedTuple):
    model: Any
    """From `INPUT`, a batch with its channels first, to those of `OUTPUTS` that it has."""
    size: tuple[int, int]
    head: tuple[np.ndarray, np.ndarray] | None


def tap(model: Any, side: int | None) -> Tapped:
    """`side` is the size of the input, where the file leaves it open."""
    model = onnx.inliner.inline_local_functions(model) if model.functions else model
    image, shape, channels_last = _input(model.graph, side)
    values = _all_values(model, image, shape)
    size = shape[1:3] if channels_last else shape[2:]
    output = model.graph.output[0].name
    if values[output].squeeze().ndim > 1 and not _is_map(values[output].shape, size):
        raise McbmError(
            "Its first output is neither class scores nor features. Is it a classifier?"
        )
    before = _ancestors(model.graph, output)
    last = next((node for node in reversed(before) if node.op_type in _WEIGHTED), None)
    given = next((name for name in last.input if name in values), output) if last else output
    head = _linear_head(model, before, given, values)
    narrows = last and last.op_type == "Conv" and values[given].shape[1] > values[output].size
    features = given if head or narrows else output
    earlier = (name for node in _ancestors(model.graph, features) for name in node.output[:1])
    maps = [name for name in earlier if name in values and _is_map(values[name].shape, size)]
    tapped = dict(zip(OUTPUTS[2:], (features, output), strict=True))
    if maps:
        cells = {name: _cells(values[name].shape, size) for name in maps}
        finer = [name for name in maps if 3 <= cells[name] / cells[maps[-1]] <= 9]
        tapped = dict(zip(OUTPUTS[:2], ((finer or maps)[-1], maps[-1]), strict=True)) | tapped
    taps = {role: (name, values[name].shape) for role, name in tapped.items()}
    return Tapped(
        _over_batches(model, image, shape, channels_last, taps, size), (size[0], size[1]), head
    )


def _input(graph: Any, side: int | None) -> tuple[Any, Shape, bool]:
    stored = {initializer.name for initializer in graph.initializer}
    inputs = [graph_input for graph_input in graph.input if graph_input.name not in stored]
    sizes = [axis.dim_value for axis in inputs[0].type.tensor_type.shape.dim] if inputs else []
    if len(inputs) != 1 or len(sizes) != 4 or sizes[0] > 1:
        raise McbmError("It must have one input: a batch of pictures, of any number or of one.")
    channels_last = sizes[3] in (1, 3) and sizes[1] not in (1, 3)
    channels, *sides = (sizes[3], *sizes[1:3]) if channels_last else sizes[1:]
    sides = [stated if stated > 0 else side or 224 for stated in sides]
    channels = channels if channels > 0 else 3
    return (
        inputs[0],
        (1, *sides, channels) if channels_last else (1, channels, *sides),
        channels_last,
    )


def _ancestors(graph: Any, name: str, stop: str = "") -> list[Any]:
    """Return, in order, the nodes that a value is computed by, from `stop` on."""
    wanted, nodes = {name} - {stop}, []
    for node in reversed(graph.node):
        if wanted.intersection(node.output):
            nodes.append(node)
            wanted |= set(node.input) - {stop}
    return nodes[::-1]


def _with_graph(model: Any, nodes: list[Any], inputs: list[Any], outputs: list[Any]) -> Any:
    used = {name for node in nodes for name in node.input}
    weights = [initializer for initializer in model.graph.initializer if initializer.name in used]
    return _model(model, helper.make_graph(nodes, "black_box", inputs, outputs, weights))


def _model(like: Any, graph: Any) -> Any:
    version = max(like.ir_version, 4)
    return helper.make_model(graph, opset_imports=like.opset_import, ir_version=version)


def _all_values(model: Any, image: Any, shape: Shape) -> dict[str, np.ndarray]:
    """Return the float values that depend on the picture, for one of noise."""
    varying = {image.name}
    for node in model.graph.node:
        varying.update(
            node.output if varying.intersection(node.input) and node.op_type != "Shape" else ()
        )
    names = sorted(varying - {image.name, ""})
    outputs = list(map(helper.make_empty_tensor_value_info, names))
    kind = helper.tensor_dtype_to_np_dtype(image.type.tensor_type.elem_type)
    pixels = {image.name: np.random.default_rng(0).uniform(0, 2, shape).astype(kind)}
    results = session(_with_graph(model, list(model.graph.node), [image], outputs)).run(
        None, pixels
    )
    pairs = zip(names, results, strict=True)
    return {name: x for name, x in pairs if isinstance(x, np.ndarray) and x.dtype.kind == "f"}


def _channels_last(shape: Shape, size: Shape) -> bool:
    """Of a map's three axes, its sides are the neighbours that have the picture's proportions."""
    first, last = (abs(np.log(a / b * size[1] / size[0])) for a, b in (shape[2:], shape[1:3]))
    return bool(last < first)


def _cells(shape: Shape, size: Shape) -> int:
    if len(shape) == 3:
        return shape[1]
    return shape[1] * shape[2] if _channels_last(shape, size) else shape[2] * shape[3]


def _is_map(shape: Shape, size: Shape) -> bool:
    return len(shape) in (3, 4) and shape[0] == 1 and min(shape[1:]) > 1 and _cells(shape, size) > 3


def _linear_head(
    model: Any, before: list[Any], features: str, values: dict[str, np.ndarray]
) -> tuple[np.ndarray, np.ndarray] | None:
    """Measure the weight and bias from the features to the logits, if that step is linear."""
    logits, given = model.graph.output[0].name, values[features]
    for node in reversed(before):
        logits = node.input[0] if node.op_type in _SQUASHING and logits in node.output else logits
    nodes = _ancestors(model.graph, logits, features)
    known = {features, "", *(initializer.name for initializer in model.graph.initializer)}
    known |= {name for node in nodes for name in node.output}
    if not nodes or given.squeeze().ndim > 1 or any({*node.input} - known for node in nodes):
        return None
    kind = helper.np_dtype_to_tensor_dtype(given.dtype)
    ends = [helper.make_tensor_value_info(features, kind, given.shape)]
    head = session(_with_graph(model, nodes, ends, [helper.make_empty_tensor_value_info(logits)]))
    trial = np.random.default_rng(0).normal(size=given.size)
    bias, tried, *columns = (
        head.run(None, {features: x.astype(given.dtype).reshape(given.shape)})[0]
        .astype("f4")
        .ravel()
        for x in (0 * trial, trial, *np.eye(given.size, dtype="f4"))
    )
    weight = (np.stack(columns) - bias).T
    linear = np.linalg.norm(weight @ trial + bias - tried) <= 0.01 * np.linalg.norm(tried - bias)
    return (weight, bias) if linear else None


def _over_batches(
    model: Any,
    image: Any,
    shape: Shape,
    channels_last: bool,
    taps: dict[str, tuple[str, Shape]],
    size: Shape,
) -> Any:
    """Run the graph on one picture after another, since it may have a fixed batch of one."""
    nodes: list[Any] = []

    def step(operator: str, *given: str, **attributes: Any) -> str:
        nodes.append(helper.make_node(operator, given, [f"mcbm_step{len(nodes)}"], **attributes))
        return nodes[-1].output[0]

    def reshape(name: str, to: Shape) -> str:
        return step(
            "Reshape", name, step("Constant", value=numpy_helper.from_array(np.array(to, np.int64)))
        )

    photo = (shape[3], *size) if channels_last else shape[1:]
    pixels = step("Transpose", "mcbm_photo", perm=(1, 2, 0) if channels_last else (0, 1, 2))
    step("Cast", reshape(pixels, shape), to=image.type.tensor_type.elem_type)
    nodes[-1].output[0] = image.name
    nodes += model.graph.node
    each, whole = [], []
    for role, (name, tap_shape) in taps.items():
        is_map, name = _is_map(tap_shape, size), step("Cast", name, to=_FLOAT)
        if is_map and len(tap_shape) == 4 and _channels_last(tap_shape, size):
            name = step("Transpose", name, perm=(0, 3, 1, 2))
            tap_shape = (1, tap_shape[3], *tap_shape[1:3])
        tap_shape = tap_shape[1:] if is_map else (int(np.prod(tap_shape)),)
        each.append(helper.make_tensor_value_info(reshape(name, tap_shape), _FLOAT, tap_shape))
        whole.append(helper.make_tensor_value_info(role, _FLOAT, ("batch", *tap_shape)))
    body = _with_graph(
        model, nodes, [helper.make_tensor_value_info("mcbm_photo", _FLOAT, photo)], each
    )
    scan = helper.make_node("Scan", [INPUT], list(taps), body=body.graph, num_scan_inputs=1)
    batch = helper.make_tensor_value_info(INPUT, _FLOAT, ("batch", *photo))
    return _model(model, helper.make_graph([scan], "batches", [batch], whole))


def load(path: Path) -> Any:
    """Weights in a file beside it are read too."""
    model = onnx.load(path, format="protobuf")
    if (opset := opset_of(model)) < 11:
        model = onnx.version_converter.convert_version(model, 11) if opset else model
    return model


def opset_of(model: Any) -> int:
    return next(
        (opset.version for opset in model.opset_import if opset.domain in ("", "ai.onnx")), 0
    )
