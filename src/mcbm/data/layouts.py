"""Recognising how a data set is laid out."""

import os
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

from mcbm import progress
from mcbm.config import Columns
from mcbm.data import detection, frames, imagenet, label_studio, memory, metadata, parquet, tables
from mcbm.data.columns import with_splits_and_groups
from mcbm.data.label_table import read_label_table
from mcbm.data.listing import Example, Listing, split_named
from mcbm.data.text import read_lines
from mcbm.errors import some
from mcbm.runtime.errors import McbmError
from mcbm.runtime.images import find_images, is_clutter, is_photo, subfolders
from mcbm.runtime.names import tidy

HUB_PREFIX = "hf:"

Data = str | Path | Any
"""A path, a hub id or a data frame; a torch or Hugging Face data set, or a dict of those."""


def read_layout(source: Data, columns: Columns, images: Path | None = None) -> Listing:
    """List the labelled photos of a folder, a table, a data set on the hub, or one in memory."""
    listing = _read(source, columns, images)
    examples = with_splits_and_groups(listing.examples, columns, title_of(source))
    return replace(listing, examples=examples)


def title_of(data: Data) -> str:
    return str(data) if isinstance(data, str | Path) else f"this {type(data).__name__}"


def _read(source: Data, columns: Columns, images: Path | None) -> Listing:
    if frames.is_frame(source):
        if not frames.holds_photos(source):
            return read_label_table(frames.as_path(source), columns, images or Path.cwd())
        header, *rows = frames.rows_of(source)
        source = [dict(zip(header, row, strict=True)) for row in rows]
    if not isinstance(source, str | os.PathLike):
        return memory.read(source, columns)
    path = Path(source).expanduser().absolute()
    if not path.exists() and (name := _hub_id(str(source))):
        path = parquet.download(name)
    if not path.exists():
        raise McbmError(f"The data set {source} does not exist. Check the path.")
    if files := parquet.image_files(path):
        return parquet.read(files, path, columns)
    if path.is_file() and label_studio.is_json(path):
        return read_label_table(path, columns, images)
    if path.is_file() and path.suffix.lower() in detection.SUFFIXES:
        if listing := detection.read(path, images and images.absolute()):
            return listing
        raise McbmError(f"{source} has no boxes in COCO's or YOLO's form.")
    if path.is_file():
        if path.suffix and path.suffix.lower() not in tables.SUFFIXES:
            raise McbmError(
                f"{source} is neither a folder nor a table ({some(tables.SUFFIXES, 9)})."
            )
        return read_label_table(path, columns, images)
    return (
        _cub(path)
        or _isic(path)
        or _ham10000(path, columns)
        or imagenet.read(path)
        or (detection.read(path, images and images.absolute()) if columns.boxes else None)
        or metadata.read(path, columns, _class_folders)
    )


def _hub_id(source: str) -> str | None:
    """Read "hf:owner/name" as a hub id, and "owner/name" too unless `owner` is a folder here."""
    if source.startswith(HUB_PREFIX):
        return source.removeprefix(HUB_PREFIX)
    plain = re.fullmatch(r"(\w[\w.-]*)/\w[\w-]*", source)
    return source if plain and not Path(plain[1]).exists() else None


def cub_root(folder: Path) -> Path | None:
    roots = (folder, folder / "CUB_200_2011")
    return next((root for root in roots if (root / "image_class_labels.txt").is_file()), None)


def cub_table(path: Path) -> dict[str, str]:
    """Read one of CUB's "id value" files."""
    return {line.partition(" ")[0]: line.partition(" ")[2] for line in read_lines(path)}


def _cub(folder: Path) -> Listing | None:
    if (root := cub_root(folder)) is None:
        return None
    files, labels, classes = (
        cub_table(root / f"{name}.txt") for name in ("images", "image_class_labels", "classes")
    )
    split_file = root / "train_test_split.txt"
    flags = cub_table(split_file) if split_file.exists() else dict.fromkeys(files, "")
    splits = {"1": "train", "0": "test", "": None}
    try:
        examples = [
            Example(root / "images" / file, classes[labels[i]], splits[flags[i]])
            for i, file in files.items()
        ]
    except KeyError as error:
        raise McbmError(f"CUB's text files in {root} do not agree: {error} is unknown.") from None
    return Listing(examples, list(classes.values()))


def _isic(folder: Path) -> Listing | None:
    def files(pattern: str) -> list[Path]:
        return sorted([*folder.glob(f"ISIC{pattern}"), *folder.glob(f"ISIC*/ISIC{pattern}")])

    lesions: dict[str, str] = {}
    for path in files("*_LesionGroupings.csv"):
        table = tables.read_table(path)
        image, lesion = table.require("image"), table.require("lesion_id")
        lesions |= {row[image]: row[lesion] for row in table.rows.values()}
    examples, order = [], []
    for path in files("*_GroundTruth.csv"):
        listing = read_label_table(path, Columns(), folder)
        split, order = split_named(path.stem.split("_")[-2]), listing.order
        examples += [
            Example(e.path, e.label, split, lesions.get(e.path.stem)) for e in listing.examples
        ]
    return Listing(examples, order) if examples else None


def _ham10000(folder: Path, columns: Columns) -> Listing | None:
    names = (f"HAM10000_metadata{suffix}" for suffix in (".csv", ".tab", ""))
    table = next((folder / name for name in names if (folder / name).is_file()), None)
    return read_label_table(table, replace(columns, image="image_id")) if table else None


def _class_folders(root: Path) -> Listing:
    folders = subfolders(root)
    splits = {folder: split_named(folder.name) for folder in folders}
    if "train" not in splits.values() and not all(splits.values()):
        if len(folders) == 1 and len(subfolders(folders[0])) > 1:  # an unpacked archive
            return _class_folders(folders[0])
        splits = {root: None}
    elif stray := [f.name for f in folders if not splits[f] and any(find_images(f))]:
        raise McbmError(
            f"{root} has split folders, and also photos in {some(stray)}. "
            "Move those into a split, or out of the data set."
        )
    examples = [
        Example(photo, label, split or inner)
        for parent, split in (splits or {root: None}).items()
        if split or parent == root
        for label, photo, inner in _classes_in(parent)
    ]
    if not examples:
        raise McbmError(
            f"{root} has no class folders with photos in them. Put each class's photos in a "
            "folder of its own, or give a label table as the data set."
        )
    return Listing(examples)


def _classes_in(parent: Path) -> list[tuple[str, Path, str | None]]:
    """Return each photo's class and path, and its split if that is a folder within the class."""
    loose = [
        item.name
        for item in parent.iterdir()
        if item.is_file() and is_photo(item) and not is_clutter(item.name)
    ]
    if loose:
        progress.warn(
            f"Photos in {parent} are in no class folder, and are left out: {some(loose)}."
        )
    labelled = []
    for folder in subfolders(parent):
        photos = list(find_images(folder))
        if not photos:
            progress.warn(f"The class folder {folder} is empty of photos, and is left out.")
        labelled += [(tidy(folder.name), photo) for photo in photos]
    inner = [split_named(photo.relative_to(parent).parts[1]) for _, photo in labelled]
    nested = {"train", "test"} <= set(inner)
    return [(*pair, split if nested else None) for pair, split in zip(labelled, inner, strict=True)]
