"""Data sets that come row by row: parquet files, and those in memory."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from mcbm.data.arrays import Array
from mcbm.data.listing import Example, Listing
from mcbm.data.tables import cell_text
from mcbm.errors import MULTI_LABEL, some
from mcbm.runtime.errors import McbmError
from mcbm.runtime.images import SUFFIXES
from mcbm.runtime.names import tidy

IMAGE_KEYS, LABEL_KEYS = ("image", "img", "pixel_values"), ("label", "labels")


class Row(NamedTuple):
    photo: Path
    label: Any
    cells: Mapping[str, Any]


class Part(NamedTuple):
    split: str | None
    rows: Iterable[Row]
    classes: Sequence[object]
    """The names of the class numbers, if the data set has them."""


def listing_of(parts: Iterable[Part]) -> Listing:
    examples, order, numbers = [], dict[str, None](), set[int]()
    for split, rows, classes in parts:
        names = [tidy(str(name)) for name in classes]
        order |= dict.fromkeys(names)
        for photo, given, cells in rows:
            if isinstance(label := _one_label(given), int) and 0 <= label < len(names):
                label = names[label]
            elif isinstance(label, int):
                numbers.add(label)
            if label is not None:
                examples.append(Example(photo, tidy(str(label)), split, columns=_as_text(cells)))
    return Listing(examples, [*order, *map(str, sorted(numbers))])


def labelled_on_the_hub(label: Any) -> Any:
    """Return None for -1, which is how Hugging Face marks an unlabelled photo."""
    return None if _one_label(label) == -1 else label


def key_for(role: str, keys: Collection[str], given: str | None, usual: Iterable[str]) -> str:
    if match := next((name for name in ([given] if given else usual) if name in keys), None):
        return match
    raise McbmError(
        f"The data set has no {role} column among {some(keys)}. Name one with --columns.{role}, "
        f'or in Python with columns={{"{role}": ...}}.'
    )


def suffix_of(image: Mapping[str, Any]) -> str:
    """Return the file extension for a Hugging Face image's bytes."""
    suffix = Path(image.get("path") or "").suffix.lower()
    return suffix if suffix in SUFFIXES else ".jpg"


def _one_label(label: Any) -> Any:
    if isinstance(label, Array | np.generic) and np.prod(label.shape) == 1:
        label = label.item()
    elif isinstance(label, Array | list | tuple):
        raise McbmError(f"The data set has several values as one label, so it {MULTI_LABEL}")
    return int(label) if isinstance(label, float) and label.is_integer() else label


def _as_text(cells: Mapping[str, Any]) -> dict[str, str]:
    """Keep the cells that hold one value."""
    arrays = (name for name, cell in cells.items() if getattr(cell, "shape", None) == ())
    cells = {**cells, **{name: cells[name].item() for name in arrays}}
    return {
        str(name): cell_text(cell)
        for name, cell in cells.items()
        if not isinstance(cell, Array | Image.Image | Mapping | bytes | list | tuple)
    }
