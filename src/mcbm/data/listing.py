"""What a layout reader returns: labelled files, before they are checked and split."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from mcbm.data.text import fold

SPLIT_NAMES = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "dev"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}


def split_named(name: str) -> str | None:
    return SPLIT_NAMES.get(fold(name).removesuffix("set").strip())


class Entry(NamedTuple):
    path: Path
    label: str
    split: str | None = None
    group: str | None = None
    """Photos of one group, such as one lesion or patient, stay in one split."""


@dataclass(frozen=True)
class Listing:
    entries: list[Entry]
    order: list[str] = field(default_factory=list)
    """The layout's own order of classes, where it has one."""
