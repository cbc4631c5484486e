"""Progress and warnings. All of it goes to stderr, and none of it is read as markup."""

import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from dataclasses import dataclass
from time import monotonic
from typing import TypeVar

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

T = TypeVar("T")

console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)
Watcher = Callable[[str, int, int], None]
"""Is told the present step, how many of its parts are done, and how many it has (or 0)."""
_watcher: ContextVar[Watcher | None] = ContextVar("watcher", default=None)
_listeners: ContextVar[tuple[list[str], ...]] = ContextVar("listeners", default=())
_muted = ContextVar("muted", default=False)


class _Log:
    """Where stderr is a file, says now and then what is being done, in place of bars."""

    every = 30.0  # seconds

    def __init__(self) -> None:
        self.step = "Starting"
        self._running = threading.Lock()

    @contextmanager
    def beating(self) -> Iterator[None]:
        if console.is_terminal or _watcher.get() or not self._running.acquire(blocking=False):
            yield
            return
        stop = threading.Event()
        thread = threading.Thread(target=self._beat, args=[stop], daemon=True)
        thread.start()
        try:
            yield
        finally:
            stop.set()
            thread.join()
            self._running.release()

    def _beat(self, stop: threading.Event) -> None:
        while not stop.wait(self.every):
            console.print(f"... {self.step}")


_log = _Log()


@dataclass
class _Work:
    left: float
    seconds: float = 0
    """Spent on the `done` ones. Both start from a guess, which soon counts for little."""
    done: float = 1


_expected: ContextVar[dict[str, _Work] | None] = ContextVar("expected", default=None)


@contextmanager
def forecasting() -> Iterator[None]:
    """Let every bar also show the time left for all that `expect` is told of."""
    token = _expected.set({})
    try:
        with _log.beating():
            yield
    finally:
        _expected.reset(token)


def expect(description: str, count: int, seconds_each: float) -> None:
    """Announce work. The bars of this description count it down, and correct its speed."""
    if count and (expected := _expected.get()) is not None:
        expected.setdefault(description, _Work(0, seconds_each)).left += count


def time_left() -> str:
    """Return the time left for the whole command in words; none if it is under a minute."""
    works = (_expected.get() or {}).values()
    minutes = sum(max(work.left, 0) * work.seconds / work.done for work in works) / 60
    if minutes < 1:
        return ""
    amount = f"{minutes / 60:.1f} h" if minutes > 90 else f"{minutes:.0f} min"
    return f"about {amount} left"


def say(message: str) -> None:
    if watcher := _watcher.get():
        watcher(message, 0, 0)
    else:
        console.print(message, style="dim")
        _log.step = message


@contextmanager
def watched_by(watcher: Watcher) -> Iterator[None]:
    """Send this thread's progress to `watcher`, and not to the terminal."""
    token = _watcher.set(watcher)
    try:
        yield
    finally:
        _watcher.reset(token)


def warn(message: str) -> None:
    """Print a warning, once, and hand it to everyone who is collecting them."""
    listeners = _listeners.get()
    if not (_muted.get() or any(message in heard for heard in listeners)):
        console.print(f"warning: {message}", style="yellow")
    for heard in listeners:
        if message not in heard:
            heard.append(message)


@contextmanager
def collect_warnings(known: Iterable[str] = ()) -> Iterator[list[str]]:
    """Gather the warnings given meanwhile. Those that are `known` are not printed again."""
    heard = list(known)
    token = _listeners.set((*_listeners.get(), heard))
    try:
        yield heard
    finally:
        _listeners.reset(token)


@contextmanager
def muted() -> Iterator[None]:
    """Print no warnings meanwhile, since they are of a model that is only tried out."""
    token = _muted.set(True)
    try:
        yield
    finally:
        _muted.reset(token)


@contextmanager
def bar(description: str, total: int) -> Iterator[Callable[[int], None]]:
    """Show a bar with the time left, and yield the function that advances it."""
    if watcher := _watcher.get():
        done = 0

        def advance(steps: int) -> None:
            nonlocal done
            done += steps
            watcher(description, done, total)

        advance(0)
        yield advance
        return
    work, last, finished = (_expected.get() or {}).get(description, _Work(0)), monotonic(), 0
    # A bar has one time: that of the whole command if it is known, and else its own.
    clock = TextColumn("{task.fields[left]}") if time_left() else TimeRemainingColumn()
    columns = TextColumn("{task.description}", markup=False), BarColumn(), MofNCompleteColumn()
    hidden = not (total and console.is_terminal)
    shown = Progress(*columns, clock, console=console, redirect_stdout=False, disable=hidden)
    task = shown.add_task(description, total=total, left="")

    def count(steps: int) -> None:
        nonlocal last, finished
        work.left, work.done, finished = work.left - steps, work.done + steps, finished + steps
        work.seconds, last, left = work.seconds + monotonic() - last, monotonic(), time_left()
        shown.update(task, advance=steps, left=left * (finished < total))
        if total:
            _log.step = f"{description}: {finished:,} of {total:,}" + f", {left}" * bool(left)

    with nullcontext() if hidden else shown, _log.beating() if total else nullcontext():
        count(0)
        yield count
    if total and hidden:
        console.print(f"{description}: {finished:,} of {total:,}")
        _log.step = f"Still working, after: {description}"


def track(items: Iterable[T], description: str, total: int) -> Iterator[T]:
    with bar(description, total) as advance:
        for item in items:
            yield item
            advance(1)
