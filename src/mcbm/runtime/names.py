"""Comparing names as people type them."""

import unicodedata
from collections.abc import Iterable, Sequence

from .errors import McbmError, nearest


def tidy(text: str) -> str:
    """Drop the differences that no one can see: Unicode forms and runs of spaces."""
    return " ".join(unicodedata.normalize("NFC", text).replace("\u200b", "").split())


def fold(text: str) -> str:
    """Return the form in which names are compared."""
    return tidy(text.replace("_", " ")).casefold()


def find_name(concepts: Sequence[str], name: str) -> int:
    if name in concepts:
        return concepts.index(name)
    if fold(name) in (folded := [fold(known) for known in concepts]):
        return folded.index(fold(name))
    hint = nearest(name, concepts)
    raise McbmError(f"There is no concept {name!r}.{hint} `mcbm concepts list` shows them all.")


def names_within(text: str, names: Iterable[str | None]) -> list[str]:
    """Return the names that occur in a text as whole words, folded."""
    return [fold(name) for name in names if name and f" {fold(name)} " in f" {fold(text)} "]


def spelled_as(name: str, known: Sequence[str]) -> str:
    """Return the known name that this one means, or else itself."""
    return name if name in known else next((k for k in known if fold(k) == fold(name)), name)
