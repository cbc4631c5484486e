"""The background thread. It makes the queued edits, and notices those made elsewhere."""

import itertools
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import filelock

from mcbm import progress
from mcbm.errors import McbmError, brief
from mcbm.store.run import BusyError
from mcbm.workbench.jobs import Job, Jobs
from mcbm.workbench.orders import BATCHED
from mcbm.workbench.requests import Order

_LOCK = ".jobs.lock"
_POLL = 0.5  # seconds


class Worker:
    def __init__(
        self,
        run: Path,
        refresh: Callable[[], None],
        carry_out: Callable[[list[Order]], list[dict[str, Any]]],
    ) -> None:
        self.jobs, self._refresh, self._carry_out = Jobs(run), refresh, carry_out
        self.step: dict[str, Any] | None = None
        """What it is doing: a "text", with "done" out of "total" parts."""
        self._lock = filelock.FileLock(run / _LOCK)  # One of two servers takes each job.
        self._wake, self._ready, self._stopped = (threading.Event() for _ in range(3))
        self._thread = threading.Thread(target=self._loop, daemon=True)

    def start(self, patience: float) -> None:
        """Wait up to `patience` seconds for the first refresh."""
        self._thread.start()
        self._ready.wait(patience)

    def stop(self, patience: float) -> None:
        """A job that is cut short stays in the queue."""
        self._stopped.set()
        self._wake.set()
        self._thread.join(patience)

    def submit(self, order: Order) -> int:
        number = self.jobs.add(order)
        self._wake.set()
        return number

    def _note(self, text: str, done: int, total: int) -> None:
        self.step = (
            {"text": text, "done": done, "total": total} if done < total or not total else None
        )

    def _loop(self) -> None:
        with progress.watched_by(self._note):
            while not self._stopped.is_set():
                self._wake.clear()
                # `status` reports a queue or a folder that cannot be read.
                with suppress(McbmError, OSError):
                    self._refresh()
                    self.step = None
                    self._ready.set()
                    if self.jobs.waiting():
                        with self._lock.acquire(blocking=False):
                            self._work(self.jobs.waiting())
                        continue
                self._wake.wait(_POLL)

    def _work(self, waiting: list[Job]) -> None:
        if not waiting:
            return
        action = waiting[0].order.action
        jobs = list(itertools.takewhile(lambda job: job.order.action == action, waiting))
        jobs = jobs if action in BATCHED else jobs[:1]
        try:
            results = self._carry_out([job.order for job in jobs])
        except BusyError:
            self._note("Waiting for another mcbm process to finish with this run", 0, 0)
            time.sleep(_POLL)
            return
        except Exception as error:  # The job is given up, so that the others are not held up.
            if not isinstance(error, McbmError | OSError):
                traceback.print_exc()
            results = [{"error": brief(error)}] * len(jobs)
        with suppress(McbmError, OSError):
            self._refresh()  # so that a page that sees the result also gets the new model
        for job, result in zip(jobs, results, strict=True):
            self.jobs.finish(job, result)
