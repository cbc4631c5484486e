"""The queue of edits. It is kept in the run, so that it outlasts the server."""

import json
from pathlib import Path
from typing import Any, NamedTuple

from mcbm.store.database import execute
from mcbm.workbench.requests import Order

FILE = "jobs.sqlite"
_RECENT = 50


class Job(NamedTuple):
    id: int
    order: Order
    result: dict[str, Any] | None
    """None until it is done."""


class Jobs:
    def __init__(self, run: Path) -> None:
        self._file = run / FILE

    def add(self, order: Order) -> int:
        text = json.dumps(order.model_dump(exclude_defaults=True))
        return self._run("INSERT INTO jobs (work) VALUES (?) RETURNING id", text)[0][0]

    def finish(self, job: Job, result: dict[str, Any]) -> None:
        self._run("UPDATE jobs SET result = ? WHERE id = ?", json.dumps(result), job.id)

    def recent(self) -> list[Job]:
        """Return the last few that are done and all that are not, the oldest first."""
        query = (
            "SELECT * FROM jobs WHERE result IS NULL OR id > (SELECT max(id) FROM jobs) - ?"
            " ORDER BY id"
        )
        rows = self._run(query, _RECENT) if self._file.exists() else []
        return [
            Job(number, Order(**json.loads(work)), result and json.loads(result))
            for number, work, result in rows
        ]

    def waiting(self) -> list[Job]:
        return [job for job in self.recent() if job.result is None]

    def _run(self, statement: str, *values: object) -> list[tuple]:
        table = "jobs (id INTEGER PRIMARY KEY, work TEXT, result TEXT)"
        advice = "Check the disk and the permissions, or delete it: it holds only queued edits."
        return execute(self._file, table, statement, values, advice)
