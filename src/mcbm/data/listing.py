"""What every reader returns: labelled files, before they are checked and split."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from mcbm import progress
from mcbm.data.boxes import Box
from mcbm.errors import some
from mcbm.runtime.names import fold

SPLIT_NAMES = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "dev", "eval", "evaluation"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}


def split_named(name: str) -> str | None:
    return SPLIT_NAMES.get(fold(name).removesuffix("set").strip())


def split_within(name: str) -> str | None:
    """Return the split that any word of a name such as "test_hard" stands for."""
    return next(filter(None, map(split_named, re.split(r"[\W_\d]+", name))), None)


def choose_splits(names: Iterable[str], source: object) -> dict[str, str | None]:
    """Return the split of each of a Hugging Face set's named parts that is to be used.

    "test_hard" is the test split only if there is no plain "test". A part of any other name is
    trained on only if there is no training split.
    """
    roles = {name: split_within(name) for name in names}
    plain = {name for name in roles if split_named(re.sub(r"[\W_\d]+$", "", name))}
    taken = {roles[name] for name in plain} | ({None} if "train" in roles.values() else set())
    chosen = {name: role for name, role in roles.items() if name in plain or role not in taken}
    if left := [name for name in roles if name not in chosen]:
        progress.warn(
            f"These splits of {source} are left out: {some(left)}. To test on one, give it as "
            "--test, or to `evaluate`."
        )
    return chosen


@dataclass(frozen=True, slots=True)
class Example:
    path: Path
    label: str
    split: str | None = None
    group: str | None = None
    """Photos of one group, such as one lesion or patient, stay in one split."""
    box: Box | None = None
    """The part of the photo that the label is of."""
    cut_from: Path | None = None
    """Once that part is a file: its photo, or the first photo of its patient."""
    columns: Mapping[str, str] = field(default_factory=dict, compare=False)
    """The rest of its row, as text, if the data set has columns."""
    line: int | None = field(default=None, compare=False)
    """Its line, if it comes from a label table."""


@dataclass(frozen=True)
class Listing:
    examples: list[Example]
    order: list[str] = field(default_factory=list)
    """The layout's own order of classes, where it has one."""
