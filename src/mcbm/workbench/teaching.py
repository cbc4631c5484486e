"""Teaching answer by answer: each is stored at once, and learned before the heads are refitted."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, replace
from typing import Any
from uuid import uuid4

import torch

from mcbm import maths
from mcbm.concepts.concept_set import ConceptSet, Taught
from mcbm.concepts.editing import check_name
from mcbm.concepts.taught import lesson_state
from mcbm.data.text import fold, tidy
from mcbm.errors import McbmError
from mcbm.features.feature_set import FeatureSet
from mcbm.model.layer import patterns
from mcbm.report.maps import Maps
from mcbm.store import lessons
from mcbm.store.run import Folder
from mcbm.store.stages import Stages
from mcbm.workbench.requests import Answer
from mcbm.workbench.snapshot import Snapshot
from mcbm.workflows.edit import Editor, with_lessons

PAGE = 15
_HIGHEST = 6


class Teaching:
    """Needs no lock on the run: whichever edit comes next takes in the stored answers."""

    def __init__(self, run: Folder) -> None:
        self._run = run
        self._editor: Editor | None = None
        self._storing, self._learning = threading.Lock(), threading.Lock()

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
            for last in lessons.read_lessons(self._run.path)[-1:]:
                same_page = last.concept == name and last.id.startswith(f"{answer.page}-")
                if same_page and all(edit.lesson != last.id for edit in now.saved.edits):
                    both = replace(lesson, answers=last.answers | answers, paths=last.paths | paths)
                    if lessons.supersede_lesson(self._run.path, last.id, both):
                        return
            lessons.add_lesson(self._run.path, lesson)

    def questions(self, now: Snapshot, name: str) -> list[int]:
        with self._current(now) as editor:
            return editor.ask(tidy(name), PAGE)

    def lesson(self, now: Snapshot, name: str, shown: list[int]) -> dict[str, Any]:
        """Return a concept's answers, quality and highest photos, with maps of those `shown`."""
        _check_teachable(now, tidy(name))
        with self._current(now) as editor:
            found = editor.concepts
        k, taught = lesson_state(found, tidy(name))
        answers = [(now.row_of[d], own) for d, own in taught.answers.items() if d in now.row_of]
        state: dict[str, Any] = {
            "name": taught.name,
            "answers": answers,
            "quality": taught.quality and asdict(taught.quality),
            "highest": [],
            "maps": {},
            "region": None,
        }
        if k is not None and now.features and _has_both_answers(taught):
            state |= _preview(now, now.features, found, k, {row for row, _ in answers}, shown)
        return state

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
    directions = torch.empty(1, 0) if layer.probes else patterns(layer, train)
    parts = replace(now.saved.parts, concepts=[concept], layer=layer, patterns=directions)
    maps = Maps(parts, features).of_concepts({row: [0] for row in highest + shown if now.has(row)})
    return {
        "highest": now.describe(highest),
        "maps": {row: own.get(0) for row, own in maps.items()},
        "region": None if concept.region is None else concept.region + 1,
    }
