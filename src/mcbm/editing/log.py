"""The log of all that a person has asked of a run. It only grows, and the model follows from it.

An entry is *open* until an outcome names it. That is written last, after the model, so whatever a
kill cuts short is still open, and the next writer finishes it.
"""

import datetime
import json
import threading
from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict, dataclass, field, replace
from itertools import chain, takewhile
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple
from uuid import uuid4

import pydantic

from mcbm import progress
from mcbm.editing.edits import BY_ACTION, Edit, Step, Teach
from mcbm.runtime.errors import McbmError
from mcbm.store.database import Database, StorageError
from mcbm.store.records import key

FILE = "log.sqlite"
_ADVICE = (
    "It holds your edits and answers, so it is left as it is. Free disk space, or restore the "
    "file. If you move it away, the edits that the model has are taken from there."
)


@dataclass(frozen=True)
class Reversal:
    action: Literal["undo", "redo"]
    step: str
    text: str
    """That step, in words."""

    def __str__(self) -> str:
        return f"{self.action} `{self.text}`"

    def anchored(self, _: object) -> "Reversal":
        return self


@dataclass(frozen=True)
class Task:
    """Work that waits in line with the edits, but is none."""

    action: Literal["learn", "inspect", "locate", "export"]
    folder: str = ""


def _new_id() -> str:
    return uuid4().hex


@dataclass(frozen=True)
class Entry:
    work: Annotated[Edit | Reversal | Task, BY_ACTION]
    call: str = ""
    """A hash of the command that made it, by which its repetition is known."""
    order: dict[str, Any] | None = None
    """The workbench's request, if that made it."""
    id: str = field(default_factory=_new_id)
    date: str = field(default="", compare=False)
    """The day on which it was appended, if that is known."""
    joins_its_page: bool = False
    """Whether an answer joins its page's edit even after answers on other concepts."""


@dataclass(frozen=True)
class Outcome:
    of: list[str]
    error: str | None = None
    """If there is one, those entries have no effect."""
    result: dict[str, Any] = field(default_factory=dict)
    id: str = field(default_factory=_new_id)
    untold: bool = False
    """They were made, but their command could not say so. If it is repeated, it only does that."""


Record = Entry | Outcome
_RECORDS = pydantic.TypeAdapter(list[Record])


class History:
    """What a log's records come to."""

    def __init__(self, records: Sequence[Record]) -> None:
        self.records = records
        self.entries = [record for record in records if isinstance(record, Entry)]
        self.outcomes = {
            id: record for record in records if isinstance(record, Outcome) for id in record.of
        }
        self.open = [entry for entry in self.entries if entry.id not in self.outcomes]
        closed = (entry for entry in self.entries if entry.id in self.outcomes)
        self.untold = [entry for entry in closed if self.outcomes[entry.id].untold]
        self.steps: list[Step] = []
        self.undone: list[Step] = []
        """Those that can be redone, the next one last."""
        self.step_of: dict[str, str] = {}
        """By entry. A reversal that came too late for its step has none."""
        for entry in self.entries:
            if not (entry.id in self.outcomes and self.outcomes[entry.id].error):
                self._take(entry)

    def _take(self, entry: Entry) -> None:
        work = entry.work
        if isinstance(work, Reversal):
            source, target = self._stacks(work.action)
            if source and source[-1].id == work.step:
                target.append(source.pop())
                self.step_of[entry.id] = work.step
        elif not isinstance(work, Task):
            if (at := self._page_of(entry)) is None:
                self.steps.append(step := Step(entry.id, work, entry.date))
            else:
                earlier = self.steps[at]
                assert isinstance(earlier.edit, Teach) and isinstance(work, Teach)
                self.steps[at] = step = Step(earlier.id, earlier.edit.then(work), entry.date)
            self.step_of[entry.id], self.undone = step.id, []

    def _page_of(self, entry: Entry) -> int | None:
        """Return the place of the step that an answer is part of, if it is of one."""
        work = entry.work
        if not (isinstance(work, Teach) and work.page) or self.undone:
            return None
        for at in reversed(range(len(self.steps))):
            if not isinstance(earlier := self.steps[at].edit, Teach):
                break
            if earlier.concept.id == work.concept.id:
                return at if earlier.page == work.page else None
            if not entry.joins_its_page:
                break
        return None

    def _stacks(self, action: str) -> tuple[list[Step], list[Step]]:
        return (self.steps, self.undone) if action == "undo" else (self.undone, self.steps)

    def reversal(self, action: Literal["undo", "redo"]) -> Reversal:
        if not (steps := self._stacks(action)[0]):
            raise McbmError(f"The run has no edit to {action}.")
        return Reversal(action, steps[-1].id, str(steps[-1].edit))

    def without_queue(self) -> "History":
        """Leave out the open entries that may yet be refused. Answers count at once."""
        waiting = {entry.id for entry in self.open if not isinstance(entry.work, Teach)}
        return History([record for record in self.records if record.id not in waiting])


class Published(NamedTuple):
    """What the run's model has taken in."""

    steps: list[Step]
    last_entry: str


def _lacking(history: History, model: Published) -> list[Record]:
    """Return the records that bring a log which is older than the model up to it."""
    ids, last = {record.id for record in history.records}, model.last_entry
    if ids >= {*(step.id for step in model.steps), last} - {""}:
        return []
    pairs = zip(history.steps, model.steps, strict=False)
    shared = len(list(takewhile(lambda pair: pair[0] == pair[1], pairs)))
    entries = [
        Entry(Reversal("undo", step.id, str(step.edit)), id=f"{last}-undo-{step.id}")
        for step in reversed(history.steps[shared:])
    ]
    entries += [
        Entry(step.edit, id=f"{last}-" * (step.id in ids) + step.id, date=step.date)
        for step in model.steps[shared:]
    ]
    if entries:
        progress.say(f"{FILE} is older than the model, so the later edits are taken from there.")
    done = [entry.id for entry in (*history.open, *entries)]
    return [*entries, Outcome(done, id=last if last and last not in done else f"{key(done)}-done")]


class Log:
    """Any thread or process may append at any time. An id that is there already does nothing.

    Until the first append, the log reads as `start()`. That append stores those records too, and
    then calls `started`. All records are `migrated` as they are read, and stored so.
    """

    def __init__(
        self,
        run: Path,
        start: Callable[[], list[Any]],
        started: Callable[[], None],
        migrated: Callable[[list[Any]], list[Any]],
        published: Callable[[], Published],
    ) -> None:
        self._database = Database(run / FILE, "log (id TEXT PRIMARY KEY, record TEXT)", _ADVICE)
        self._start, self._started = start, started
        self._migrated, self._published = migrated, published
        self._records: list[Record] = []
        self._unstored: list[Record] | None = None
        self._outdated: dict[str, str] = {}
        """By id, the new text of the records that were migrated."""
        self._reading = threading.RLock()

    def _fetch(self) -> bool:
        """Read the new rows. Return False if the file is no longer the one that was read."""
        query, last = (
            "SELECT id, record FROM log WHERE rowid >= ? ORDER BY rowid",
            self._records[-1:],
        )
        rows = self._database.run(query, len(self._records)) if self._database.file.exists() else []
        if [row[0] for row in rows[: len(last)]] != [record.id for record in last]:
            return False
        try:
            stored = dict(rows[len(last) :])
            plain = self._migrated(list(map(json.loads, stored.values())))
            self._records += _RECORDS.validate_python(plain)
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            raise StorageError(f"{self._database.file} is damaged. {_ADVICE}") from error
        texts = zip(stored, map(json.dumps, plain), strict=True)
        self._outdated |= {id: text for id, text in texts if text != stored[id]}
        return True

    def _read(self) -> tuple[list[Record], list[Record]]:
        """Return the stored records, and those that follow from the model but are not stored."""
        with self._reading:
            if not self._fetch():
                self._records, self._unstored, self._outdated = [], None, {}
            if self._unstored is None:
                model = self._published()  # It is written after the log, so is read before it.
                self._fetch()
                start = (
                    [] if self._records else _RECORDS.validate_python(self._migrated(self._start()))
                )
                self._unstored = start + _lacking(History(self._records + start), model)
            if self._unstored:
                ids = {record.id for record in self._records}
                self._unstored = [record for record in self._unstored if record.id not in ids]
            return list(self._records), self._unstored

    def read(self) -> History:
        return History([*chain(*self._read())])

    def catch_up(self) -> None:
        """Store all that the model has and the log lacks, before that model is replaced."""
        with self._reading:
            self._unstored = None
        self.append()

    def append(self, *records: Record) -> None:
        today = datetime.date.today().isoformat()
        dated = (replace(r, date=today) if isinstance(r, Entry) else r for r in records)
        rows = [(r.id, json.dumps(asdict(r))) for r in (*self._read()[1], *dated)]
        if (outdated := [(text, id) for id, text in self._outdated.items()]) or rows:
            with self._database.transaction() as database:
                database.executemany("UPDATE log SET record = ? WHERE id = ?", outdated)
                database.executemany("INSERT OR IGNORE INTO log VALUES (?, ?)", rows)
            self._outdated = {}
            self._started()

    def close(
        self, entries: Iterable[Entry], error: str | None = None, result: dict | None = None
    ) -> None:
        if ids := [entry.id for entry in entries]:
            self.append(Outcome(ids, error, result or {}))
