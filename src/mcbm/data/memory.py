"""Data sets in memory: torch's, Hugging Face's, and anything else that yields (photo, label).

A photo without a file is written to the cache, since grids, reports and edits open photos by path.
"""

import hashlib
import io
from collections.abc import Iterable, Mapping, Sequence
from itertools import starmap
from pathlib import Path
from typing import Any

from PIL import Image, ImageOps
from torch.utils.data import DataLoader, Subset

from mcbm import progress
from mcbm.config import Columns
from mcbm.data.arrays import Array, to_image
from mcbm.data.listing import Listing, choose_splits
from mcbm.data.rows import (
    IMAGE_KEYS,
    LABEL_KEYS,
    Part,
    Row,
    key_for,
    labelled_on_the_hub,
    listing_of,
    suffix_of,
)
from mcbm.runtime.errors import McbmError
from mcbm.store.files import cache_folder, cache_photo

_Opened = tuple[Iterable[Any], Sequence[object], Columns]
"""The items, the names of the class numbers, and the columns to read."""
_WANTED = (
    "Give a path, a DataFrame, a torch data set of (photo, label), or a Hugging Face "
    "Dataset or DatasetDict"
)


def read(data: Any, columns: Columns) -> Listing:
    by_split = isinstance(data, Mapping)
    splits = choose_splits(map(str, data), "the data set") if by_split else {"": None}
    parts = {str(name): part for name, part in data.items()} if by_split else {"": data}
    return listing_of(_part(parts[name], split, columns) for name, split in splits.items())


def _part(data: Any, split: str | None, columns: Columns) -> Part:
    on_the_hub = isinstance(getattr(data, "features", None), Mapping)
    items, classes, columns = _hugging_face(data, columns) if on_the_hub else _torch(data, columns)
    size = len(data) if hasattr(data, "__len__") else 0

    def row_of(number: int, item: Any) -> Row:
        if isinstance(item, Mapping):
            photo = item[key_for("image", item, columns.image, IMAGE_KEYS)]
            label = item[key_for("label", item, columns.label, LABEL_KEYS)]
            label = labelled_on_the_hub(label) if on_the_hub else label
            return Row(_file(photo, number), label, item)
        if isinstance(item, tuple | list) and len(item) > 1:
            return Row(_file(item[0], number), item[1], {})
        raise McbmError(f"The data set yields a {type(item).__name__}. {_WANTED}.")

    rows = starmap(row_of, enumerate(progress.track(items, "Reading photos", size)))
    return Part(split, rows, classes)


def _torch(data: Any, columns: Columns) -> _Opened:
    if isinstance(data, DataLoader):
        raise McbmError("Give the DataLoader's data set, `loader.dataset`, without its transform.")
    whole, chosen = data, None
    while isinstance(whole, Subset):
        chosen = whole.indices if chosen is None else [whole.indices[i] for i in chosen]
        whole = whole.dataset
    items: Iterable[Any]
    if _is_plain_folder(whole):
        items = whole.samples if chosen is None else [whole.samples[i] for i in chosen]
    elif hasattr(data, "__getitem__") and hasattr(data, "__len__"):
        items = (data[i] for i in range(len(data)))
    elif isinstance(data, Iterable):
        items = data
    else:
        raise McbmError(f"A {type(data).__name__} is no data set. {_WANTED}.")
    return items, getattr(whole, "classes", ()), columns


def _is_plain_folder(data: Any) -> bool:
    """Whether it yields its files as they are, so that they can be read in place."""
    from torchvision.datasets.folder import DatasetFolder, default_loader

    return (
        isinstance(data, DatasetFolder)
        and type(data).__getitem__ is DatasetFolder.__getitem__
        and (data.loader, data.transform, data.target_transform) == (default_loader, None, None)
    )


def _hugging_face(data: Any, columns: Columns) -> _Opened:
    features = data.features
    pictures = [name for name, kind in features.items() if type(kind).__name__ == "Image"]
    named = [name for name, kind in features.items() if hasattr(kind, "names")]
    image = key_for("image", features, columns.image, [*pictures, *IMAGE_KEYS])
    label = key_for("label", features, columns.label, [*LABEL_KEYS, *named])
    if getattr(data, "format", {}).get("type") == "custom":
        raise McbmError(
            "This data set has a transform, and mcbm needs the photos as they were taken. Pass "
            "`dataset.with_format(None)`."
        )
    if image in pictures:  # The file's own bytes keep its depth and its orientation.
        data = data.with_format(None).cast_column(image, type(features[image])(decode=False))
    else:
        data = data.with_format("numpy")
    return data, getattr(features[label], "names", ()), Columns(image=image, label=label)


def _file(photo: Any, row: int) -> Path:
    photo = {"bytes": photo} if isinstance(photo, bytes) else photo
    if isinstance(photo, Mapping) and photo.get("bytes"):
        return _kept(photo["bytes"], row, suffix_of(photo))
    photo = photo.get("path") if isinstance(photo, Mapping) else photo
    if isinstance(photo, str | Path):
        return Path(photo).expanduser().absolute()
    photo = to_image(photo) if isinstance(photo, Array) else photo
    if not isinstance(photo, Image.Image):
        raise McbmError(
            f"The data set's photos are of type {type(photo).__name__}. Give PIL images, paths or "
            "uint8 arrays, as (photo, label)."
        )
    buffer, upright = io.BytesIO(), ImageOps.exif_transpose(photo)
    if photo.mode in ("1", "L", "LA", "P", "RGB", "RGBA", "I;16"):
        upright.save(buffer, "PNG", compress_level=1)
        return _kept(buffer.getvalue(), row, ".png")
    upright.save(buffer, "TIFF")
    return _kept(buffer.getvalue(), row, ".tif")


def _kept(content: bytes, row: int, suffix: str) -> Path:
    digest = hashlib.sha256(content).hexdigest()
    return cache_photo(cache_folder("unpacked", "memory") / f"{row}-{digest[:16]}{suffix}", content)
