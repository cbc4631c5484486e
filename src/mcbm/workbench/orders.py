"""Carrying out the page's orders on a run."""

import re
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import Any

from mcbm.editing.edits import Edit
from mcbm.errors import McbmError
from mcbm.run import Run
from mcbm.store.records import key
from mcbm.store.run import BusyError
from mcbm.workbench.requests import Order
from mcbm.workflows.edit import with_lessons
from mcbm.workflows.locate import locate_photos
from mcbm.workflows.saved import read_fitted, read_saved

BATCHED = ("name_region", "rename", "relabel", "exclude")
"""Orders that come in quick succession. Those of one action that wait together share a refit."""


def last_key(edits: list[Edit]) -> str:
    """Names the edit that an undo would take back."""
    return key(len(edits), edits[-1:])


class OrderedRun(Run):
    def carry_out(self, orders: list[Order]) -> list[dict[str, Any]]:
        """Return each one's result: an "error", or the main measure before and after them all."""
        errors: dict[int, str] = {}
        self._change = {}
        with self.batch() if len(orders) > 1 else nullcontext():
            for i, order in enumerate(orders):
                try:
                    self._one(order)
                except BusyError:
                    raise
                except McbmError as error:
                    errors[i] = str(error)
        result = {}
        if self._change:
            result = _outcome(self._change) | {"edit": last_key(read_saved(self._folder).edits)}
        return [{"error": errors[i]} if i in errors else result for i in range(len(orders))]

    def _one(self, order: Order) -> object:
        names = order.names
        return {
            "rename": lambda: self.rename(names[0], order.new),
            "drop": lambda: self.drop(*names),
            "merge": lambda: self.merge(*names, name=order.new or None),
            "rule": lambda: self.rule(names[0], order.label, order.rule),
            "name_region": lambda: self.name_region(order.region, order.new),
            "relabel": lambda: self.relabel({self._path(order): order.label}),
            "exclude": lambda: self.exclude(self._path(order)),
            "remove_shortcuts": lambda: self.remove_shortcuts(*names),
            "undo": lambda: self._undo_if_last(order.last),
            "learn": self._learn,
            "inspect": self.inspect,
            "locate": lambda: self._locate(order.folder),
        }[order.action]()

    def _path(self, order: Order) -> str:
        batch, folder = self._batch, self._folder
        photos = (batch.fitted if batch else read_fitted(folder, read_saved(folder))).dataset.photos
        if not (0 <= order.photo < len(photos) and photos.digests[order.photo] == order.digest):
            raise McbmError("The run does not have that photo, or has been fitted again since.")
        return photos.paths[order.photo]

    def _learn(self) -> None:
        edits = read_saved(self._folder).edits
        if with_lessons(self._folder, edits) != edits:
            with self.batch():  # Every batch takes in the stored answers, also an empty one.
                pass

    def _undo_if_last(self, last: str) -> None:
        with self._editing() as editor:
            if last_key(editor.edits) != last:
                raise McbmError("The run has changed since, so nothing was undone.")
            editor.undo()

    def _locate(self, folder: str) -> None:
        if not folder.strip() or "\0" in folder:
            raise McbmError("Give the folder that now holds the photos.")
        with self._folder.writing():
            locate_photos(self._folder, Path(folder.strip()).expanduser().absolute())
            with suppress(McbmError):  # Some photos may still be missing.
                self._write_report(read_saved(self._folder))


def _without_figures(warning: str) -> str:
    return re.sub(r"[-+]?[\d.]+", "", warning)


def _outcome(change: dict[str, Any]) -> dict[str, Any]:
    before, after = change["before"], change["after"]
    known = {_without_figures(warning) for warning in before["warnings"]}
    return {
        "before": before[after["main_measure"]],
        "after": after[after["main_measure"]],
        "warnings": [own for own in after["warnings"] if _without_figures(own) not in known],
        "shortcuts": change.get("shortcuts", []),
    }
