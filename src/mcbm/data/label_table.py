"""A table of photos and their labels as a data set."""

import re
import shlex
from collections import Counter, defaultdict
from dataclasses import replace
from pathlib import Path

from mcbm import progress
from mcbm.config import Columns
from mcbm.data import label_studio
from mcbm.data.boxes import table_boxes
from mcbm.data.columns import column_for
from mcbm.data.listing import Example, Listing
from mcbm.data.lookup import PhotoIndex
from mcbm.data.tables import IMAGE_COLUMNS, Table, read_table, spelling, truth
from mcbm.errors import MULTI_LABEL, some
from mcbm.runtime.errors import McbmError
from mcbm.runtime.images import find_images
from mcbm.runtime.names import fold

_LISTS = re.compile(r"[;,|\[\]{}()'\"]")
_JOINS = re.compile(r"[\s+&/]")


def open_table(path: Path, columns: Columns) -> tuple[Table, int]:
    """Return the table, and its column of photos."""
    names = [columns.image] if columns.image else IMAGE_COLUMNS
    table = label_studio.read_json(path) if label_studio.is_json(path) else read_table(path, names)
    return table, (table.find(names) or [table.require(names[0])])[0]


def read_label_table(path: Path, columns: Columns, root: Path | None = None) -> Listing:
    """Read a label column or one-hot columns. Photos are looked for below `root`."""
    table, image = open_table(path, columns)
    if label_studio.is_export(table):
        table = label_studio.as_plain_table(table, image, columns.label)
    boxes = table_boxes(table, image) if columns.boxes else None
    if boxes:  # Other rows are of photos that show nothing.
        table = replace(table, rows={line: table.rows[line] for line in boxes})
    label, *others = (
        column_for(role, table.header, columns, path) for role in ("label", "split", "group")
    )
    if label is None:
        order, labels = _one_hot(table, {image, *map(table.require, filter(None, others))})
    else:
        order, labels = [], _label_column(table, table.require(label), columns.match_case)
        _check_one_label_each(table, labels)
    examples = [
        Example(
            photo,
            labels[line],
            box=boxes[line] if boxes else None,
            columns=dict(zip(table.header, table.rows[line], strict=True)),
            line=line,
        )
        for line, photo in photos_of(table, image, (root or path.parent).absolute()).items()
    ]
    return Listing(examples, order)


def _label_column(table: Table, column: int, match_case: bool) -> dict[int, str]:
    spellings: dict[str, Counter[str]] = defaultdict(Counter)
    if {spelling(row[column]) for row in table.rows.values()} in ({"", "1"}, {"", "x"}):
        return {line: "yes" if row[column] else "no" for line, row in table.rows.items()}  # ticks
    for line, row in table.rows.items():
        if not row[column]:
            raise table.error(line, "the label is empty. Fill it in, or remove the row.")
        spellings[row[column].casefold()][row[column]] += 1
    if match_case:
        return {line: row[column] for line, row in table.rows.items()}
    usual = {name: min(seen, key=lambda s: (-seen[s], s)) for name, seen in spellings.items()}
    if mixed := [" = ".join(seen) for seen in spellings.values() if len(seen) > 1]:
        progress.warn(
            f"Labels that differ only in letter case are read as one class: {some(mixed)}. "
            "Pass --columns.match-case to keep them apart."
        )
    return {line: usual[row[column].casefold()] for line, row in table.rows.items()}


def _check_one_label_each(table: Table, labels: dict[int, str]) -> None:
    """Stop at a cell that lists classes. With spaces it may be a name, as "red pepper" is."""
    lines = {label: line for line, label in reversed(labels.items())}

    def parts(label: str, separator: re.Pattern[str]) -> set[str]:
        return {fold(part) for part in separator.split(label)} - {""}

    def listing(separator: re.Pattern[str]) -> str | None:
        split = {label: parts(label, separator) for label in sorted(lines, key=lines.__getitem__)}
        alone = set[str]().union(*(words for words in split.values() if len(words) == 1))
        lists = (label for label, words in split.items() if len(words) > 1 and words <= alone)
        return next(lists, None)

    if label := listing(_LISTS):
        raise table.error(lines[label], f"{label!r} lists classes, so the table {MULTI_LABEL}")
    if label := listing(_JOINS):
        progress.warn(
            f"Labels such as {label!r} are read as classes of their own. If they list classes, "
            f"{table.path} {MULTI_LABEL}"
        )


def _one_hot(table: Table, taken: set[int]) -> tuple[list[str], dict[int, str]]:
    def is_flag(column: int) -> bool:
        filled = [truth(row[column]) for row in table.rows.values() if row[column]]
        return filled.count(None) * 2 < len(filled)

    columns = [i for i, name in enumerate(table.header) if name and i not in taken and is_flag(i)]
    if len(columns) < 2:
        raise McbmError(
            f"{table.path} has neither a label column nor one-hot columns; it has "
            f"{some(table.header, 10)}. Name the label column with --columns.label."
        )
    labels = {}
    for line, row in table.rows.items():
        if odd := [row[i] for i in columns if row[i] and truth(row[i]) is None]:
            raise table.error(line, f"{odd[0]!r} in a one-hot column is neither 0 nor 1.")
        marked = [table.header[i] for i in columns if truth(row[i])]
        if len(marked) != 1:
            first = columns[0]
            no = next((r[first] for r in table.rows.values() if truth(r[first]) is False), "no")
            raise table.error(
                line,
                f"{len(marked)} one-hot columns are set ({some(marked) or 'none'}), and a photo "
                "needs exactly one. Correct the row. If the table is multi-label, fit one column "
                f"at a time, as in --columns.label {shlex.quote(table.header[first])} --normal "
                f"{shlex.quote(no)}",
            )
        labels[line] = marked[0]
    return [table.header[i] for i in columns], labels


def photos_of(table: Table, column: int, root: Path) -> dict[int, Path]:
    if not root.is_dir():
        raise McbmError(f"The folder {root} does not exist. Check --images.")
    index = None
    photos = {}
    for line, row in table.rows.items():
        if not row[column]:
            raise table.error(line, "no photo is named. Fill it in, or remove the row.")
        photos[line] = root / row[column].replace("\\", "/")
        if not photos[line].is_file():
            index = index or PhotoIndex(find_images(root), root)
            names = label_studio.file_names(row[column])
            matches = next(filter(None, map(index.matches, names)), [])
            if not all(_is_copy(matches[0], other) for other in matches[1:]):
                raise table.error(line, f"{row[column]} could be {some(matches)}. Give more of it.")
            # A photo that is not found stays listed, to be named with the unreadable ones.
            photos[line] = matches[0] if matches else photos[line]
    if not any(photo.is_file() for photo in photos.values()):
        raise McbmError(
            f"None of the photos in {table.path} (column {table.header[column]!r}) is below "
            f"{root}. Give their folder with --images, or their column with --columns.image."
        )
    return photos


def _is_copy(a: Path, b: Path) -> bool:
    """Kaggle's HAM10000 has each folder twice, in two letter cases."""
    return str(a).casefold() == str(b).casefold() and a.stat().st_size == b.stat().st_size
