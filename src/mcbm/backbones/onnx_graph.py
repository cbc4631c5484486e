"""Finding the feature maps, the features and the head in a user's ONNX file."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx
import onnx.inliner
import onnx_ir
from onnx import helper, numpy_helper

from mcbm.backbones.backbone import MOST_FEATURES
from mcbm.backbones.tracing import session
from mcbm.runtime.errors import McbmError

INPUT, OUTPUTS = "mcbm_image", ("mcbm_finer", "mcbm_maps", "mcbm_features", "mcbm_outputs")
_WEIGHTED = re.compile("Gemm|MatMul|Conv|Einsum")  # with their fused and quantised forms
_QUANTISING = re.compile("[qQ]uantize|Integer|QLinear|QGemm|NBits")
_SQUASHING = ("Softmax", "LogSoftmax", "Sigmoid", "Identity", "Cast")
_FLOAT = onnx.TensorProto.FLOAT

Shape = tuple[int, ...]


class Tapped(NamedTuple):
    model: Any
    """From `INPUT`, a batch with its channels first, to those of `OUTPUTS` that it has."""
    size: tuple[int, int]
    head: tuple[np.ndarray, np.ndarray] | None


def tap(model: Any, open_size: Callable[[], tuple[int, int]]) -> Tapped:
    """`open_size` gives the height and width of the input, if the file leaves them open."""
    model = onnx.inliner.inline_local_functions(model) if model.functions else model
    image, shape, channels_last = _input(model.graph, open_size)
    values = _all_values(model, image, shape)
    size = shape[1:3] if channels_last else shape[2:]
    output = next((output.name for output in model.graph.output if output.name in values), None)
    if output is None:
        raise McbmError("Its outputs are integers. Export it with its class scores as an output.")
    if values[output].squeeze().ndim > 1 and not _is_map(values[output].shape, size):
        raise McbmError(
            "Its first output is neither class scores nor features. Is it a classifier?"
        )
    features, head = _features(model, output, values, size)
    earlier = (name for node in _ancestors(model.graph, features) for name in node.output[:1])
    maps = [name for name in earlier if name in values and _is_map(values[name].shape, size)]
    tapped = dict(zip(OUTPUTS[2:], (features, output), strict=True))
    if maps:
        cells = {name: _cells(values[name].shape, size) for name in maps}
        finer = [name for name in maps if 3 <= cells[name] / cells[maps[-1]] <= 9]
        tapped = dict(zip(OUTPUTS[:2], ((finer or maps)[-1], maps[-1]), strict=True)) | tapped
    if values[features].size > MOST_FEATURES and maps:  # Pooled, the map stands in for them.
        tapped[OUTPUTS[2]] = maps[-1]
    taps = {role: (name, values[name].shape) for role, name in tapped.items()}
    return Tapped(
        _over_batches(model, image, shape, channels_last, taps, size), (size[0], size[1]), head
    )


def _features(
    model: Any, output: str, values: dict[str, np.ndarray], size: Shape
) -> tuple[str, tuple[np.ndarray, np.ndarray] | None]:
    """Return the value that the head reads, and the head if it is linear."""
    last = _last_layers(model.graph, output, values)
    if not last:
        return output, None
    (given, node), *others = last.items()
    if len(others) == 1 and values[others[0][0]].shape == values[given].shape == (
        1,
        values[given].size,
    ):
        given = _joined(model, [others[0][0], given], values)  # a distilled model
    if head := _linear_head(model, output, given, values):
        return given, head
    nodes = _ancestors(model.graph, output, given)
    rounded = any(_QUANTISING.search(step.op_type) for step in nodes)
    narrows = values[given].shape[1] > values[output].size and "Conv" in node.op_type
    is_vector = not _is_map(values[given].shape, size)
    wide = values[given].size > MOST_FEATURES
    return given if narrows or (is_vector and (rounded or wide)) else output, None


def _last_layers(graph: Any, output: str, values: dict[str, np.ndarray]) -> dict[str, Any]:
    """Return the last node with weights on each way to the output, by what it reads unrounded."""
    makers = {name: node for node in graph.node for name in node.output}
    wanted, last = {output}, dict[str, Any]()
    for node in reversed(graph.node):
        if not wanted.intersection(node.output) - set(last) or node.op_type == "Shape":
            continue
        if not _WEIGHTED.search(node.op_type):
            wanted |= set(node.input)
            continue
        for name in node.input[:2]:
            while name in makers and makers[name].input and name not in values:
                name = makers[name].input[0]
            if name in values:
                last.setdefault(name, node)
    return last


def _joined(model: Any, parts: list[str], values: dict[str, np.ndarray]) -> str:
    """Make the graph put two values side by side, and split them again where they are read."""
    whole, nodes = "mcbm_joined", list(model.graph.node)
    halves = {part: f"mcbm_half{number}" for number, part in enumerate(parts)}
    for node in nodes:
        node.input[:] = [halves.get(name, name) for name in node.input]
    count = {"num_outputs": 2} if opset_of(model) >= 18 else {}
    model.graph.node.append(helper.make_node("Concat", parts, [whole], axis=1))
    model.graph.node.append(helper.make_node("Split", [whole], halves.values(), axis=1, **count))
    model.CopyFrom(_sorted(model))
    values[whole] = np.concatenate([values[part] for part in parts], axis=1)
    return whole


def _sorted(model: Any) -> Any:
    unsorted = onnx_ir.from_proto(model)
    unsorted.graph.sort()
    return onnx_ir.to_proto(unsorted)


def _input(graph: Any, open_size: Callable[[], tuple[int, int]]) -> tuple[Any, Shape, bool]:
    stored = {initializer.name for initializer in graph.initializer}
    inputs = [graph_input for graph_input in graph.input if graph_input.name not in stored]
    sizes = [axis.dim_value for axis in inputs[0].type.tensor_type.shape.dim] if inputs else []
    if len(inputs) != 1 or len(sizes) != 4 or sizes[0] > 1:
        raise McbmError("It must have one input: a batch of pictures, of any number or of one.")
    channels_last = sizes[3] in (1, 3) and sizes[1] not in (1, 3)
    channels, *sides = (sizes[3], *sizes[1:3]) if channels_last else sizes[1:]
    if min(sides) <= 0:
        sides = [
            stated if stated > 0 else side for stated, side in zip(sides, open_size(), strict=True)
        ]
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
    model: Any, logits: str, features: str, values: dict[str, np.ndarray]
) -> tuple[np.ndarray, np.ndarray] | None:
    """Measure the weight and bias from the features to the logits, if that step is linear."""
    if (given := values[features]).size > MOST_FEATURES:
        return None
    for node in reversed(_ancestors(model.graph, logits)):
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
        for x in (0 * trial, trial, *np.eye(given.size, dtype=bool))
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
    model = _sorted(onnx.load(path, format="protobuf"))  # Converters may put their casts last.
    if (opset := opset_of(model)) < 11:
        model = onnx.version_converter.convert_version(model, 11) if opset else model
    return model


def opset_of(model: Any) -> int:
    return next(
        (opset.version for opset in model.opset_import if opset.domain in ("", "ai.onnx")), 0
    )
