"""Splits and groups that a data set gives in columns, whichever reader found those."""

import re
from collections.abc import Sequence
from dataclasses import replace
from itertools import chain

from mcbm.config import Columns
from mcbm.data.listing import Example, split_named
from mcbm.data.tables import spelling
from mcbm.errors import some
from mcbm.runtime.errors import McbmError, nearest
from mcbm.runtime.names import fold

_USUAL = {
    "label": (
        *("label", "labels", "class", "class name", "label name", "category"),
        *("dx", "diagnosis", "species", "target"),
    ),
    "split": ("split", "set", "subset", "partition"),
    "group": (
        *("group", "group id", "lesion id"),
        *("patient", "patient id", "subject id", "participant id", "person id"),
    ),
}
_NARROWER_GROUPS = ("case id", "slide id", "specimen id", "video id")  # if there is no other


def _letters(name: str) -> str:
    """Return one spelling for "PatientID", "patient-id" and "patient_id"."""
    return re.sub(r"[\s.-]", "", fold(name))


def column_for(role: str, header: Sequence[str], chosen: Columns, source: object) -> str | None:
    """Return the column that the user chose for a role, or else the one of a usual name."""
    given: str | None = getattr(chosen, role)
    matches = [name for name in header if given and fold(name) == fold(given)]
    if given is None:
        tiers = [_USUAL[role], *([name] for name in _NARROWER_GROUPS if role == "group")]
        found = ([n for n in header if _letters(n) in map(_letters, tier)] for tier in tiers)
        matches = next(filter(None, found), [])
    if len(matches) > 1:
        raise McbmError(
            f"{source} has several columns that could hold the {role}: {some(matches)}. "
            f"Name one with --columns.{role}."
        )
    if given and not matches:
        raise McbmError(f"{source} has no column {given!r}.{nearest(given, header)}")
    return matches[0] if matches else None


def with_splits_and_groups(
    examples: list[Example], chosen: Columns, source: object
) -> list[Example]:
    """Read both from the columns. Test or validation files outrank a split column of usual name."""
    if not (header := list(dict.fromkeys(chain.from_iterable(e.columns for e in examples)))):
        return examples
    by_file = chosen.split is None and any(e.split in ("val", "test") for e in examples)
    split = None if by_file else column_for("split", header, chosen, source)
    group, read = column_for("group", header, chosen, source), dict[object, Example]()
    for number, example in enumerate(examples):
        cells, where = example.columns, f"{source}" + f", line {example.line}" * bool(example.line)
        part = split_named(spelling(cells.get(split, ""))) if split else example.split
        if split and not part:
            raise McbmError(
                f"{where}: the split {cells.get(split, '')!r} is not train, val or test. If the "
                f'column {split!r} means something else, pass --columns.split "".'
            )
        new = replace(example, split=part, group=fold(cells.get(group, "")) if group else None)
        # A table may repeat a row, which then counts once.
        same = number if not example.line else new if example.box else example.path
        if read.setdefault(same, new) != new:
            raise McbmError(
                f"{where}: {example.path.name} is listed above with another label or split."
            )
    return list(read.values())
