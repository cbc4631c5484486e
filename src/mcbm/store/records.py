"""Dataclasses of tensors and plain values, as checksummed safetensors files."""

import dataclasses
import hashlib
import json
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import pydantic
import safetensors.torch
import torch

from mcbm.errors import McbmError, brief
from mcbm.fields import is_stored
from mcbm.store.files import atomic

T = TypeVar("T")

_TENSOR = "$tensor"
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
    tensors: dict[str, torch.Tensor] = {}
    return _checksum(json.dumps(_flatten(parts, tensors)), tensors)


def save(path: Path, record: object) -> None:
    tensors: dict[str, torch.Tensor] = {}
    text = json.dumps(_flatten(record, tensors))
    metadata = {"record": text, "checksum": _checksum(text, tensors)}
    with atomic(path) as partial:
        partial.write_bytes(safetensors.torch.save(tensors, metadata))


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, KeyError, TypeError, ValueError, safetensors.SafetensorError) as error:
        raise DamagedError(path, brief(error)) from error


def peek(path: Path, field: str) -> Any:
    """Return one plain field of a record, without reading its tensors."""
    with _reading(path), safetensors.safe_open(path, "pt") as file:
        return json.loads(file.metadata()["record"])[field]


def peek_rows(path: Path, field: str, rows: Iterable[int]) -> list[torch.Tensor]:
    """Return some rows of one tensor of a record, without reading the others."""
    with _reading(path), safetensors.safe_open(path, "pt") as file:
        tensor = file.get_slice(json.loads(file.metadata()["record"])[field][_TENSOR])
        return [tensor[row : row + 1][0].clone() for row in rows]


def load(path: Path, kind: type[T]) -> T:
    with _reading(path):
        with safetensors.safe_open(path, "pt") as file:
            metadata = file.metadata()
            tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
        if _checksum(metadata["record"], tensors) != metadata["checksum"]:
            raise ValueError("its checksum does not match")
        plain = json.loads(
            metadata["record"],
            object_hook=lambda item: tensors[item[_TENSOR]] if list(item) == [_TENSOR] else item,
        )
        # A dataclass takes pydantic's settings only from a type that contains it.
        wrapped: Any = list[kind]  # type: ignore[valid-type]
        return pydantic.TypeAdapter(wrapped, config=_WITH_TENSORS).validate_python([plain])[0]


def load_all(paths: Iterable[Path], kind: type[T]) -> Iterator[T]:
    """Yield the records that are not damaged."""
    for path in sorted(paths):
        with suppress(DamagedError):
            yield load(path, kind)


def _flatten(value: object, tensors: dict[str, torch.Tensor]) -> object:
    """Return `value` as JSON data, with its tensors moved to `tensors`."""
    value = getattr(value, "cache_key", value)
    if isinstance(value, np.ndarray):
        value = torch.tensor(value)
    if isinstance(value, torch.Tensor):
        name = str(len(tensors))
        tensors[name] = value.detach().cpu().clone(memory_format=torch.contiguous_format)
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


def _checksum(text: str, tensors: dict[str, torch.Tensor]) -> str:
    digest = hashlib.sha256(text.encode())
    for _, tensor in sorted(tensors.items()):
        digest.update(f"{tensor.dtype}{tuple(tensor.shape)}".encode())
        if tensor.numel():
            digest.update(tensor.reshape(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()[:24]
