"""Data frames of pandas and polars, which are read as the same table in a file would be."""

import csv
import io
import os
from pathlib import Path
from typing import Any

from PIL import Image

from mcbm.data.tables import cell_text
from mcbm.runtime.errors import McbmError
from mcbm.store.files import cache_folder, cache_photo
from mcbm.store.records import key

Tabular = str | Path | Any
"""A path, or a data frame."""


def _library(data: object) -> str | None:
    frames = (kind for kind in type(data).__mro__ if kind.__name__ in ("DataFrame", "LazyFrame"))
    return next((kind.__module__.partition(".")[0] for kind in frames), None)


def is_frame(data: object) -> bool:
    return _library(data) in ("pandas", "polars")


def rows_of(frame: Any) -> list[list[Any]]:
    """Return the header, and then the rows. A missing value is None."""
    if _library(frame) == "polars":
        frame = frame.lazy().collect()
        return [frame.columns, *map(list, frame.rows())]
    named = [name for name in frame.index.names if name is not None and name not in frame.columns]
    frame = frame.reset_index(named) if named else frame
    return [list(frame.columns), *frame.astype(object).where(frame.notna(), None).values.tolist()]


def holds_photos(frame: Any) -> bool:
    """Say whether its cells are pictures, and not their paths."""
    cells = (cell for row in rows_of(frame.head(1))[1:] for cell in row)
    return any(
        isinstance(cell, Image.Image | bytes)
        or getattr(cell, "ndim", 0) > 1
        or (isinstance(cell, dict) and "bytes" in cell)
        for cell in cells
    )


def as_path(table: Tabular) -> Path:
    """Return a table's path. A data frame is written to the cache first."""
    if isinstance(table, str | os.PathLike):
        return Path(table).expanduser()
    if not is_frame(table):
        raise McbmError(f"A {type(table).__name__} is no table. Give a path, or a DataFrame.")
    csv.writer(text := io.StringIO()).writerows(map(cell_text, row) for row in rows_of(table))
    file = cache_folder("unpacked", f"table-{key(text.getvalue())}") / "DataFrame.csv"
    return cache_photo(file, text.getvalue().encode(errors="replace"))
