"""COCO, Pascal VOC and YOLO folders as data sets, in which each box is an example."""

from pathlib import Path

import yaml

from mcbm import progress
from mcbm.data.boxes import Box, box_files, boxes_in, other_files, photos_named
from mcbm.data.listing import Example, Listing, split_named, split_within
from mcbm.data.lookup import PhotoIndex
from mcbm.data.text import read_lines, read_text
from mcbm.errors import some
from mcbm.runtime.errors import McbmError, brief
from mcbm.runtime.images import find_images
from mcbm.runtime.names import fold, tidy

SUFFIXES = (".json", ".yaml", ".yml")
_PHOTO_FOLDERS = ("images", "jpegimages")
_MASKS = {"SegmentationClass", "SegmentationObject", "masks"}


def read(path: Path, images: Path | None) -> Listing | None:
    """Read a folder, COCO's JSON file or YOLO's YAML file. Class folders stay what they are."""
    root = path if path.is_dir() else path.parent
    root = root.parent if path.is_file() and fold(root.name) == "annotations" else root
    others = [path] if path.suffix.lower() == ".json" else other_files(root)
    if not (files := box_files(others)):
        return None
    photos = [photo for photo in find_images(images or root) if photo.parent.name not in _MASKS]
    classes = _class_folders(photos, images or root) if path.is_dir() else set()
    beside_photos = {file.parent for file in files} <= {photo.parent for photo in photos}
    if classes and beside_photos:
        return None
    yolo = files[0].suffix.lower() == ".txt"
    names, keypoints = _yolo_classes([path] if path.is_file() else others) if yolo else ({}, False)
    boxes = [(file, box) for file in files for box in boxes_in(file, keypoints)]
    if names and (unnamed := {box.label for _, box in boxes} - names.keys()):
        raise McbmError(f"{root} has boxes of class {min(unnamed)}, but names only {len(names)}.")
    labels = {box.label: names.get(box.label, box.label) for _, box in boxes}
    if len(classes & set(map(fold, labels.values()))) > 1:
        return None
    index, listed = PhotoIndex(photos), _listed_splits(others)
    examples, lost = [], []
    for file, box in boxes:
        split = _split_of(file.with_suffix("") if file.suffix == ".json" else file.parent, root)
        if (photo := _photo_of(box, index, split, images or root)) is None:
            lost.append(Path(box.image).stem)
            continue
        split = split or _split_of(photo.parent, images or root) or listed.get(photo.stem)
        examples.append(Example(photo, labels[box.label], split, box=box))
    if not examples:
        raise McbmError(
            f"No photo of the boxes in {path} is below {images or root}. Give --images."
        )
    if lost:
        progress.warn(f"The photos of some boxes are missing: {some(dict.fromkeys(lost))}.")
    progress.say(f"Each of the {len(examples):,} boxes in {path.name} is an example.")
    return Listing(examples, list(names.values()))


def _class_folders(photos: list[Path], root: Path) -> set[str]:
    """Return the names of the photos' folders, if those may be classes."""
    parts = {photo.parent.relative_to(root).parts for photo in photos}
    if any(fold(name) in _PHOTO_FOLDERS for folders in parts for name in folders):
        return set()
    names = {fold(folders[-1]) for folders in parts if folders and not split_within(folders[-1])}
    return names if len(names) > 1 else set()


def _photo_of(box: Box, index: PhotoIndex, split: str | None, root: Path) -> Path | None:
    matches = photos_named(box.image, index)
    matches = [photo for photo in matches if _split_of(photo.parent, root) == split] or matches
    if len(matches) > 1:
        raise McbmError(f"The boxes of {box.image} fit {matches[0]} and {matches[1]} alike.")
    return matches[0] if matches else None


def _split_of(path: Path, root: Path) -> str | None:
    return next(filter(None, map(split_within, path.relative_to(root).parts[::-1])), None)


def _listed_splits(files: list[Path]) -> dict[str, str | None]:
    """Read VOC's and Darknet's lists of photos, by their stems."""
    lists = [file for file in files if file.suffix == ".txt" and split_named(file.stem)]
    lists = [file for file in lists if file.parent.name == "Main"] or lists
    return {
        stem: split_named(file.stem)
        for file in lists
        for line in read_lines(file)
        for stem in (line, Path(line.replace("\\", "/")).stem)
    }


def _yolo_classes(files: list[Path]) -> tuple[dict[str, str], bool]:
    """Return the names by number, and whether boxes are followed by keypoints."""
    for file in files:
        if file.suffix.lower() in (".yaml", ".yml"):
            try:  # This loader keeps a class called "no" as text.
                content = yaml.load(read_text(file, 2**20), yaml.BaseLoader)
            except yaml.YAMLError as error:
                raise McbmError(f"{file} is not valid YAML: {brief(error)}") from error
            if isinstance(content, dict) and isinstance(names := content.get("names"), dict | list):
                pairs = names.items() if isinstance(names, dict) else enumerate(names)
                return {str(k): tidy(str(name)) for k, name in pairs}, "kpt_shape" in content
    for file in files:
        if file.suffix in (".names", ".labels") or file.name in ("classes.txt", "labels.txt"):
            return {str(number): name for number, name in enumerate(read_lines(file))}, False
    return {}, False
