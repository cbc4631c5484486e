"""Telling whether a concept's name gives away a class."""

import re
from collections.abc import Iterable, Sequence

from mcbm.data.text import MAX_NAME_LENGTH
from mcbm.model.concept import Concept
from mcbm.runtime.errors import McbmError
from mcbm.runtime.names import fold

_FILLER = ("a", "an", "the")


def _words(text: str) -> tuple[str, ...]:
    words = (word for word in re.findall(r"[^\W_]+", fold(text)) if word not in _FILLER)
    singular = (re.sub(r"(?<=..)ies$", "y", word) for word in words)
    return tuple(re.sub(r"(?<=...)(?:es|s|e)$", "", re.sub("ss$", "sses", w)) for w in singular)


class ClassNames:
    """Calling it says whether a name holds a class name, in any letter case or number.

    The last word of a longer class name ("warbler") counts too, unless it is an ordinary
    visual word ("wings"), which is known by its being among `visual`. If `lenient`, as for
    people's own names, only a name that is a class's and nothing more counts.
    """

    def __init__(
        self, classes: Sequence[str], visual: Iterable[str] = (), lenient: bool = False
    ) -> None:
        ordinary = {word for phrase in visual for word in _words(phrase)}
        self._exact = {fold(name) for name in classes}
        self._whole: set[tuple[str, ...]] = set()
        self._runs: set[tuple[str, ...]] = set()
        for synonym in (part for name in classes for part in name.split(",")):
            words = _words(re.sub(r"^\d+[._ -]+(?=\D)", "", synonym))
            self._whole.add(words)
            self._runs.add(words)
            if words and words[-1] not in ordinary and words[-1].isalpha() and len(words[-1]) > 2:
                self._runs.add(words[-1:])
        self._lenient, self.cache_key = lenient, (list(classes), sorted(self._runs), lenient)

    def is_class(self, name: str) -> bool:
        """Say whether a name is a class name and nothing more."""
        return fold(name) in self._exact or _words(name) in self._whole - {()}

    def __call__(self, name: str) -> bool:
        if self._lenient:
            return self.is_class(name)
        words = _words(name)
        runs = (words[i:j] for i in range(len(words)) for j in range(i + 1, len(words) + 1))
        return fold(name) in self._exact or not self._runs.isdisjoint(runs)


def check_name(name: str, others: list[Concept], classes: list[str]) -> None:
    if not 0 < len(name) <= MAX_NAME_LENGTH:
        raise McbmError(f"A concept's name must have 1 to {MAX_NAME_LENGTH} characters.")
    if any(fold(name) == fold(concept.name) for concept in others):
        raise McbmError(f"There already is a concept {name!r}. Merge them, or use another name.")
    if ClassNames(classes).is_class(name):
        raise McbmError(f"{name!r} is a class name, which explains nothing. Say what is seen.")
