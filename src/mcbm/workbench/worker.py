"""The background thread. It sees the page's orders done, and notices edits made elsewhere."""

import threading
import traceback
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from mcbm import progress
from mcbm.editing.log import Entry, Log, Task
from mcbm.runtime.errors import McbmError, brief
from mcbm.store.run import BusyError

_POLL = 0.5  # seconds


def waiting(log: Log) -> list[Entry]:
    return [entry for entry in log.read().open if entry.order]


class Worker:
    def __init__(
        self, log: Log, refresh: Callable[[], None], carry_out: Callable[[Entry], None]
    ) -> None:
        self._log, self._refresh, self._carry_out = log, refresh, carry_out
        self.step: dict[str, Any] | None = None
        """What it is doing: a "text", with "done" out of "total" parts."""
        self.unseen: set[str] = set()
        """The entries whose outcome, if they have one, the served model may not show yet."""
        self._wake, self._ready, self._stopped = (threading.Event() for _ in range(3))
        self._thread = threading.Thread(target=self._loop, daemon=True)

    def start(self, patience: float) -> None:
        """Wait up to `patience` seconds for the first refresh."""
        self._thread.start()
        self._ready.wait(patience)

    def stop(self, patience: float) -> None:
        """Stop the thread. An entry that is cut short stays open in the log."""
        self._stopped.set()
        self._wake.set()
        self._thread.join(patience)

    def submit(self, entry: Entry) -> None:
        self.unseen.add(entry.id)
        self._log.append(entry)
        self._wake.set()

    def wait_until_idle(self) -> None:
        while (self.unseen or waiting(self._log)) and not self._stopped.wait(_POLL / 5):
            pass

    def _note(self, text: str, done: int, total: int) -> None:
        self.step = (
            {"text": text, "done": done, "total": total} if done < total or not total else None
        )

    def _loop(self) -> None:
        with progress.watched_by(self._note):
            while not self._stopped.is_set():
                self._wake.clear()
                # `status` reports a log or a folder that cannot be read.
                with suppress(McbmError, OSError):
                    closed = self._log.read().outcomes.keys()
                    self._refresh()
                    self.unseen -= closed
                    self.step = None
                    self._ready.set()
                    if entries := waiting(self._log):
                        self.unseen |= {entry.id for entry in entries}
                        self._work(entries)
                        continue
                self._wake.wait(_POLL)

    def _work(self, entries: list[Entry]) -> None:
        """Edits need the photos, so a search for those goes first."""
        searches = (e for e in entries if isinstance(e.work, Task) and e.work.action == "locate")
        entry = next(searches, entries[0])
        try:
            self._carry_out(entry)
        except BusyError:
            self._note("Waiting for another mcbm process to finish with this run", 0, 0)
            self._stopped.wait(_POLL)
        except Exception as error:  # The entry is given up, so that the others are not held up.
            if not isinstance(error, McbmError | OSError):
                traceback.print_exc()
            if entry in waiting(self._log):
                self._log.close([entry], brief(error))
