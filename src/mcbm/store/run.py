"""The run folder: its format version and its single writer."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import filelock

from mcbm.runtime.errors import McbmError, brief
from mcbm.store import migrate, records
from mcbm.store.files import PARTIAL, remove, together, write_text
from mcbm.store.migrate import FORMAT

MODEL_FILE = "model.safetensors"
LEARNED = "learned"
"""The folder of what edits have learned from photos, which may be gone by the next edit."""
_LOCK = ".lock"


class BusyError(McbmError):
    """Another process is writing to the folder."""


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
            raise BusyError(
                f"Another mcbm process is writing to {self.path}. Wait for it to end, "
                "or use another folder."
            ) from None
        with lock:
            for left_over in list(self.path.rglob(f"{PARTIAL}*")):
                remove(left_over)
            if not self.marker.exists():
                write_text(self.marker, marker_text({}))
            yield

    def model_file(self) -> Path:
        self.check()
        if not (self.path / MODEL_FILE).exists():
            raise McbmError(
                f"{self.path} has no {MODEL_FILE}: its fit has not finished, or the file was lost. "
                "Run the same `mcbm fit` again."
            )
        return self.path / MODEL_FILE

    def publish(
        self, stored: Mapping[str, object], metrics: object, report: str | None, marker: str
    ) -> None:
        """Write these records and texts in full, before anything that was there is replaced."""
        texts = {"metrics.json": json.dumps(metrics, indent=2) + "\n"}
        texts |= {"report.html": report} if report else {}
        paths = (self.marker, *(self.path / name for name in (*stored, *texts)))
        with together(*paths) as (new_marker, *others):
            new_marker.write_text(marker)
            for partial, record in zip(others, stored.values(), strict=False):
                records.save(partial, record)
            for partial, text in zip(others[len(stored) :], texts.values(), strict=True):
                partial.write_text(text, encoding="utf-8", errors="replace")

    def upgrade(self) -> None:
        """Mark a run as having this format, so that an older release leaves it alone."""
        if json.loads(self.marker.read_bytes())["format"] < FORMAT:
            write_text(self.marker, marker_text(self.kept_settings()))

    def kept_settings(self) -> dict[str, Any]:
        """Return the settings that a later fit keeps unless it is given others."""
        if not self.marker.exists():
            return {}
        self.check()
        return migrate.kept_settings(json.loads(self.marker.read_bytes()), self.path)


def marker_text(kept_settings: dict[str, Any]) -> str:
    return json.dumps({"made_by": "mcbm", "format": FORMAT, "settings": kept_settings}) + "\n"
