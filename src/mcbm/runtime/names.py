"""Comparing names as people type them."""

import unicodedata
from collections.abc import Sequence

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
