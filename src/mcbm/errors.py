"""The errors that a user can cause and cure, and the words for them."""

from collections.abc import Iterable
from difflib import get_close_matches

NO_FIT = (
    "The vocabulary does not fit these photos: it has no words for what they show, or the "
    "annotator cannot see them. Teach your own concepts (`mcbm concepts ask` and `teach`), or give "
    "a table of labels (--annotator table:FILE), a language model (--namer) or a fitting --domain."
)
MULTI_LABEL = (
    "looks multi-label, which mcbm does not do: a photo has one class. Keep one label a photo, "
    "fit each label as a yes-or-no task, or make a combination a class, named as 'a and b'."
)


class McbmError(Exception):
    """A problem with the input or the surroundings. The message names the cause and the cure."""


def nearest(word: str, known: Iterable[str]) -> str:
    """Return " Did you mean ...?" with the known word most like `word`, if there is any."""
    match = get_close_matches(word, list(known), n=1, cutoff=0.3)
    return f" Did you mean {match[0]!r}?" if match else ""


def some(items: Iterable[object], limit: int = 5) -> str:
    """List the first few items for a message."""
    words = [str(item) for item in items]
    more = f" and {len(words) - limit} more" if len(words) > limit else ""
    return ", ".join(words[:limit]) + more


def brief(error: BaseException) -> str:
    """Shorten another library's error to one line."""
    return " ".join(str(error).split())[:300] or type(error).__name__


def missing_extra(purpose: str, extra: str, packages: str) -> McbmError:
    return McbmError(f"{purpose} needs mcbm's {extra!r} extra: pip install {packages}")
