"""Progress and warnings. All of it goes to stderr, and none of it is read as markup."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TypeVar

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

T = TypeVar("T")

console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)
Watcher = Callable[[str, int, int], None]
"""Is told the present step, how many of its parts are done, and how many it has (or 0)."""
_watcher: ContextVar[Watcher | None] = ContextVar("watcher", default=None)
_listeners: ContextVar[tuple[list[str], ...]] = ContextVar("listeners", default=())


def say(message: str) -> None:
    if watcher := _watcher.get():
        watcher(message, 0, 0)
    else:
        console.print(message, style="dim")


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
    if not any(message in heard for heard in listeners):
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
    columns = (
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        MofNCompleteColumn(),
        TimeRemainingColumn(elapsed_when_finished=True),
    )
    with Progress(*columns, console=console, redirect_stdout=False, disable=not total) as shown:
        task = shown.add_task(description, total=total)
        yield lambda steps: shown.advance(task, steps)


def track(items: Iterable[T], description: str, total: int) -> Iterator[T]:
    with bar(description, total) as advance:
        for item in items:
            yield item
            advance(1)
