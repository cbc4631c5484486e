"""Tables of attributes as experts keep them, read as yes-or-no labels."""

import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from mcbm import progress
from mcbm.data.layouts import cub_root, cub_table
from mcbm.data.listing import split_named
from mcbm.data.tables import IMAGE_COLUMNS, Table, read_table, spelling, truth
from mcbm.data.text import read_text
from mcbm.errors import McbmError, some
from mcbm.runtime.names import fold

_UNKNOWN = ("", "-1", "?", "-", "na", "n/a", "#n/a", "nan", "unknown")
_MOST_VALUES = 12
_GRADES = (
    ("none", "absent", "no", "minimal", "mild", "moderate", "marked", "severe"),
    ("very low", "low", "medium", "high", "very high"),
    ("small", "medium", "large"),
    ("0", "+", "++", "+++", "++++"),
    ("i", "ii", "iii", "iv", "v"),
)
_CUB_LABELS = "image_attribute_labels.txt"
_CUB_NOT_VISIBLE = "1"

Cell = tuple[str, str, bool]
"""A photo, an attribute, and whether it is present."""
_Reader = Callable[[str], dict[str, bool] | None]
"""From a cell's value to its attributes; None if the value does not belong in the column."""


def read_attributes(source: Path, classes: Sequence[str]) -> Iterator[Cell]:
    if source.name == _CUB_LABELS:
        return _cub_cells(source.parent.parent)
    if source.is_dir():
        return _cub_cells(source.parent if source.name == "attributes" else source)
    table = read_table(source)
    image = table.find(IMAGE_COLUMNS)[0]
    concept, answer = table.find(["concept"]), table.find(["present", "label", "value", "answer"])
    if concept and answer:
        if line := next((n for n, row in table.rows.items() if not row[concept[0]]), None):
            raise table.error(line, "no concept is named. Fill it in, or remove the row.")
        return (
            cell
            for line, row in table.rows.items()
            for cell in _cells(table, line, image, answer[0], _yes_or_no(row[concept[0]]))
        )
    readers, skipped = {}, []
    for column, name in enumerate(table.header):
        values = Counter(spelling(row[column]) for row in table.rows.values())
        for blank in _UNKNOWN:
            del values[blank]
        if column == image or not (name or values):
            continue
        reader = _reader(name, values, classes) if name else "no heading"
        if isinstance(reader, str):
            skipped.append(f"{name or f'column {column + 1}'} ({reader})")
        else:
            readers[column] = reader
    if skipped:
        progress.warn(f"These columns of {source} are skipped: {some(skipped, len(skipped))}.")
    return (
        cell
        for line in table.rows
        for column, reader in readers.items()
        for cell in _cells(table, line, image, column, reader)
    )


def attribute_key(name: str) -> tuple[str, ...]:
    """Return what is equal for names of one attribute: "black wings, 2", has_wing_color::black."""
    words = re.findall(r"[^\W_]+|\++", re.sub(r", \d+$", "", fold(name)))
    same = {"primary": "plumage", "gray": "grey"}
    kept = (same.get(w, w) for w in words if w not in ("a", "an", "has", "color", "colour", "yes"))
    return tuple(sorted(re.sub(r"(?<=..[^s])s$", "", word) for word in kept)) or (fold(name),)


def _yes_or_no(name: str) -> _Reader:
    return lambda value: None if (present := truth(value)) is None else {name: present}


def _reader(name: str, values: Counter[str], classes: Sequence[str]) -> _Reader | str:
    """Return how to read a column with these values, or why it is skipped."""
    odd = {value: count for value, count in values.items() if truth(value) is None}
    numbers = sorted(int(value) for value in values if re.fullmatch(r"[0-9]{1,2}", value))
    steps = len(numbers) == len(values) > 1 and numbers[-1] - numbers[0] <= len(numbers)
    if not values:
        return "empty"
    if len(values) > 1 and {*map(fold, values)} <= {*map(fold, classes)} and odd and not steps:
        return "the classes"
    # A rare other value among yes and no is a slip, which is then reported with its line.
    if not odd or (
        not steps and sum(odd.values()) < max(2, 0.02 * values.total()) < values.total()
    ):
        return _yes_or_no(name)
    if all(map(split_named, values)):
        return "the split"
    if len(values) == 1:
        return "one value only"
    if len(values) > _MOST_VALUES or 2 < len(values) == values.total():
        return "too many different values"
    scales = [[str(number) for number in numbers]] * steps + [list(scale) for scale in _GRADES]
    scale = next((own for own in scales if {*values} <= {*own}), None)
    if scale and len(values) > 2:
        grades = sorted(values, key=scale.index)
        return lambda value: {
            f"{name}: {grade}{' or more' * (grade != grades[-1])}": grades.index(value) >= k
            for k, grade in enumerate(grades)
            if k
        }
    if not steps and all(re.fullmatch(r"[-+]?[\d.,]+", value) for value in values):
        return "measurements"
    kinds = sorted({*map(fold, values)})
    return lambda value: {f"{name}: {kind}": kind == fold(value) for kind in kinds}


def _cells(table: Table, line: int, image: int, column: int, reader: _Reader) -> Iterator[Cell]:
    row = table.rows[line]
    if (value := spelling(row[column])) not in _UNKNOWN:
        if (attributes := reader(value)) is None:
            raise table.error(line, f"{row[column]!r} is not yes, no, 1, 0 or empty. Correct it.")
        yield from ((row[image], name, present) for name, present in attributes.items())


def _cub_cells(folder: Path) -> Iterator[Cell]:
    root = cub_root(folder) or folder
    places = (root / "attributes", root, root.parent)
    listed = next((p / "attributes.txt" for p in places if (p / "attributes.txt").is_file()), None)
    if listed is None:
        raise McbmError(
            f"{folder} is not a table, and CUB's attributes.txt is not in or beside it."
        )
    names, files = cub_table(listed), cub_table(root / "images.txt")
    path = root / "attributes" / _CUB_LABELS
    for number, line in enumerate(read_text(path).splitlines(), start=1):
        if fields := line.split()[:4]:  # Some of the official rows have a stray extra field.
            if len(fields) < 4 or fields[0] not in files or fields[1] not in names:
                raise McbmError(
                    f"{path}, line {number}: not an image, attribute, label and certainty."
                )
            if fields[3] != _CUB_NOT_VISIBLE:
                yield files[fields[0]], names[fields[1]], fields[2] == "1"
