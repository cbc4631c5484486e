"""Teaching answer by answer: each is stored at once, and learned before the heads are refitted."""

import threading
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, replace
from itertools import chain
from typing import Any
from uuid import uuid4

from mcbm import maths, progress
from mcbm.concepts.class_names import check_name
from mcbm.concepts.concept_set import ConceptSet, Taught, estimates_for
from mcbm.concepts.spots import pointed_at
from mcbm.editing.edits import Teach, is_dropped
from mcbm.editing.log import Entry, Log
from mcbm.editing.taught import lesson_state
from mcbm.errors import ADVICE
from mcbm.features.feature_set import FeatureSet
from mcbm.model.concept import Ref
from mcbm.report.maps import Maps
from mcbm.runtime.errors import McbmError
from mcbm.runtime.names import fold, tidy
from mcbm.store.run import Folder
from mcbm.workbench.requests import Answer, LessonQuery
from mcbm.workbench.snapshot import Snapshot
from mcbm.workflows.edit import Editor
from mcbm.workflows.saved import Fitted

PAGE = 15
_LEFT = 3  # photos of a page that may still lack an answer when the next page is chosen
_HIGHEST = 6
_ANY_NAME = "something new"


@dataclass
class _Page:
    """The last page of questions that was handed out."""

    concept: Ref
    fitted: Fitted
    rows: list[int]
    open: set[int]
    passed_over: set[int]
    """The photos of earlier pages. Unanswered ones come again only when no other is left."""
    following: Future[list[int] | None] | None = None


class Teaching:
    """Needs no lock on the run: whichever edit comes next takes in the stored answers."""

    def __init__(self, run: Folder, log: Log) -> None:
        self._run, self._log = run, log
        self._editor: Editor | None = None
        self._storing, self._learning = threading.Lock(), threading.Lock()
        self._page: _Page | None = None
        self._chooser = ThreadPoolExecutor(2)
        self._hinting: Editor | None = None
        """The editor whose SigLIP is loaded. Until it is, pages do without its hints."""

    def warm_up(self, now: Snapshot) -> None:
        """Load what choosing questions needs. The image-text model follows in the background."""
        if self._editor is None or self._editor.fitted is not now.fitted:
            with suppress(McbmError), self._current(now) as editor:
                editor.ask(Ref("", _ANY_NAME), 1, hinted=False)
                self._chooser.submit(self._load_hints, editor)

    def _load_hints(self, editor: Editor) -> None:
        with progress.watched_by(lambda *_: None), suppress(McbmError):
            editor.phrase_scores(_ANY_NAME, editor.learner.pool)
            self._hinting = editor

    def store(self, now: Snapshot, answer: Answer) -> None:
        row, digests = now.row_of.get(answer.digest), now.dataset.photos.digests
        if row is None or row >= now.dataset.test.start:
            raise McbmError("That is not one of the run's training photos.")
        concept = _teachable(now, answer.concept, answer.concept_id)
        if not answer.again and self._is_dropped(now, concept):
            raise McbmError(f"{concept.name!r} has been dropped.")
        paths = {answer.digest: now.dataset.photos.paths[row]}
        lesson = Teach(concept, {answer.digest: answer.present}, paths, answer.page)
        if answer.point and answer.present:
            spot = pointed_at(now.dataset, now.saved.parts.regions, row, answer.point, now.view)
            lesson = replace(lesson, points={answer.digest: spot})
        self._log.append(Entry(lesson, id=answer.id or uuid4().hex, joins_its_page=True))
        with self._storing:
            if page := self._last_page(now, concept):
                page.open = {row for row in page.open if digests[row] != answer.digest}
                if len(page.open) <= _LEFT and not page.following:
                    page.following = self._chooser.submit(self._choose_ahead, now, page)

    def questions(self, now: Snapshot, query: LessonQuery) -> list[int]:
        page = self._last_page(now, concept := _teachable(now, query.name, query.concept_id))
        if page and not query.ids and 0 < len(page.open) < len(page.rows):  # It was left half done.
            return page.rows
        passed_over = {*filter(now.has, query.ids), *(page.passed_over if page else ())}
        if not (rows := page and page.following and page.following.result()):
            with self._current(now) as editor:
                hinted = self._hinting is editor
                rows = editor.ask(concept, PAGE, passed_over, hinted)
                if not rows:
                    rows, passed_over = editor.ask(concept, PAGE, (), hinted), set()
        self._page = _Page(concept, now.fitted, rows, set(rows), passed_over)
        return rows

    def lesson(self, now: Snapshot, query: LessonQuery) -> dict[str, Any]:
        """Return a concept's answers, quality and highest photos, with maps of the page's."""
        concept = _teachable(now, query.name, query.concept_id)
        with self._current(now) as editor:
            concept_set = editor.concepts
        k, taught = lesson_state(concept_set, concept)
        lessons = (entry.work for entry in self._log.read().entries)
        given = (
            lesson.answers
            for lesson in lessons
            if isinstance(lesson, Teach) and lesson.concept.id == taught.id
        )
        order = dict.fromkeys(chain(*given, taught.answers))  # A corrected answer keeps its place.
        answers = [
            (now.row_of[d], taught.answers[d])
            for d in order
            if d in now.row_of and d in taught.answers
        ]
        state: dict[str, Any] = {
            "id": taught.id,
            "name": taught.name,
            "named": k is not None and concept_set.concepts[k].named,
            "dropped": self._is_dropped(now, concept),
            "answers": answers,
            "points": {now.row_of[d]: s.point for d, s in taught.points.items() if d in now.row_of},
            "can_point": bool(concept_set.regions and concept_set.regions.windows),
            "advice": ADVICE[taught.quality.advice if taught.quality else "answers"],
            "quality": taught.quality and asdict(taught.quality),
            "highest": [],
            "maps": {},
            "region": None,
        }
        if k is not None and now.features and _has_both_answers(taught):
            state |= _preview(
                now, now.features, concept_set, k, {row for row, _ in answers}, query.ids
            )
        return state

    def _is_dropped(self, now: Snapshot, concept: Ref) -> bool:
        steps = self._log.read().steps
        if concept.find(now.saved.parts.concepts) is None:  # The page may know only its name.
            refs = (ref for step in reversed(steps) for ref in step.edit.refs)
            same = (
                ref for ref in refs if ref.id == concept.id or fold(ref.name) == fold(concept.name)
            )
            concept = next(same, concept)
        return is_dropped(concept, steps, now.fitted.draft.ids)

    def _last_page(self, now: Snapshot, concept: Ref) -> _Page | None:
        page = self._page
        return (
            page if page and page.concept.id == concept.id and page.fitted is now.fitted else None
        )

    def _choose_ahead(self, now: Snapshot, page: _Page) -> list[int] | None:
        """Choosing takes a while, so it starts early; but not while a first yes or no may come."""
        with suppress(McbmError), self._current(now) as editor:
            if {True, False} <= {*lesson_state(editor.concepts, page.concept)[1].answers.values()}:
                return editor.ask(page.concept, PAGE, {*page.rows, *page.passed_over})
        return None

    @contextmanager
    def _current(self, now: Snapshot) -> Iterator[Editor]:
        """Yield an editor that has learned all stored answers."""
        if now.features is None:
            raise McbmError("Teaching needs the photos' features, which are not loaded yet.")
        with self._learning:
            if self._editor is None or self._editor.fitted is not now.fitted:
                self._editor = Editor(self._run, now.fitted, now.features)
            self._editor.follow(self._log.read().without_queue().steps)
            yield self._editor


def _teachable(now: Snapshot, name: str, id: str) -> Ref:
    concepts = now.saved.parts.concepts
    concept = Ref(id, tidy(name)) if id else Ref.by_name(tidy(name), concepts)
    if concept.find(concepts) is None:
        check_name(concept.name, [], now.dataset.classes)
    return concept.held_to(now.saved.parts.region_names)


def _has_both_answers(taught: Taught) -> bool:
    """Say whether there is a detector to show: a discovered one, or answers of both kinds."""
    return bool(taught.base) or {True, False} <= set(taught.answers.values())


def _preview(
    now: Snapshot,
    features: FeatureSet,
    concept_set: ConceptSet,
    k: int,
    answered: set[int],
    shown: list[int],
) -> dict[str, Any]:
    layer, train, concept = concept_set.layer.take([k]), features.train, concept_set.concepts[k]
    passed_over = answered | now.content.excluded
    top = maths.top_rows(lambda rows: layer(train[rows]), len(train), _HIGHEST + len(passed_over))
    highest = [row for row in top[0].tolist() if row not in passed_over][:_HIGHEST]
    estimates = estimates_for(concept_set.take([k]), features.learned)
    concepts = [replace(concept, located=bool(layer.probes))]
    parts = replace(now.saved.parts, concepts=concepts, layer=layer, estimates=estimates)
    maps = Maps(parts, features).of_concepts({row: [0] for row in highest + shown if now.has(row)})
    return {
        "highest": now.describe(highest),
        "maps": {row: by_concept.get(0) for row, by_concept in maps.items()},
        "region": None if concept.region is None else concept.region + 1,
    }
