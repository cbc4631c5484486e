"""Tables of attributes as experts keep them, read as yes-or-no labels."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

from mcbm import progress
from mcbm.data.layouts import cub_root, cub_table
from mcbm.data.listing import split_named
from mcbm.data.tables import IMAGE_COLUMNS, Table, is_blank, numbers, read_table, spelling, truth
from mcbm.data.text import read_text
from mcbm.errors import some
from mcbm.runtime.errors import McbmError
from mcbm.runtime.names import fold

_MOST_VALUES = 12
_GRADES = (
    ("none", "absent", "no", "minimal", "mild", "moderate", "marked", "severe"),
    ("very low", "low", "medium", "high", "very high"),
    ("small", "medium", "large"),
    ("-", "0", "+", "++", "+++", "++++"),
    ("i", "ii", "iii", "iv", "v"),
)
_BLANK_IS_ABSENT = "have only marks and blanks, so a blank is absent (write ? for unknown)"
_MINUS_ONE_IS_ABSENT = "have 1 and -1, so -1 is absent (write ? for unknown)"
_MINUS_ONE_IS_UNKNOWN = "have -1 where the table also has 0, so -1 is unknown, and not absent"
_CUB_LABELS = "image_attribute_labels.txt"
_CUB_NOT_VISIBLE = "1"

Cell = tuple[str, str, bool]
"""A photo, an attribute, and whether it is present."""
_Reader = Callable[[str], dict[str, bool] | None]
"""From a cell's value to its attributes; None if the value does not belong in the column."""


def read_attributes(
    source: Path, classes: Sequence[str], class_of: Callable[[str], int | None] = lambda _: None
) -> Iterator[Cell]:
    """`class_of` gives the class of the photo that a cell names."""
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
        values = _values(table, answer[0], _absent_marks([_spellings(table, answer[0])])[0] - {""})
        return (
            cell
            for line, value in values.items()
            for cell in _cells(table, line, image, value, _yes_or_no(table.rows[line][concept[0]]))
        )
    return _wide_cells(table, image, classes, class_of)


def _wide_cells(
    table: Table, image: int, classes: Sequence[str], class_of: Callable[[str], int | None]
) -> Iterator[Cell]:
    columns = [column for column in range(len(table.header)) if column != image]
    spellings = [_spellings(table, column) for column in columns]
    labels = {line: class_of(row[image]) for line, row in table.rows.items()}
    readers, notes = [], defaultdict(list)
    for column, seen, absent in zip(columns, spellings, _absent_marks(spellings), strict=True):
        name, values = table.header[column], _values(table, column, absent)
        if not (name or values):
            continue
        reader = _reader(name, Counter(values.values()), classes) if name else "no heading"
        if _repeats_the_class((value, labels[line]) for line, value in values.items()):
            reader = "the classes"
        if isinstance(reader, str):
            notes["are skipped"].append(f"{name or f'column {column + 1}'} ({reader})")
            continue
        readers.append((values, reader))
        if "" in absent:
            notes[_BLANK_IS_ABSENT].append(name)
        elif "-1" in seen - {*values.values()}:
            notes[_MINUS_ONE_IS_ABSENT if absent else _MINUS_ONE_IS_UNKNOWN].append(name)
    for note, names in notes.items():
        progress.warn(f"These columns of {table.path} {note}: {some(names, len(names))}.")
    return (
        cell
        for line in table.rows
        for values, reader in readers
        if line in values
        for cell in _cells(table, line, image, values[line], reader)
    )


def _spellings(table: Table, column: int) -> set[str]:
    return set(map(spelling, {row[column] for row in table.rows.values()}))


def _absent_marks(columns: list[set[str]]) -> list[set[str]]:
    """Return for each column what stands for "absent" there, though it can mean "unknown"."""
    with_no = any("-1" in cells and False in map(truth, cells) for cells in columns)

    def marks(cells: set[str]) -> set[str]:
        others = {value for value in cells if value != "-1" and not is_blank(value)}
        if not all(map(truth, others)):
            return set()
        signs = cells & ({"-"} if with_no else {"-", "-1"})
        return signs or (cells & {""} if others and "-1" not in cells else set())

    return list(map(marks, columns))


def _values(table: Table, column: int, absent: set[str]) -> dict[int, str]:
    """Return by line the cells that say something."""
    spelled = {cell: spelling(cell) for cell in {row[column] for row in table.rows.values()}}
    graded = {"-"} if "++" in spelled.values() else set()
    said = {
        cell: "0" if value in absent else value
        for cell, value in spelled.items()
        if value in absent | graded or not (value == "-1" or is_blank(value))
    }
    return {line: said[row[column]] for line, row in table.rows.items() if row[column] in said}


def _repeats_the_class(cells: Iterable[tuple[str, int | None]]) -> bool:
    """Say whether values and classes pair off one to one, but for a few slips."""
    pairs = Counter(cell for cell in cells if cell[1] is not None)
    commonest = {label: (value, n) for (value, label), n in pairs.most_common()[::-1]}
    distinct = len({value for value, _ in commonest.values()}) == len(commonest) > 1
    fitting = sum(count for _, count in commonest.values())
    return distinct and fitting >= max(0.98 * pairs.total(), 3 * len(commonest))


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
    small = sorted(int(value) for value in values if re.fullmatch(r"[0-9]{1,2}", value))
    steps = len(small) == len(values) > 1 and small[-1] - small[0] <= len(small)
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
    scales = [[str(number) for number in small]] * steps + [list(scale) for scale in _GRADES]
    scale = next((scale for scale in scales if {*values} <= {*scale}), None)
    if scale and len(values) > 2:
        grades = sorted(values, key=scale.index)
        return lambda value: {
            f"{name}: {grade}{' or more' * (grade != grades[-1])}": grades.index(value) >= k
            for k, grade in enumerate(grades)
            if k
        }
    if not steps and len(numbers(values)) == len(values):
        return "measurements"
    kinds = sorted({*map(fold, values)})
    return lambda value: {f"{name}: {kind}": kind == fold(value) for kind in kinds}


def _cells(table: Table, line: int, image: int, value: str, reader: _Reader) -> Iterator[Cell]:
    if (attributes := reader(value)) is None:
        raise table.error(line, f"{value!r} is not yes, no, 1, 0 or empty. Correct it.")
    yield from ((table.rows[line][image], name, present) for name, present in attributes.items())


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


def read_rounds(source: Path) -> Iterator[tuple[str, str, int]]:
    """Yield a photo, an attribute and its round of questions, if the table has such a column."""
    if source.is_file() and source.name != _CUB_LABELS:
        table = read_table(source)
        columns = [table.find(names) for names in (IMAGE_COLUMNS, ["concept"], ["round"])]
        for row in table.rows.values() if all(columns) else ():
            photo, concept, turn = (row[found[0]] for found in columns)
            if spelling(turn).isdecimal():
                yield photo, concept, int(spelling(turn))
