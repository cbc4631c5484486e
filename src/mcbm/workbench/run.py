"""A run as the workbench keeps it open: quick to read, and edited in the background."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any, Self

import torch

from mcbm import progress
from mcbm.api import load
from mcbm.concepts.corrections import corrected
from mcbm.editing.edits import Edit
from mcbm.errors import brief
from mcbm.model.model import Model
from mcbm.report.content import ReportContent
from mcbm.store.files import stamp
from mcbm.store.records import key
from mcbm.store.run import MODEL_FILE
from mcbm.workbench.orders import OrderedRun, last_key
from mcbm.workbench.pictures import picture
from mcbm.workbench.requests import Answer, MapQuery, Order, PhotoQuery
from mcbm.workbench.snapshot import Snapshot
from mcbm.workbench.teaching import Teaching
from mcbm.workbench.upload import explain_upload
from mcbm.workbench.worker import Worker
from mcbm.workflows.edit import with_lessons
from mcbm.workflows.findings import FINDINGS_FILE, current_findings
from mcbm.workflows.saved import Saved, read_fitted, read_saved

QUIET = 20.0
"""Seconds after the last answer at which the heads are refitted unasked."""
_MOST_CHECKED, _CHECK_EVERY = 5000, 5.0  # photos, seconds


def _unseen() -> Any:
    """A request's progress has nowhere to be shown."""
    return progress.watched_by(lambda *_: None)


def _pending(now: Snapshot, edits: list[Edit]) -> list[Edit]:
    """Return the lessons that the model has not taken in."""
    learned = {edit.lesson for edit in now.saved.edits}
    return [edit for edit in edits if edit.lesson and edit.lesson not in learned]


def _taught(now: Snapshot, pending: list[Edit]) -> dict[str, int]:
    answers = dict(now.saved.answers)
    for edit in pending:
        answers[edit.new or ""] = answers.get(edit.new or "", {}) | edit.answers
    return {name: len(own) for name, own in answers.items()}


class OpenRun(OrderedRun):
    """Requests read a `Snapshot`. Only the worker edits the run, and replaces the snapshot."""

    def __init__(self, path: Path, *, backbone: str | None = None, device: str = "auto") -> None:
        super().__init__(path, backbone=backbone, device=device)
        self._now = self._without_features("opening", read_saved(self._folder))
        self._problem: str | None = None
        self._moved: dict[str, Any] | None = None
        self._teaching = Teaching(self._folder)
        self._worker = Worker(self._folder.path, self._refresh, self.carry_out)
        self._checked_at, self._answered_at = -_CHECK_EVERY, -QUIET
        self._offered: list[Edit] = []
        """The edits for which a refit was last ordered unasked."""
        self._model: tuple[str, Model] | None = None
        self._explaining = threading.Lock()

    @contextmanager
    def working(self) -> Iterator[Self]:
        self._worker.start(patience=10)
        try:
            yield self
        finally:
            self._worker.stop(patience=3)

    def status(self) -> dict[str, Any]:
        worker = self._worker
        jobs, now = worker.jobs.recent(), self._now
        edits = with_lessons(self._folder, now.saved.edits)
        pending = _pending(now, edits)
        return {
            "run": key(str(self._folder.path.resolve())),
            "version": now.version,
            "problem": self._problem,
            "moved": self._moved,
            "step": worker.step,
            "jobs": [
                job._asdict() | {"title": str(job.order), "order": job.order.model_dump()}
                for job in jobs
            ],
            "unlearned": sum(len(edit.answers) for edit in pending),
            "last": {"text": str(edits[-1]), "key": last_key(edits)} if edits else None,
            "taught": list(_taught(now, pending).items()),
        }

    def summary(self) -> dict[str, Any]:
        return self._now.summary

    def photos(self, query: PhotoQuery) -> dict[str, Any]:
        return self._now.photos(query)

    def photo(self, row: int) -> dict[str, Any] | None:
        return self._now.photo(row)

    def picture(self, row: int, large: bool) -> bytes:
        return picture(self._now.dataset.photos, row, large)

    def maps(self, query: MapQuery) -> dict[int, list[str | None]]:
        with _unseen():
            return self._now.maps(query)

    def explain(self, content: bytes) -> dict[str, Any]:
        with self._explaining:
            if self._model is None or self._model[0] != self._now.version:
                version = self._now.version
                model = load(self._folder.path, backbone=self._own, device=self._device)
                self._model = version, model
            return explain_upload(self._model[1], content)

    def questions(self, name: str) -> list[int]:
        with _unseen():
            return self._teaching.questions(self._now, name)

    def lesson(self, name: str, shown: list[int]) -> dict[str, Any]:
        with _unseen():
            return self._teaching.lesson(self._now, name, shown)

    def answer(self, answer: Answer) -> None:
        self._answered_at = time.monotonic()
        self._teaching.store(self._now, answer)

    def submit(self, order: Order) -> int:
        return self._worker.submit(order)

    def _refresh(self) -> None:
        """Catch up with the run's folder, whoever changed it."""
        files = [self._folder.path / name for name in (MODEL_FILE, FINDINGS_FILE)]
        if time.monotonic() - self._checked_at > _CHECK_EVERY:
            self._look_for_photos()
        version = key([stamp(file) for file in files if file.exists()], bool(self._moved))
        if version != self._now.version:
            self._load(version)
            self._look_for_photos()
        edits = with_lessons(self._folder, self._now.saved.edits)
        quiet = time.monotonic() - self._answered_at > QUIET and not self._worker.jobs.waiting()
        if quiet and self._now.features and edits not in (self._now.saved.edits, self._offered):
            self._offered = edits
            self.submit(Order(action="learn"))

    def _load(self, version: str) -> None:
        saved = self._now.saved
        try:
            saved = read_saved(self._folder)
            fitted, features = self._features(saved)
            # Requests get a backbone of their own, since the worker may be using its one.
            features = replace(features, extractor=cache(lambda: self._extractor(saved, fitted)))
            content = replace(self._content(saved), features=features)
            self._now = Snapshot(version, saved, fitted, content, self._steps(saved))
            self._problem = None
        except Exception as error:  # The worker goes on, and the page says what is wrong.
            self._problem = brief(error)
            self._now = self._without_features(version, saved)

    def _without_features(self, version: str, saved: Saved) -> Snapshot:
        fitted = read_fitted(self._folder, saved)
        dataset, used = corrected(fitted.dataset, saved.corrections)
        content = ReportContent(
            saved.parts,
            fitted.draft,
            dataset,
            torch.empty(0, len(saved.parts.concepts)),
            fitted.black_box_test,
            saved.aucs,
            saved.metrics,
            fitted.settings,
            excluded=frozenset((~used).nonzero()[:, 0].tolist()),
            findings=current_findings(self._folder, saved, fitted.dataset, pictures=True),
            accuracies=saved.history,
        )
        return Snapshot(version, saved, fitted, content, self._steps(saved))

    def _look_for_photos(self) -> None:
        paths = self._now.dataset.photos.paths
        sample = paths[:: 1 + len(paths) // _MOST_CHECKED]
        gone = [path for path in sample if not Path(path).is_file()]
        self._moved = {"share": len(gone) / len(sample), "example": gone[0]} if gone else None
        self._checked_at = time.monotonic()
