"""The run folder: its format version, its single writer and its resumable stages."""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, TypeVar

import filelock

from mcbm import progress
from mcbm.errors import McbmError, brief
from mcbm.store import records
from mcbm.store.files import PARTIAL, remove, write_text

T = TypeVar("T")

FORMAT = 1
_LOCK = ".lock"


@dataclass(frozen=True)
class _Stage(Generic[T]):
    result: T
    warnings: list[str]


class Folder:
    """A folder that mcbm owns, marked as such by `<kind>.json`."""

    def __init__(self, path: str | Path, kind: str = "run") -> None:
        self.path = Path(path)
        self.kind = kind
        self.marker = self.path / f"{kind}.json"

    def check(self) -> None:
        """Raise unless this is a folder of our kind, in a format that this version reads."""
        if not self.marker.is_file():
            raise McbmError(
                f"{self.path} is not an mcbm {self.kind}: it has no {self.marker.name}. "
                "Give a folder that was written with --out."
            )
        try:
            marker = json.loads(self.marker.read_bytes())
            if marker["made_by"] != "mcbm":
                raise ValueError("another program wrote it")
            newer = marker["format"] > FORMAT
        except (ValueError, KeyError, TypeError) as error:
            raise McbmError(
                f"{self.marker} is damaged, or is not mcbm's ({brief(error)}). "
                "Restore it, or use another folder."
            ) from error
        if newer:
            raise McbmError(
                f"{self.path} has format {marker['format']}, which is newer than this mcbm's "
                f"({FORMAT}). Upgrade mcbm."
            )

    def check_writable(self) -> None:
        """Raise if writing here would overwrite something that is not ours."""
        if self.marker.exists():
            self.check()
        elif self.path.is_file() or any(
            not item.name.startswith((_LOCK, PARTIAL, ".DS_Store")) for item in self.path.glob("*")
        ):
            raise McbmError(
                f"{self.path} exists and is not an mcbm {self.kind}, so it is left as it is. "
                "Give --out a new or empty folder."
            )

    @contextmanager
    def writing(self) -> Iterator[None]:
        """Create the folder if need be, and be its only writer."""
        self.check_writable()
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            lock = filelock.FileLock(self.path / _LOCK).acquire(blocking=False)
        except filelock.Timeout:
            raise McbmError(
                f"Another mcbm process is writing to {self.path}. Wait for it to end, "
                "or use another folder."
            ) from None
        with lock:
            for left_over in list(self.path.rglob(f"{PARTIAL}*")):
                remove(left_over)
            if not self.marker.exists():
                write_text(self.marker, json.dumps({"made_by": "mcbm", "format": FORMAT}) + "\n")
            yield

    def _stage_file(self, name: str, inputs: object) -> Path:
        return self.path / "stages" / f"{name}-{records.key(inputs)}.safetensors"

    def has_stage(self, name: str, inputs: object) -> bool:
        with suppress(records.DamagedError):
            records.load(self._stage_file(name, inputs), dict)
            return True
        return False

    def stage(self, name: str, inputs: object, kind: type[T], compute: Callable[[], T]) -> T:
        """Return the stored result for these inputs, with its warnings, or compute and store it."""
        path = self._stage_file(name, inputs)
        stored: Any = _Stage[kind]  # type: ignore[valid-type]
        with suppress(records.DamagedError):
            stage = records.load(path, stored)
            for warning in stage.warnings:
                progress.warn(warning)
            return stage.result
        with progress.collect_warnings() as warnings:
            result = compute()
        records.save(path, _Stage(result, warnings))
        # Read it back, so that a fresh run and a resumed one go on from the very same tensors.
        return records.load(path, stored).result
