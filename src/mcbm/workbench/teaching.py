"""Teaching answer by answer: each is stored at once, and learned before the heads are refitted."""

import threading
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, replace
from typing import Any
from uuid import uuid4

import torch

from mcbm import maths
from mcbm.concepts.class_names import check_name
from mcbm.concepts.concept_set import ConceptSet, Taught
from mcbm.data.text import fold, tidy
from mcbm.editing.taught import lesson_state
from mcbm.errors import McbmError
from mcbm.features.feature_set import FeatureSet
from mcbm.model.layer import directions_of
from mcbm.report.maps import Maps
from mcbm.store import lessons
from mcbm.store.run import Folder
from mcbm.store.stages import Stages
from mcbm.workbench.requests import Answer
from mcbm.workbench.snapshot import Snapshot
from mcbm.workflows.edit import Editor, with_lessons
from mcbm.workflows.saved import Fitted

PAGE = 15
_LEFT = 3  # photos of a page that may still lack an answer when the next page is chosen
_HIGHEST = 6


@dataclass
class _Page:
    """The last page of questions that was handed out."""

    concept: str
    fitted: Fitted
    rows: list[int]
    open: set[int]
    following: Future[list[int] | None] | None = None


class Teaching:
    """Needs no lock on the run: whichever edit comes next takes in the stored answers."""

    def __init__(self, run: Folder) -> None:
        self._run = run
        self._editor: Editor | None = None
        self._storing, self._learning = threading.Lock(), threading.Lock()
        self._page: _Page | None = None
        self._chooser = ThreadPoolExecutor(1)

    def store(self, now: Snapshot, answer: Answer) -> None:
        name, row = tidy(answer.concept), now.row_of.get(answer.digest)
        if row is None or row >= now.dataset.test.start:
            raise McbmError("That is not one of the run's training photos.")
        _check_teachable(now, name)
        answers, paths = (
            {answer.digest: answer.present},
            {answer.digest: now.dataset.photos.paths[row]},
        )
        lesson = lessons.Lesson(f"{answer.page}-{uuid4().hex}", name, answers, paths)
        with self._storing:
            if not self._added_to_last(now, lesson, answer.page):
                lessons.add_lesson(self._run.path, lesson)
            if page := self._last_page(now, name):
                page.open = {r for r in page.open if now.dataset.photos.digests[r] != answer.digest}
                if len(page.open) <= _LEFT and not page.following:
                    page.following = self._chooser.submit(self._choose_ahead, now, page)

    def questions(self, now: Snapshot, name: str) -> list[int]:
        page = self._last_page(now, name := tidy(name))
        if not (rows := page and page.following and page.following.result()):
            with self._current(now) as editor:
                rows = editor.ask(name, PAGE)
        self._page = _Page(name, now.fitted, rows, set(rows))
        return rows

    def lesson(self, now: Snapshot, name: str, shown: list[int]) -> dict[str, Any]:
        """Return a concept's answers, quality and highest photos, with maps of those `shown`."""
        _check_teachable(now, tidy(name))
        with self._current(now) as editor:
            found = editor.concepts
        k, taught = lesson_state(found, tidy(name))
        answers = [(now.row_of[d], own) for d, own in taught.answers.items() if d in now.row_of]
        state: dict[str, Any] = {
            "name": taught.name,
            "named": k is not None and found.concepts[k].named,
            "answers": answers,
            "quality": taught.quality and asdict(taught.quality),
            "highest": [],
            "maps": {},
            "region": None,
        }
        if k is not None and now.features and _has_both_answers(taught):
            state |= _preview(now, now.features, found, k, {row for row, _ in answers}, shown)
        return state

    def _added_to_last(self, now: Snapshot, lesson: lessons.Lesson, page: str) -> bool:
        """Keep a page's answers in one lesson, until the model has taken that in."""
        for last in lessons.read_lessons(self._run.path)[-1:]:
            same_page = last.concept == lesson.concept and last.id.startswith(f"{page}-")
            if same_page and all(edit.lesson != last.id for edit in now.saved.edits):
                answers, paths = last.answers | lesson.answers, last.paths | lesson.paths
                both = replace(lesson, answers=answers, paths=paths)
                return lessons.supersede_lesson(self._run.path, last.id, both)
        return False

    def _last_page(self, now: Snapshot, name: str) -> _Page | None:
        page = self._page
        return (
            page
            if page and fold(page.concept) == fold(name) and page.fitted is now.fitted
            else None
        )

    def _choose_ahead(self, now: Snapshot, page: _Page) -> list[int] | None:
        """Choosing takes a while, so it starts early; but not while a first yes or no may come."""
        with suppress(McbmError), self._current(now) as editor:
            if {True, False} <= set(
                lesson_state(editor.concepts, page.concept)[1].answers.values()
            ):
                rows = editor.ask(page.concept, PAGE + _LEFT)
                return [row for row in rows if row not in page.rows][:PAGE]
        return None

    @contextmanager
    def _current(self, now: Snapshot) -> Iterator[Editor]:
        """Yield an editor that has learned all stored answers."""
        if now.features is None:
            raise McbmError("Teaching needs the photos' features, which are not loaded yet.")
        with self._learning:
            if self._editor is None or self._editor.fitted is not now.fitted:
                stages = Stages(self._run.path)
                self._editor = Editor(self._run, now.fitted, now.features, stages, now.saved.edits)
            self._editor.follow(with_lessons(self._run, now.saved.edits))
            yield self._editor


def _check_teachable(now: Snapshot, name: str) -> None:
    if all(fold(concept.name) != fold(name) for concept in now.saved.parts.concepts):
        check_name(name, [], now.dataset.classes)


def _has_both_answers(taught: Taught) -> bool:
    """A discovered concept has something to show before any answer."""
    return bool(taught.base) or {True, False} <= set(taught.answers.values())


def _preview(
    now: Snapshot,
    features: FeatureSet,
    found: ConceptSet,
    k: int,
    answered: set[int],
    shown: list[int],
) -> dict[str, Any]:
    layer, train, concept = found.layer.take([k]), features.train, found.concepts[k]
    passed_over = answered | now.content.excluded
    top = maths.top_rows(lambda rows: layer(train[rows]), len(train), _HIGHEST + len(passed_over))
    highest = [row for row in top[0].tolist() if row not in passed_over][:_HIGHEST]
    directions = torch.empty(1, 0) if layer.probes else directions_of(layer, train)
    parts = replace(now.saved.parts, concepts=[concept], layer=layer, directions=directions)
    maps = Maps(parts, features).of_concepts({row: [0] for row in highest + shown if now.has(row)})
    return {
        "highest": now.describe(highest),
        "maps": {row: own.get(0) for row, own in maps.items()},
        "region": None if concept.region is None else concept.region + 1,
    }
