"""Files and objects of other frameworks, and the line that turns each into an ONNX file."""

import zipfile
from pathlib import Path

import torch

from mcbm.runtime.errors import McbmError

_TRACED = "(torch.zeros(1, 3, 224, 224),), 'model.onnx', dynamo=False"
_FROM_KERAS = (  # Keras exports only a model that has been called.
    "model(keras.ops.zeros((1, *model.input_shape[1:]))); model.export('model.onnx', format='onnx')"
)
_OBJECT_EXPORTS = {
    "TorchScript": f"torch.onnx.export(model, {_TRACED})",
    "torch.export": "torch.onnx.export(exported_program, f='model.onnx')",
    "Keras": _FROM_KERAS,
    "Ultralytics": "model.export(format='onnx')",
}
_EXPORTS = {
    "TorchScript": f"torch.onnx.export(torch.jit.load(FILE), {_TRACED})",
    "torch.export": "torch.onnx.export(torch.export.load(FILE), f='model.onnx')",
    "Keras": "model = keras.saving.load_model(FILE, compile=False); " + _FROM_KERAS,
    "TensorFlow": "python -m tf2onnx.convert --saved-model FILE --output model.onnx",
    "Ultralytics": "yolo export model=FILE format=onnx",
}


def refuse_file(path: Path) -> None:
    """Stop at a model that only its own framework can open, and not without running code."""
    if kind := _kind_of(path):
        raise _refusal(str(path), kind, _EXPORTS[kind].replace("FILE", repr(str(path))))


def refuse_object(model: object) -> None:
    libraries = {kind.__module__.partition(".")[0] for kind in type(model).__mro__}
    traced = isinstance(model, torch.fx.GraphModule) and hasattr(model, "range_constraints")
    kinds = {
        "TorchScript": isinstance(model, torch.jit.ScriptModule),
        "torch.export": traced or isinstance(model, torch.export.ExportedProgram),
        "Keras": bool(libraries & {"keras", "tf_keras"}),
        "Ultralytics": "ultralytics" in libraries and hasattr(model, "predictor"),
    }
    if kind := next(filter(kinds.get, kinds), None):
        raise _refusal("The backbone", kind, _OBJECT_EXPORTS[kind])


def _refusal(what: str, kind: str, line: str) -> McbmError:
    return McbmError(
        f"{what} is a {kind} model. Export it to ONNX, and pass that file as --backbone:\n  {line}"
    )


def _kind_of(path: Path) -> str | None:
    if path.is_dir():
        return "TensorFlow" if (path / "saved_model.pb").is_file() else None
    if path.suffix.lower() in (".keras", ".h5", ".hdf5"):
        return "Keras"
    if not zipfile.is_zipfile(path):
        return None
    with zipfile.ZipFile(path) as archive:
        files = {name.rpartition("/")[2]: name for name in archive.namelist()}
        if files.keys() & {"archive_format", "serialized_exported_program.json"}:
            return "torch.export"
        if "constants.pkl" in files:
            return "TorchScript"
        if "data.pkl" not in files:
            return "Keras" if "config.json" in files else None
        with archive.open(files["data.pkl"]) as file:
            start = file.read(2**20)
    return "Ultralytics" if b"ultralytics.nn." in start or b"models.yolo" in start else None
