"""CSV, TSV, Excel and parquet tables as people save them. Every cell stays text."""

import csv
import io
import json
import re
import unicodedata
import zipfile
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, chain, islice
from pathlib import Path
from typing import Any, TextIO

from mcbm.data.text import MAX_TEXT_BYTES, check_size, read_text
from mcbm.errors import some
from mcbm.runtime.errors import McbmError, brief, nearest
from mcbm.runtime.names import fold, tidy

SUFFIXES = (".csv", ".tsv", ".tab", ".txt", ".xlsx", ".xlsm", ".xls", ".parquet", ".jsonl")
MAX_CELLS = 100_000_000
IMAGE_COLUMNS = (
    *("image", "image path", "path", "file path", "filepath", "file name", "filename", "file"),
    *("image name", "image file", "image id", "imageid", "photo", "picture", "img", "id"),
)
_BLANK = re.compile(r"|-|\?|n/?a|nan|null|unknown|#[\w/¡¿]+[!?]|#n/[av]|#+")  # Excel's errors too
_NUMBER = {  # by the decimal mark
    ".": re.compile(r"[-+]?(\d+|[1-9]\d{0,2}([, ']\d{3})+)?(\.\d+)?(?<=\d)(e[-+]?\d+)?", re.I),
    ",": re.compile(r"[-+]?(\d+|[1-9]\d{0,2}([. ']\d{3})+)?(,\d+)?(?<=\d)(e[-+]?\d+)?", re.I),
}
_HEADER_WITHIN, _BATCH = 50, 1024
_FORMULA = re.compile(r"\s*[=+\-@]|[\t\r]")
_UNSEEN = re.compile(r"\x00|\x1b\[[\d;]*m")  # padding, and a terminal's colours
_TRUTH = {
    **dict.fromkeys(("1", "+1", "true", "yes", "y", "x", "present", "+", "✓", "✔"), True),
    **dict.fromkeys(("0", "false", "no", "n", "absent"), False),
}


class NoHeaderError(McbmError):
    """No row names the column that a table is known by."""


@dataclass(frozen=True)
class Table:
    path: Path
    header: list[str]
    rows: dict[int, list[str]]
    """By line number, each as long as the header."""

    def find(self, names: Iterable[str]) -> list[int]:
        """Return the columns that have one of these names, in the order of the names."""
        folded = [fold(cell) for cell in self.header]
        return [i for name in names for i, cell in enumerate(folded) if cell == fold(name)]

    def require(self, name: str) -> int:
        if matches := self.find([name]):
            return matches[0]
        raise McbmError(f"{self.path} has no column {name!r}.{nearest(name, self.header)}")

    def error(self, line: int, problem: str) -> McbmError:
        return McbmError(f"{self.path}, line {line}: {problem}")


def spelling(cell: str) -> str:
    """Return one spelling for "Round." and "round", and for "2,0" and "2e+00"."""
    text = "".join(filter(str.isprintable, unicodedata.normalize("NFKC", cell))).casefold()
    if re.fullmatch(r"\d\.?\d*e[-+]\d\d", text):
        text = f"{float(text):f}"
    text = re.sub("[\u2212\u2013\u2014]", "-", text).removesuffix("\ufe0f")
    return re.sub(r"(?<=\d)(\.0+|,(?!000$)0+)$|(?<=[^\W\d])\.$", "", text)


def is_blank(cell: str) -> bool:
    return bool(_BLANK.fullmatch(spelling(cell)))


def numbers(cells: Iterable[str]) -> dict[str, float]:
    """Return the cells that are numbers. The column as a whole says what "1,910" means."""
    texts = {
        cell: unicodedata.normalize("NFKC", cell).replace("\u2212", "-") for cell in set(cells)
    }
    readings = (
        {
            cell: float(re.sub(rf"[^-+\deE{mark}]", "", text).replace(",", "."))
            for cell, text in texts.items()
            if form.fullmatch(text)
        }
        for mark, form in _NUMBER.items()
    )
    return max(readings, key=len)


def truth(cell: str) -> bool | None:
    """Read a yes-or-no cell; None if it is neither."""
    return _TRUTH[cell] if cell in _TRUTH else _TRUTH.get(spelling(cell))


def read_table(path: Path, key_columns: Collection[str] = IMAGE_COLUMNS) -> Table:
    """Read the table whose header is the first row to name one of `key_columns`."""
    check_size(path)
    wanted, first = {fold(name) for name in key_columns}, []
    try:
        for reading in _readings(path):
            rows = enumerate(([cell_text(cell) for cell in row] for row in reading), start=1)
            for line, row in islice(rows, _HEADER_WITHIN):
                first += [row] * (line == 1 and bool(row))
                if sum(map(bool, row)) > 1 and wanted.intersection(map(fold, row)):
                    return _body(path, row, rows)
    except (
        csv.Error,
        zipfile.BadZipFile,
        ValueError,
        KeyError,
        SyntaxError,
        RecursionError,
    ) as error:
        raise McbmError(f"{path} cannot be read as a table: {brief(error)}") from error
    if first and max(map(len, first)) == 1 and " " in first[0][0]:
        raise McbmError(
            f"{path} has only spaces between its fields, and names may hold spaces too. Separate "
            "them by commas or tabs, under a first line such as image,label"
        )
    raise NoHeaderError(
        f"{path} has no header row with a column named {some(key_columns, 6)}. Add a first line "
        "such as image,label or name the column of the photos with --columns.image."
    )


def rows_of_records(records: Sequence[Any]) -> list[list[object]]:
    """Return a header and rows for JSON objects. A list or an object in a cell stays JSON."""
    if not all(isinstance(record, dict) for record in records):
        raise ValueError("each entry must be a JSON object")
    header = list(dict.fromkeys(chain.from_iterable(records)))
    if len(header) * len(records) > MAX_CELLS:
        raise ValueError(f"it is over the limit of {MAX_CELLS:,} cells")
    cells = (map(record.get, header) for record in records)
    return [
        header,
        *([json.dumps(c) if isinstance(c, dict | list) else c for c in row] for row in cells),
    ]


def _body(path: Path, header: list[str], rows: Iterator[tuple[int, list[str]]]) -> Table:
    table = Table(path, header, {})
    for line, row in rows:
        if line * len(header) > MAX_CELLS:
            raise _too_many_cells(path)
        if any(row[len(header) :]):
            raise table.error(line, "more cells than the header has. Quote cells with separators.")
        if any(row) and row != header:
            table.rows[line] = (row + [""] * len(header))[: len(header)]
    if not table.rows:
        raise McbmError(f"{path} has a header but no rows.")
    return table


def _too_many_cells(path: Path) -> McbmError:
    return McbmError(f"{path} is over the limit of {MAX_CELLS:,} cells. Remove unused columns.")


def cell_text(cell: object) -> str:
    if isinstance(cell, float):
        cell = None if cell != cell else int(cell) if cell.is_integer() else cell
    text = "" if cell is None else tidy(_UNSEEN.sub("", str(cell)))
    return text[1:] if text.startswith("'") and _FORMULA.match(text, 1) else text


def _readings(path: Path) -> Iterator[Iterable[Sequence[object]]]:
    """Yield each way to read the file as rows: its sheets, or its text under each separator."""
    suffix = path.suffix.lower()
    if suffix == ".xls":
        raise McbmError(f"{path} is in the old Excel format. Save it as .xlsx or as CSV UTF-8.")
    if suffix == ".parquet":
        yield _parquet_rows(path)
    elif suffix in (".xlsx", ".xlsm"):
        yield from _sheets(path)
    elif suffix == ".jsonl":
        lines = filter(str.strip, io.StringIO(read_text(path), newline=None))
        yield rows_of_records(list(map(json.loads, lines)))
    else:
        text = read_text(path)
        breaks, first = text.count("\n"), text[: text.find("\n")]
        for separator in ",;\t|":
            columns = 1 + first.count(separator)
            if max(text.count(separator) + breaks, columns * breaks) > MAX_CELLS:
                raise _too_many_cells(path)
        for separator in ",;\t|":
            yield csv.reader(
                io.StringIO(text, newline=""), delimiter=separator, skipinitialspace=True
            )


def _parquet_rows(path: Path) -> Iterator[Sequence[object]]:
    import pyarrow.parquet as pq

    file = pq.ParquetFile(path)
    if file.metadata.num_rows * file.metadata.num_columns > MAX_CELLS:
        raise _too_many_cells(path)
    groups = (file.metadata.row_group(k) for k in range(file.num_row_groups))
    size = sum(group.total_byte_size for group in groups)
    # That counts a repeated text once. Read as dictionaries, they are counted without a copy each.
    leaves = [file.schema.column(k).path for k in range(len(file.schema))]
    batches = pq.ParquetFile(path, read_dictionary=leaves).iter_batches(_BATCH)
    sizes = accumulate(sum(map(_unpacked_size, batch.columns)) for batch in batches)
    if size > MAX_TEXT_BYTES or any(size > MAX_TEXT_BYTES for size in sizes):
        raise _too_large(path)
    yield file.schema_arrow.names
    for batch in file.iter_batches(_BATCH):
        yield from zip(*(column.to_pylist() for column in batch.columns), strict=True)


def _unpacked_size(column: Any) -> int:
    import pyarrow as pa
    import pyarrow.compute as pc

    if pa.types.is_dictionary(column.type):
        return pc.sum(pc.binary_length(column.dictionary).take(column.indices)).as_py() or 0
    if pa.types.is_struct(column.type):
        return sum(map(_unpacked_size, column.flatten()))
    return _unpacked_size(column.values) if pa.types.is_nested(column.type) else column.nbytes


def _too_large(path: Path) -> McbmError:
    return McbmError(f"{path} unpacks to over the limit of {MAX_TEXT_BYTES >> 20} MB.")


def _sheets(path: Path) -> Iterator[Iterable[Sequence[object]]]:
    import openpyxl

    def shown(cell: Any) -> object:
        padded = isinstance(cell.value, int) and set(cell.number_format) == {"0"}
        return str(cell.value).zfill(len(cell.number_format)) if padded else cell.value

    with zipfile.ZipFile(path) as archive:
        if sum(item.file_size for item in archive.infolist()) > MAX_TEXT_BYTES:
            raise _too_large(path)
    book = openpyxl.load_workbook(io.BytesIO(path.read_bytes()), read_only=True, data_only=True)
    for sheet in book.worksheets:
        sheet.reset_dimensions()
        yield ([shown(cell) for cell in row] for row in sheet.iter_rows())


def write_row(file: TextIO, row: Iterable[object]) -> None:
    """Write a CSV row in which no spreadsheet will take text for a formula."""
    csv.writer(file).writerow(
        f"'{cell}" if isinstance(cell, str) and _FORMULA.match(cell) else cell for cell in row
    )
