"""Dataclasses of tensors and plain values, as checksummed safetensors files.

NumPy arrays count as tensors, and a record that has only those is handled without importing torch.
"""

import dataclasses
import hashlib
import json
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar, cast

import numpy as np
import pydantic
import safetensors.numpy

from mcbm.fields import is_stored
from mcbm.runtime.errors import McbmError, brief
from mcbm.store.files import atomic

if TYPE_CHECKING:
    import torch

T = TypeVar("T")
_Tensors = dict[str, Any]

_TENSOR, _RECORD = "$tensor", "record"
_LONGEST_HEADER = 2**25  # safetensors allows 100 MB, so a longer record becomes a tensor of bytes
_PLAIN = (str, int, float, bool)
_WITH_TENSORS = pydantic.ConfigDict(arbitrary_types_allowed=True)


class DamagedError(McbmError):
    """A stored file is missing, or is not what was written."""

    def __init__(self, path: Path, cause: str) -> None:
        super().__init__(
            f"{path} is damaged ({cause}). Restore it from a copy, or run the command that made "
            "it again."
        )


def key(*parts: object) -> str:
    """Hash any mix of dataclasses, tensors, plain values and objects with a `cache_key`."""
    tensors: _Tensors = {}
    return _checksum(json.dumps(_flatten(parts, tensors)), tensors)


def save(path: Path, record: object) -> None:
    tensors: _Tensors = {}
    text = json.dumps(_flatten(record, tensors))
    metadata = {"record": text, "checksum": _checksum(text, tensors)}
    if len(text) > _LONGEST_HEADER:
        tensors[_RECORD], metadata["record"] = np.frombuffer(bytearray(text, "ascii"), np.uint8), ""
    with atomic(path) as partial:
        partial.write_bytes(_as_file(tensors, metadata))


def _as_file(tensors: _Tensors, metadata: dict[str, str]) -> bytes:
    if all(isinstance(tensor, np.ndarray) for tensor in tensors.values()):
        return safetensors.numpy.save(tensors, metadata)
    import torch
    from safetensors.torch import save

    return save({name: torch.as_tensor(tensor) for name, tensor in tensors.items()}, metadata)


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, KeyError, TypeError, ValueError, safetensors.SafetensorError) as error:
        raise DamagedError(path, brief(error)) from error


def peek(path: Path, field: str) -> Any:
    """Return one plain field of a small record, without reading its tensors."""
    with _reading(path), safetensors.safe_open(path, "pt") as file:
        return json.loads(file.metadata()["record"])[field]


def peek_rows(path: Path, field: str, rows: list[int]) -> "torch.Tensor":
    """Return some rows of one tensor of a record, without reading the others."""
    with _reading(path), safetensors.safe_open(path, "pt") as file:
        return file.get_tensor(json.loads(file.metadata()["record"])[field][_TENSOR])[rows]


def load_plain(path: Path, framework: str = "numpy") -> Any:
    """Return a record as dicts, lists and arrays."""
    with _reading(path):
        with safetensors.safe_open(path, framework) as file:
            metadata = file.metadata()
            tensors = {name: _copy(file.get_tensor(name)) for name in file.keys()}  # noqa: SIM118
        text = metadata["record"] or np.asarray(tensors.pop(_RECORD)).tobytes().decode()
        if _checksum(text, tensors) != metadata["checksum"]:
            raise ValueError("its checksum does not match")
        return json.loads(
            text,
            object_hook=lambda item: tensors[item[_TENSOR]] if list(item) == [_TENSOR] else item,
        )


def load(path: Path, kind: type[T], migrated: Callable[[Any], Any] = lambda plain: plain) -> T:
    plain = load_plain(path, "pt")
    with _reading(path):
        return _adapter(cast(Any, kind)).validate_python([migrated(plain)])[0]


@cache
def _adapter(kind: Any) -> pydantic.TypeAdapter[Any]:
    # A dataclass takes pydantic's settings only from a type that contains it.
    return pydantic.TypeAdapter(list[kind], config=_WITH_TENSORS)


def load_all(paths: Iterable[Path], kind: type[T]) -> Iterator[T]:
    """Yield the records that are not damaged."""
    for path in sorted(paths):
        with suppress(DamagedError):
            yield load(path, kind)


def _copy(tensor: Any) -> Any:
    if isinstance(tensor, np.ndarray):
        return tensor.copy()
    return tensor.detach().cpu().clone(memory_format=sys.modules["torch"].contiguous_format)


def _flatten(value: object, tensors: _Tensors) -> object:
    """Return `value` as JSON data, with its tensors moved to `tensors`."""
    if value is None or type(value) in _PLAIN:
        return value
    value = getattr(value, "cache_key", value)
    if hasattr(value, "__dlpack__"):
        name = str(len(tensors))
        tensors[name] = _copy(value)
        return {_TENSOR: name}
    if dataclasses.is_dataclass(value):
        value = {
            field.name: getattr(value, field.name)
            for field in dataclasses.fields(value)
            if is_stored(field, getattr(value, field.name))
        }
    if isinstance(value, dict):
        return {name: _flatten(item, tensors) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [_flatten(item, tensors) for item in value]
    return str(value) if isinstance(value, Path) else value


def _checksum(text: str, tensors: _Tensors) -> str:
    digest = hashlib.sha256(text.encode())
    for _, tensor in sorted(tensors.items()):
        dtype, flat = str(tensor.dtype).removeprefix("torch."), tensor.reshape(-1)
        digest.update(f"torch.{dtype}{tuple(tensor.shape)}".encode())
        if len(flat):
            plain = isinstance(flat, np.ndarray)
            digest.update(
                flat.data if plain else flat.view(sys.modules["torch"].uint8).numpy().data
            )
    return digest.hexdigest()[:24]
