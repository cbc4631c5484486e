"""The answers that a user has taught, stored as they arrive. Nothing here is ever deleted."""

import json
from dataclasses import astuple, dataclass
from pathlib import Path

from mcbm.store.database import execute

FILE = "taught.sqlite"

Answers = dict[str, bool | None]
"""By the hash of the photo's content. None is "cannot tell"."""


@dataclass(frozen=True)
class Lesson:
    """One call of `teach`, or one page of the workbench."""

    id: str
    concept: str
    answers: Answers
    paths: dict[str, str]
    """Where each photo was."""
    undone: bool = False


def read_lessons(run: Path) -> list[Lesson]:
    rows = _run(run, "SELECT * FROM lessons ORDER BY rowid") if (run / FILE).exists() else []
    return [Lesson(*(json.loads(str(value)) for value in row)) for row in rows]


def add_lesson(run: Path, lesson: Lesson) -> None:
    _run(run, "INSERT INTO lessons VALUES (?, ?, ?, ?, 0)", *map(json.dumps, astuple(lesson)[:4]))


def supersede_lesson(run: Path, old: str, lesson: Lesson) -> bool:
    """Put a lesson that holds all of the old one's answers in its place, if that is the last."""
    statement = (
        "UPDATE lessons SET id = ?, concept = ?, answers = ?, paths = ? WHERE id = ? AND NOT undone"
        " AND rowid = (SELECT max(rowid) FROM lessons) RETURNING id"
    )
    return bool(_run(run, statement, *map(json.dumps, (*astuple(lesson)[:4], old))))


def undo_lesson(run: Path, lesson: str) -> None:
    _run(run, "UPDATE lessons SET undone = 1 WHERE id = ?", json.dumps(lesson))


def _run(run: Path, statement: str, *values: str) -> list[tuple]:
    table = "lessons (id TEXT PRIMARY KEY, concept TEXT, answers TEXT, paths TEXT, undone INTEGER)"
    advice = "It holds your answers, so it is left as it is. Free disk space or restore the file."
    return execute(run / FILE, table, statement, values, advice)
