"""Stages: functions of explicit data, whose results are stored under a hash of their arguments."""

import inspect
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, Generic, ParamSpec, TypeVar

from mcbm import progress
from mcbm.recipe import RECIPE
from mcbm.store import migrate, records

P = ParamSpec("P")
T = TypeVar("T")


@dataclass(frozen=True)
class _Stored(Generic[T]):
    result: T
    warnings: list[str]


def stage(name: str, version: int | None = None) -> Callable[[Callable[P, T]], Callable[P, T]]:
    """Mark a function as a stage. Its results hold until the recipe or any of mcbm's code changes.

    Only a stage whose results must outlast that, in `learned/`, has a `version`.
    """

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
            if function in self.given:
                return self.given[function]
            path = self._file(function, args, kwargs)
            with suppress(records.DamagedError):
                kept = _load(path, function)
                for warning in kept.warnings:
                    progress.warn(warning)
                return kept.result
            with progress.collect_warnings() as warnings:
                result = function(*args, **kwargs)
            records.save(path, _Stored(result, warnings))
            # Read it back, so that a fresh run and a resumed one go on from the very same tensors.
            return _load(path, function).result

        return call

    def _file(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Path:
        name, version = vars(function)["stage"]
        bound = inspect.signature(function).bind(*args, **kwargs)
        bound.apply_defaults()
        made_by = (RECIPE, _code()) if version is None else version
        digest = records.key(function.__name__, made_by, migrate.keyed(bound.arguments))
        return self.folder / f"{name}-{digest}.safetensors"


@cache
def _code() -> str:
    files = sorted(Path(__file__).parents[1].rglob("*.py"))
    return records.key([file.read_text("utf-8") for file in files])


def _load(path: Path, function: Callable[..., T]) -> _Stored[T]:
    kind: Any = _Stored
    lasting = vars(function)["stage"][1] is not None
    migrated = migrate.layers if lasting else lambda record: record
    return records.load(path, kind[function.__annotations__["return"]], migrated)
