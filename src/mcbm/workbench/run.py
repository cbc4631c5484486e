"""A run as the workbench keeps it open: quick to read, and edited in the background."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any, Self

import torch

from mcbm import progress
from mcbm.api import open_model
from mcbm.concepts.corrections import corrected
from mcbm.editing.edits import NO_CHANGE, Step, Teach, is_dropped
from mcbm.editing.log import Entry, History, Outcome, Task
from mcbm.model.model import Model
from mcbm.report.content import ReportContent
from mcbm.run import Run
from mcbm.runtime.errors import McbmError, brief
from mcbm.store.files import stamp
from mcbm.store.records import key
from mcbm.store.run import MODEL_FILE
from mcbm.workbench import review
from mcbm.workbench.orders import entry_for, in_short, title
from mcbm.workbench.pictures import picture
from mcbm.workbench.requests import Answer, CardQuery, LessonQuery, MapQuery, Order, PhotoQuery
from mcbm.workbench.snapshot import Snapshot
from mcbm.workbench.teaching import Teaching
from mcbm.workbench.upload import explain_upload
from mcbm.workbench.worker import Worker, waiting
from mcbm.workflows.findings import FINDINGS_FILE, current_findings
from mcbm.workflows.groups import GROUPS_FILE
from mcbm.workflows.locate import locate_photos
from mcbm.workflows.provenance import record_of
from mcbm.workflows.saved import Saved, open_extractor, read_fitted, read_saved

QUIET = 20.0
"""Seconds after the last answer at which the heads are refitted unasked."""
_RECENT = 50  # jobs
_MOST_CHECKED, _CHECK_EVERY = 5000, 5.0  # photos, seconds


def _unseen() -> Any:
    """Hide progress bars, which a request has nowhere to show."""
    return progress.watched_by(lambda *_: None)


def _unlearned(now: Snapshot, history: History) -> list[Teach]:
    """Return the answers that the served model has not taken in."""
    known = {step.id: step.edit for step in now.saved.edits if isinstance(step.edit, Teach)}

    def new(lesson: Teach, old: Teach | None) -> Teach:
        moved = dict(lesson.points.items() - old.points.items()) if old else {}
        answers = dict(lesson.answers.items() - (old.answers.items() if old else set()))
        return replace(lesson, answers=answers | dict.fromkeys(moved, True))

    lessons = (new(s.edit, known.get(s.id)) for s in history.steps if isinstance(s.edit, Teach))
    return [lesson for lesson in lessons if lesson.answers]


def _taught(now: Snapshot, lessons: list[Teach]) -> dict[str, int]:
    answers, names = dict(now.saved.answers), {c.id: c.name for c in now.saved.parts.concepts}
    for lesson in lessons:
        name = names.get(lesson.concept.id, lesson.concept.name)
        answers[name] = answers.get(name, {}) | lesson.answers
    return {name: len(given) for name, given in answers.items()}


def _dropped(now: Snapshot, steps: list[Step]) -> list[str]:
    """Return the names of the taught concepts that are gone."""
    taught = {step.edit.concept.id for step in steps if isinstance(step.edit, Teach)}
    refs = {ref.id: ref for step in steps for ref in step.edit.refs if ref.id in taught}
    return [ref.name for ref in refs.values() if is_dropped(ref, steps, now.fitted.draft.ids)]


def _job(number: int, entry: Entry, outcome: Outcome | None, step: str | None) -> dict[str, Any]:
    result = outcome and ({"error": outcome.error} if outcome.error else outcome.result)
    if outcome and outcome.error == NO_CHANGE:
        result = {"unchanged": True}
    facts = {"id": number, "title": title(entry), "order": entry.order, "step": step}
    return facts | {"result": result, "refit": outcome and outcome.id}


def _last(steps: list[Step]) -> dict[str, str] | None:
    return {"text": in_short(steps[-1].edit), "key": steps[-1].id} if steps else None


class OpenRun(Run):
    """Requests read a `Snapshot`. Only the worker edits the run, and replaces the snapshot."""

    def __init__(self, path: Path, *, backbone: str | None = None, device: str = "auto") -> None:
        super().__init__(path, backbone=backbone, device=device)
        self._now = self._without_features("opening", read_saved(self._folder))
        self._problem: str | None = None
        self._moved: dict[str, Any] | None = None
        self._teaching = Teaching(self._folder, self._log)
        self._worker = Worker(self._log, self._refresh, self._carry_out)
        self._checked_at, self._answered_at = -_CHECK_EVERY, -QUIET
        self._offered = ""
        """The last answer's entry, when a refit was last ordered unasked."""
        self._model: tuple[str, Model] | None = None
        self._explaining, self._submitting = threading.Lock(), threading.Lock()

    @contextmanager
    def working(self) -> Iterator[Self]:
        self._worker.start(patience=10)
        try:
            yield self
        finally:
            self._worker.stop(patience=3)

    def status(self) -> dict[str, Any]:
        history, unseen = self._log.read(), set(self._worker.unseen)
        now, settled = self._now, history.without_queue()
        lessons = _unlearned(now, settled)
        numbered = list(enumerate((entry for entry in history.entries if entry.order), start=1))
        outcomes = {id: outcome for id, outcome in history.outcomes.items() if id not in unseen}
        shown = [job for job in numbered[:-_RECENT] if job[1].id not in outcomes]
        jobs = [
            _job(number, entry, outcomes.get(entry.id), history.step_of.get(entry.id))
            for number, entry in (*shown, *numbered[-_RECENT:])
        ]
        return {
            "run": key(str(self._folder.path.resolve())),
            "version": now.version,
            "problem": self._problem,
            "moved": self._moved,
            "step": self._worker.step,
            "jobs": jobs,
            "entries": len(history.entries),
            "exported": self.exported().is_file(),
            "unlearned": sum(len(lesson.answers) for lesson in lessons),
            "last": _last(settled.steps),
            "undone": _last(settled.undone),
            "taught": list(_taught(now, lessons).items()),
            "dropped": _dropped(now, settled.steps),
        }

    def summary(self) -> dict[str, Any]:
        return self._now.summary

    def only_checked(self) -> dict[str, Any] | None:
        with _unseen():
            return self._now.only_checked

    def photos(self, query: PhotoQuery) -> dict[str, Any]:
        return self._now.photos(query)

    def photo(self, row: int) -> dict[str, Any] | None:
        return self._now.photo(row)

    def picture(self, row: int, large: bool, box: list[float]) -> bytes:
        return picture(self._now.dataset.photos, row, large, box)

    def card(self, query: CardQuery) -> list[dict[str, Any]]:
        with _unseen():
            return review.card(self._now, query.concept_id)

    def patches(self, query: CardQuery) -> list[dict[str, Any]]:
        with _unseen():
            return review.lineup(self._now, query.concept_id)

    def maps(self, query: MapQuery) -> dict[int, list[str | None]]:
        with _unseen():
            return self._now.maps(query)

    def explain(self, content: bytes) -> dict[str, Any]:
        with self._explaining:
            if self._model is None or self._model[0] != self._now.version:
                version = self._now.version
                model = open_model(self._folder, self._user_net, self._device)
                self._model = version, model
            return explain_upload(self._model[1], content)

    def questions(self, query: LessonQuery) -> list[int]:
        with _unseen():
            return self._teaching.questions(self._now, query)

    def lesson(self, query: LessonQuery) -> dict[str, Any]:
        with _unseen():
            return self._teaching.lesson(self._now, query)

    def answer(self, answer: Answer) -> None:
        self._answered_at = time.monotonic()
        self._teaching.store(self._now, answer)

    def submit(self, order: Order) -> int:
        """Return the number of the job. An order that is under way already is not taken again."""
        with self._submitting, _unseen():
            history = self._log.read()
            entry, ordered = entry_for(order, self._now, history, self._folder), history.entries
            busy = self._worker.unseen | {entry.id for entry in history.open}
            last = next((entry for entry in reversed(ordered) if entry.order), None)
            repeatable = order.id or order.action == "learn"  # More answers may have come.
            if last and last.id in busy and last.work == entry.work and not repeatable:
                entry = last
            else:
                self._worker.submit(entry)
        return [entry.id for entry in self._log.read().entries if entry.order].index(entry.id) + 1

    def _carry_out(self, entry: Entry) -> None:
        """Run a task, or else apply all waiting edits with one refit."""
        work = entry.work
        if not isinstance(work, Task) or work.action == "learn" or self._is_stale_export(work):
            with self.batch():  # Every batch takes in the log's open entries, also an empty one.
                pass
            return
        if work.action == "inspect":
            self.inspect()
        elif work.action == "export":
            self._export()
        else:
            self._locate(work.folder)
        self._log.close([entry])

    def _is_stale_export(self, task: Task) -> bool:
        edits = (entry for entry in self._log.read().open if not isinstance(entry.work, Task))
        return task.action == "export" and any(edits)

    def catch_up(self) -> None:
        """Wait until the model has every stored answer and every waiting edit."""
        if _unlearned(self._now, self._log.read()):
            self.submit(Order(action="learn"))
        self._worker.wait_until_idle()
        if _unlearned(self._now, self._log.read()) or waiting(self._log):
            raise McbmError("The model lacks some of your answers or edits. History says why.")

    def report_file(self) -> Path:
        return self._folder.path / "report.html"

    def exported(self) -> Path:
        """Where the export of the served model is, once there is one."""
        return self._folder.path / "stages" / f"export-{self._now.version}.onnx"

    def _export(self) -> None:
        for old in self.exported().parent.glob("export-*"):
            old.unlink()
        progress.say("Writing the ONNX file.")
        self.export_onnx(file := self.exported())
        if len(written := list(file.parent.glob(f"{file.name}*"))) > 1:
            for part in written:
                part.unlink()
            raise McbmError("The model is too large for one file. Use `mcbm export`.")

    def _locate(self, folder: str) -> None:
        if not folder.strip() or "\0" in folder:
            raise McbmError("Give the folder that now holds the photos.")
        with self._folder.writing():
            locate_photos(self._folder, Path(folder.strip()).expanduser().absolute())
            with suppress(McbmError):  # Some photos may still be missing.
                self._write_report(read_saved(self._folder))

    def _refresh(self) -> None:
        """Catch up with the run's folder, whoever changed it."""
        files = [self._folder.path / name for name in (MODEL_FILE, FINDINGS_FILE, GROUPS_FILE)]
        if time.monotonic() - self._checked_at > _CHECK_EVERY:
            self._look_for_photos()
        version = key([stamp(file) for file in files if file.exists()], bool(self._moved))
        if version != self._now.version:
            self._load(version)
            self._look_for_photos()
        history = self._log.read()
        last = next((e.id for e in reversed(history.entries) if isinstance(e.work, Teach)), "")
        quiet = time.monotonic() - self._answered_at > QUIET and not waiting(self._log)
        if (
            quiet
            and self._now.features
            and last != self._offered
            and _unlearned(self._now, history)
        ):
            self._offered = last
            self.submit(Order(action="learn"))

    def _load(self, version: str) -> None:
        saved = self._now.saved
        try:
            saved = read_saved(self._folder)
            fitted, features = self._features(saved)
            # Requests get a backbone of their own, since the worker may be using its one.
            extractor = partial(open_extractor, self._folder, fitted, self._user_net, self._device)
            features = replace(features, extractor=cache(extractor))
            content = replace(self._content(saved), features=features)
            now = Snapshot(version, saved, fitted, content, self._steps(saved))
            self._teaching.warm_up(now)
            self._now, self._problem = now, None
        except Exception as error:  # The worker goes on, and the page says what is wrong.
            self._problem = brief(error)
            self._now = self._without_features(version, saved)

    def _without_features(self, version: str, saved: Saved) -> Snapshot:
        fitted = read_fitted(self._folder, saved)
        dataset = corrected(fitted.dataset, saved.corrections)
        content = ReportContent(
            saved.parts,
            fitted.draft,
            dataset,
            torch.empty(0, len(saved.parts.concepts)),
            fitted.black_box_test,
            saved.aucs,
            saved.metrics.plain(),
            fitted.settings,
            findings=current_findings(self._folder, saved, fitted.dataset, pictures=True),
            accuracies=saved.history,
            record=record_of(saved, fitted),
        )
        return Snapshot(version, saved, fitted, content, self._steps(saved))

    def _look_for_photos(self) -> None:
        paths = self._now.dataset.photos.paths
        sample = paths[:: 1 + len(paths) // _MOST_CHECKED]
        gone = [path for path in sample if not Path(path).is_file()]
        self._moved = {"share": len(gone) / len(sample), "example": gone[0]} if gone else None
        self._checked_at = time.monotonic()
