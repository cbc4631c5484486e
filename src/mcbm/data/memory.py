"""Data sets in memory: torch's, Hugging Face's, and anything else that yields (photo, label).

A photo without a file is written to the cache, since grids, reports and edits open photos by path.
A run then takes a copy of its own.
"""

import hashlib
import io
import shutil
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from PIL import Image, ImageOps
from torch.utils.data import DataLoader, Subset

from mcbm import progress
from mcbm.config import Columns
from mcbm.data.arrays import Array, to_image
from mcbm.data.listing import Entry, Listing, choose_splits
from mcbm.errors import MULTI_LABEL, McbmError, some
from mcbm.runtime.images import SUFFIXES
from mcbm.runtime.names import tidy
from mcbm.store.files import atomic, cache_folder, cache_photo

if TYPE_CHECKING:
    from mcbm.data.dataset import Dataset

FOLDER = "given-photos"

_Row = tuple[Any, Any, str | None]
"""A photo, its label and its group."""
_WANTED = (
    "Give a path, a torch data set of (photo, label), or a Hugging Face Dataset or DatasetDict"
)


def read(data: Any, columns: Columns) -> Listing:
    by_split = isinstance(data, Mapping)
    splits = choose_splits(map(str, data), "the data set") if by_split else {"": None}
    parts = {str(name): part for name, part in data.items()} if by_split else {"": data}
    entries: list[Entry] = []
    order: list[str] = []
    numbers: set[int] = set()
    for name, split in splits.items():
        rows, names = _rows(parts[name], columns)
        order += [candidate for candidate in names if candidate not in order]
        size = len(parts[name]) if hasattr(parts[name], "__len__") else 0
        for row, (photo, label, group) in enumerate(progress.track(rows, "Reading photos", size)):
            file, label = _file(photo, row), _plain(label)
            if label is None or (label == -1 and hasattr(parts[name], "features")):
                continue  # the hub's marks for an unlabelled photo
            if isinstance(label, int) and 0 <= label < len(names):
                label = names[label]
            elif isinstance(label, int):
                numbers.add(label)
            entries.append(Entry(file, tidy(str(label)), split, group))
    return Listing(entries, order + [str(number) for number in sorted(numbers)])


def _rows(data: Any, columns: Columns) -> tuple[Iterable[_Row], list[str]]:
    """Return the rows, and the names of the class numbers if the data set has them."""
    if isinstance(data, DataLoader):
        raise McbmError("Give the DataLoader's data set, `loader.dataset`, without its transform.")
    if isinstance(getattr(data, "features", None), Mapping):
        return _hugging_face(data, columns)
    whole, chosen = data, None
    while isinstance(whole, Subset):
        chosen = whole.indices if chosen is None else [whole.indices[i] for i in chosen]
        whole = whole.dataset
    names = [tidy(str(name)) for name in getattr(whole, "classes", ())]
    items: Iterable[Any]
    if _is_plain_folder(whole):
        items = whole.samples if chosen is None else [whole.samples[i] for i in chosen]
    elif hasattr(data, "__getitem__") and hasattr(data, "__len__"):
        items = (data[i] for i in range(len(data)))
    elif isinstance(data, Iterable):
        items = data
    else:
        raise McbmError(f"A {type(data).__name__} is no data set. {_WANTED}.")
    return _pairs(items, columns), names


def _is_plain_folder(data: Any) -> bool:
    """Whether it yields its files as they are, so that they can be read in place."""
    from torchvision.datasets.folder import DatasetFolder, default_loader

    return (
        isinstance(data, DatasetFolder)
        and type(data).__getitem__ is DatasetFolder.__getitem__
        and (data.loader, data.transform, data.target_transform) == (default_loader, None, None)
    )


def _hugging_face(data: Any, columns: Columns) -> tuple[Iterable[_Row], list[str]]:
    features = data.features
    pictures = [name for name, kind in features.items() if type(kind).__name__ == "Image"]
    named = [name for name, kind in features.items() if hasattr(kind, "names")]
    image = _column(features, columns.image, [*pictures, "image", "img", "pixel_values"], "image")
    label = _column(features, columns.label, ["label", "labels", *named], "label")
    if getattr(data, "format", {}).get("type") == "custom":
        raise McbmError(
            "This data set has a transform, and mcbm needs the photos as they were taken. Pass "
            "`dataset.with_format(None)`."
        )
    if image in pictures:  # The file's own bytes keep its depth and its orientation.
        data = data.with_format(None).cast_column(image, type(features[image])(decode=False))
    else:
        data = data.with_format("numpy")
    chosen_columns = Columns(image=image, label=label, group=columns.group)
    return _pairs(data, chosen_columns), [
        tidy(name) for name in getattr(features[label], "names", ())
    ]


def _column(row: Mapping[str, Any], given: str | None, usual: Sequence[str], role: str) -> str:
    if match := next((name for name in ([given] if given else usual) if name in row), None):
        return match
    raise McbmError(
        f"The data set has no {role} column among {some(row)}. Name one with "
        f'columns={{"{role}": ...}}.'
    )


def _pairs(items: Iterable[Any], columns: Columns) -> Iterator[_Row]:
    for item in items:
        if isinstance(item, Mapping):
            image = _column(item, columns.image, ["image", "img", "pixel_values"], "image")
            label = _column(item, columns.label, ["label", "labels"], "label")
            group = columns.group and str(item[_column(item, columns.group, [], "group")])
            yield item[image], item[label], group
        elif isinstance(item, tuple | list) and len(item) > 1:
            yield item[0], item[1], None
        else:
            raise McbmError(f"The data set yields a {type(item).__name__}. {_WANTED}.")


def _plain(label: Any) -> Any:
    if isinstance(label, Array | np.generic) and np.prod(label.shape) == 1:
        label = label.item()
    elif isinstance(label, Array | list | tuple):
        raise McbmError(f"The data set has several values as one label, so it {MULTI_LABEL}")
    return int(label) if isinstance(label, float) and label.is_integer() else label


def _file(photo: Any, row: int) -> Path:
    if isinstance(photo, Mapping) and photo.get("bytes"):
        suffix = Path(photo.get("path") or "").suffix.lower()
        return _kept(photo["bytes"], row, suffix if suffix in SUFFIXES else ".jpg")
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


def kept_in(run: Path, dataset: "Dataset") -> "Dataset":
    """Put the photos that exist only in the cache into the run."""
    cached, paths = cache_folder("unpacked", "memory"), list(dataset.photos.paths)
    for row, path in enumerate(map(Path, paths)):
        if path.parent == cached and path.exists():
            paths[row] = str(copy := run.absolute() / FOLDER / path.name)
            if not copy.exists():
                with atomic(copy) as partial:
                    shutil.copyfile(path, partial)
    return _at(paths, dataset)


def found_in(run: Path, dataset: "Dataset") -> "Dataset":
    """Follow those photos to where the run is now."""
    photo_folder = run.absolute() / FOLDER
    if not photo_folder.exists():
        return dataset
    paths = map(Path, dataset.photos.paths)
    return _at(
        [str(photo_folder / p.name if p.parent.name == FOLDER else p) for p in paths], dataset
    )


def _at(paths: list[str], dataset: "Dataset") -> "Dataset":
    return replace(dataset, photos=replace(dataset.photos, paths=paths))
