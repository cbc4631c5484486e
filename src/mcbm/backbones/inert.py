"""Unpickling in which nothing that a file names is imported or called, but for tensors.

torch's `weights_only` cannot read pickle protocols 4 and 5, nor pass over unknown classes.
"""

import io
import pickle
import sys
from collections import OrderedDict
from pathlib import Path
from typing import Any

import torch

_BUILDERS = ("_rebuild_tensor", "_rebuild_tensor_v2", "_rebuild_tensor_v3")


class _Inert(dict):
    """Takes the place of any class or function. It keeps what a dictionary would hold."""

    def __init__(self, *arguments: Any, **_: Any) -> None:
        self.update(*[argument for argument in arguments[:1] if isinstance(argument, dict)])

    def __setstate__(self, state: Any) -> None:
        if isinstance(state, dict) and isinstance(state.get("data"), dict):  # a UserDict
            self.update(state["data"])

    def __hash__(self) -> int:  # type: ignore[override]
        return id(self)

    def __call__(self, *_: Any) -> "_Inert":
        return _Inert()

    def extend(self, _: Any) -> None:
        pass

    append = add = extend


class Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        """Functions and classes are new each time, so a file cannot change shared ones."""
        if (module, name) == ("collections", "OrderedDict"):
            return OrderedDict
        if module == "torch" and isinstance(dtype := vars(torch).get(name), torch.dtype):
            return dtype
        if module == "torch._utils" and name in _BUILDERS:
            return lambda *arguments: getattr(torch._utils, name)(*arguments)
        if module == "torch._utils" and name.startswith("_rebuild_parameter"):
            return lambda tensor, *_: tensor
        if (module, name) == ("torch._tensor", "_rebuild_from_type_v2"):
            return lambda build, _kind, arguments, _state: build(*arguments)
        return type("Inert", (_Inert,), {})


def load(file: Any, **options: Any) -> Any:
    return Unpickler(file, **options).load()


def read(path: Path) -> Any:
    """torch would run a TorchScript archive, and unpack a tar file that is given by its name."""
    with path.open("rb") as file:
        zipped = file.read(4) == b"PK\x03\x04"
    if zipped and "constants.pkl" in torch.PyTorchFileReader(str(path)).get_all_records():
        raise ValueError("TorchScript")
    source = path if zipped else io.BytesIO(path.read_bytes())
    return torch.load(source, "cpu", sys.modules[__name__], weights_only=False)
