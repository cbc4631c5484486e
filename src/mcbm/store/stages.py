"""Stages: functions of explicit data, whose results are stored under a hash of their arguments."""

import inspect
import shutil
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, Generic, ParamSpec, TypeVar

from mcbm import progress
from mcbm.recipe import RECIPE
from mcbm.store import migrate, records
from mcbm.store.files import atomic, cache_folder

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

    def __init__(self, run: Path, folder: str = "stages", dry: bool = False) -> None:
        """A `dry` run leaves its results in the cache, where the run's next fit finds them."""
        self.folder, self._dry = run / folder, dry

    def __call__(self, function: Callable[P, T]) -> Callable[P, T]:
        def call(*args: P.args, **kwargs: P.kwargs) -> T:
            path = self._file(function, args, kwargs)
            if not path.exists() and (spare := self._spare(path)).exists():
                if self._dry:
                    path = spare
                else:
                    with atomic(path) as partial:
                        shutil.move(spare, partial)
            with suppress(records.DamagedError):
                kept = _load(path, function)
                for warning in kept.warnings:
                    progress.warn(warning)
                return kept.result
            with progress.collect_warnings() as warnings:
                result = function(*args, **kwargs)
            path = self._spare(path) if self._dry else path
            records.save(path, _Stored(result, warnings))
            # Read it back, so that a fresh run and a resumed one go on from the very same tensors.
            return _load(path, function).result

        return call

    def _spare(self, file: Path) -> Path:
        return cache_folder("stages") / f"{records.key(self.folder.resolve())}-{file.name}"

    def _file(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Path:
        name, version = vars(function)["stage"]
        bound = inspect.signature(function).bind(*args, **kwargs)
        bound.apply_defaults()
        made_by = (RECIPE, _code()) if version is None else version
        arguments = bound.arguments if version is None else migrate.keyed(bound.arguments)
        digest = records.key(function.__name__, made_by, arguments)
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
