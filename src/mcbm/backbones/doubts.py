"""Signs that a network, as it was loaded, may not be the classifier that the user means."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from mcbm import progress
from mcbm.runtime.errors import McbmError

_fatal = ContextVar("fatal", default=False)


@contextmanager
def refused(fatal: bool) -> Iterator[None]:
    """Make doubts errors. They are harmless only where a new head is fitted anyway."""
    token = _fatal.set(fatal)
    try:
        yield
    finally:
        _fatal.reset(token)


def doubt(message: str) -> None:
    if _fatal.get():
        raise McbmError(
            f"{message} To use only the network's features, with a new head, pass --probe."
        )
    progress.warn(message)
