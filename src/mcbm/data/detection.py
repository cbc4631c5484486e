"""COCO, Pascal VOC and YOLO folders as data sets, in which each box is an example."""

from pathlib import Path

from mcbm import progress
from mcbm.data import yolo
from mcbm.data.boxes import Box, box_files, boxes_in, other_files, photos_named
from mcbm.data.listing import Example, Listing, split_named, split_within
from mcbm.data.lookup import PhotoIndex
from mcbm.data.text import read_lines
from mcbm.errors import some
from mcbm.runtime.errors import McbmError
from mcbm.runtime.images import find_images
from mcbm.runtime.names import fold

SUFFIXES = (".json", ".yaml", ".yml")
_PHOTO_FOLDERS = ("images", "jpegimages")
_MASKS = {"SegmentationClass", "SegmentationObject", "masks"}


def read(path: Path, images: Path | None) -> Listing | None:
    """Read a folder, COCO's JSON file or YOLO's YAML file. Class folders stay what they are."""
    root = path if path.is_dir() else path.parent
    root = root.parent if path.is_file() and fold(root.name) == "annotations" else root
    others = [path] if path.suffix.lower() == ".json" else other_files(root)
    files = box_files(others)
    described = yolo.Description()
    if path.suffix.lower() in yolo.SUFFIXES or (files and files[0].suffix.lower() == ".txt"):
        described = yolo.describe([path] if path.is_file() else others)
    if listed_photos := described.photos(images):
        return _listed_by_yaml(listed_photos, described, path)
    if not files:
        return None
    photos = [photo for photo in find_images(images or root) if photo.parent.name not in _MASKS]
    classes = _class_folders(photos, images or root) if path.is_dir() else set()
    beside_photos = {file.parent for file in files} <= {photo.parent for photo in photos}
    if classes and beside_photos:
        return None
    boxes = _named_boxes(files, described)
    if len(classes & {fold(box.label) for _, box in boxes}) > 1:
        return None
    index, listed = PhotoIndex(photos), _listed_splits(others)
    examples, lost = [], []
    for file, box in boxes:
        split = _split_of(file.with_suffix("") if file.suffix == ".json" else file.parent, root)
        if (photo := _photo_of(box, index, split, images or root)) is None:
            lost.append(Path(box.image).stem)
            continue
        split = split or _split_of(photo.parent, images or root) or listed.get(photo.stem)
        examples.append(Example(photo, box.label, split, box=box))
    if not examples:
        raise McbmError(
            f"No photo of the boxes in {path} is below {images or root}. Give --images."
        )
    if lost:
        progress.warn(f"The photos of some boxes are missing: {some(dict.fromkeys(lost))}.")
    return _listing(examples, described, path)


def _listed_by_yaml(photos: dict[Path, str], described: yolo.Description, path: Path) -> Listing:
    labelled = {file: photo for photo in photos if (file := yolo.labels_of(photo)).is_file()}
    examples = [
        Example(labelled[file], box.label, photos[labelled[file]], box=box)
        for file, box in _named_boxes(list(labelled), described)
    ]
    if not examples:
        raise McbmError(f"The photos that {described.file} lists have no boxes under labels/.")
    return _listing(examples, described, path)


def _named_boxes(files: list[Path], described: yolo.Description) -> list[tuple[Path, Box]]:
    texts, names = [file for file in files if file.suffix.lower() == ".txt"], described.names
    keypoints = yolo.has_keypoints(texts, described)
    boxes = [(file, box) for file in files for box in boxes_in(file, keypoints)]
    for file, box in boxes if names else ():
        if box.label not in names:
            raise McbmError(f"{file} has class {box.label}, but the set names only {some(names)}.")
    return [(file, box._replace(label=names.get(box.label, box.label))) for file, box in boxes]


def _listing(examples: list[Example], described: yolo.Description, path: Path) -> Listing:
    progress.say(f"Each of the {len(examples):,} boxes in {path.name} is an example.")
    return Listing(examples, list(described.names.values()))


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
