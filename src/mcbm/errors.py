"""The errors that a user can cause and cure, and the words for them."""

from collections.abc import Iterable

from mcbm.runtime.errors import McbmError, brief, nearest

__all__ = [
    "ESTIMATED",
    "MULTI_LABEL",
    "NO_FIT",
    "McbmError",
    "brief",
    "counted",
    "missing_extra",
    "nearest",
    "some",
]

NO_FIT = (
    "The vocabulary does not fit these photos: it has no words for what they show, or the "
    "annotator cannot see them. Patterns decide. Name them, or teach your own concepts, in `mcbm "
    "workbench`. Or give a table of labels (--annotator table:FILE), a language model (--namer) or "
    "a fitting --domain."
)
ESTIMATED = "Every concept reads the whole photo, so any map or place is only an estimate."
MULTI_LABEL = (
    "looks multi-label, and in mcbm a photo has one class. Give each label a column of yes and no, "
    "and fit one column at a time, as in --columns.label crack --normal no."
)


def some(items: Iterable[object], limit: int = 5) -> str:
    """List the first few items for a message."""
    words = [str(item) for item in items]
    more = f" and {len(words) - limit} more" if len(words) > limit else ""
    return ", ".join(words[:limit]) + more


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def missing_extra(purpose: str, extra: str, packages: str) -> McbmError:
    return McbmError(f"{purpose} needs mcbm's {extra!r} extra: pip install {packages}")


ADVICE = {
    None: "More answers no longer help.",
    "answers": "More answers would help.",
    "place": "Yes and no do not show where to look. Point at it in about eight photos.",
    "backbone": "This backbone seems not to see it. Try another --backbone, or larger photos.",
}
"""For a taught concept, by the `advice` of its quality."""
