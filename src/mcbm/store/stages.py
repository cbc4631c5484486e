"""Stages: functions of explicit data, whose results are stored under a hash of their arguments."""

import inspect
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, ParamSpec, TypeVar

from mcbm import progress
from mcbm.store import migrate, records

P = ParamSpec("P")
T = TypeVar("T")


@dataclass(frozen=True)
class _Stored(Generic[T]):
    result: T
    warnings: list[str]


def stage(name: str, version: int) -> Callable[[Callable[P, T]], Callable[P, T]]:
    """Mark a function as a stage. Raise its version when the same arguments give another result."""

    def mark(function: Callable[P, T]) -> Callable[P, T]:
        vars(function)["stage"] = name, version
        return function

    return mark


class Stages:
    """`cached(function)(arguments)` returns the stored result, or computes and stores it."""

    def __init__(self, run: Path, folder: str = "stages") -> None:
        self.folder = run / folder
        self.given: dict[Callable[..., Any], Any] = {}
        """Results to take as they are, whatever the arguments."""

    def __call__(self, function: Callable[P, T]) -> Callable[P, T]:
        def call(*args: P.args, **kwargs: P.kwargs) -> T:
            if (result := self.stored(function, *args, **kwargs)) is not None:
                return result
            with progress.collect_warnings() as warnings:
                result = function(*args, **kwargs)
            path = self._file(function, args, kwargs)
            records.save(path, _Stored(result, warnings))
            # Read it back, so that a fresh run and a resumed one go on from the very same tensors.
            return _load(path, function).result

        return call

    def stored(self, function: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T | None:
        """Return the stored result, if there is one, and repeat its warnings."""
        if function in self.given:
            return self.given[function]
        with suppress(records.DamagedError):
            kept = _load(self._file(function, args, kwargs), function)
            for warning in kept.warnings:
                progress.warn(warning)
            return kept.result
        return None

    def _file(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Path:
        name, version = vars(function)["stage"]
        bound = inspect.signature(function).bind(*args, **kwargs)
        bound.apply_defaults()
        digest = records.key(function.__name__, version, bound.arguments)
        return self.folder / f"{name}-{digest}.safetensors"


def _load(path: Path, function: Callable[..., T]) -> _Stored[T]:
    kind: Any = _Stored
    return records.load(path, kind[function.__annotations__["return"]], migrate.layers)
