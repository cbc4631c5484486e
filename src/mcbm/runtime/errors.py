"""The error that a user can cure, and words for its messages."""

import importlib
from collections.abc import Iterable
from difflib import get_close_matches
from typing import Any


class McbmError(Exception):
    """A problem with the input or the surroundings. The message names the cause and the cure."""


def nearest(word: str, known: Iterable[str]) -> str:
    """Return " Did you mean ...?" with the known word most like `word`, if there is any."""
    match = get_close_matches(word, list(known), n=1, cutoff=0.3)
    return f" Did you mean {match[0]!r}?" if match else ""


def brief(error: BaseException) -> str:
    """Shorten another library's error to one line."""
    return " ".join(str(error).split())[:300] or type(error).__name__


def reader(module: str, extra: str, files: str) -> Any:
    """Import the library that reads a special format."""
    try:
        return importlib.import_module(module)
    except ImportError:
        raise McbmError(f"{files} needs the {extra!r} extra, which installs {module}") from None
