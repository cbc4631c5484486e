"""Boxes around objects, as COCO, Pascal VOC, YOLO and tables give them."""

import json
import re
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import chain
from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree

from mcbm.data import tables, yolo
from mcbm.data.lookup import PhotoIndex
from mcbm.data.text import check_size, read_text
from mcbm.runtime.errors import McbmError, brief
from mcbm.runtime.images import is_clutter, orientation_of
from mcbm.runtime.names import tidy

_CORNERS = [
    ("xmin", "ymin", "xmax", "ymax"),
    ("x min", "y min", "x max", "y max"),
    ("x1", "y1", "x2", "y2"),
    ("left", "top", "right", "bottom"),
]
_SIZES = [
    ("x", "y", "width", "height"),
    ("x", "y", "w", "h"),
    ("left", "top", "width", "height"),
    ("bbox x", "bbox y", "bbox width", "bbox height"),
    ("bbox x", "bbox y", "bbox w", "bbox h"),
]
_CENTRES = [("x center", "y center", "width", "height"), ("cx", "cy", "w", "h")]
_NO_LABELS = ("classes", "labels", "readme", "train", "val", "valid", "test")  # YOLO's other files
_TEXTS = (".json", ".xml", ".txt", ".yaml", ".yml", ".names", ".labels")
_YOLO_LINE = re.compile(r"\d+(\.0*)?(\s+-?[\d.]+(e-?\d+)?){4,}")


class Box(NamedTuple):
    image: str
    """The photo's name or path, as the file gives it."""
    corners: tuple[float, ...]
    """Left, top, right and bottom."""
    in_pixels: bool = False
    """Else they are fractions of the photo."""
    label: str = ""
    """Its class's name, or with YOLO its number."""
    size: tuple[float, float] | None = None
    """The photo's width and height, if the file states them."""

    def fractions(self, photo: Path, size: tuple[int, int]) -> tuple[float, ...]:
        """Return the corners on the upright photo, which has this `size`.

        They are taken to be drawn on that, as YOLO's are, unless they only fit it sideways.
        """
        upright = _scaled(self.corners, *size) if self.in_pixels else self.corners
        stored = _scaled(self.corners, *size[::-1]) if self.in_pixels else self.corners
        aspect = size[0] / size[1]
        if self.size:
            stated = self.size[0] / self.size[1]
            sideways = abs(stated * aspect - 1) < 0.01 < abs(stated / aspect - 1)
        else:
            sideways = self.in_pixels and max(stored) <= 1 < max(upright) - 0.02
        if not sideways:
            return upright
        turn = orientation_of(photo)
        if turn < 5 and self.size:
            raise McbmError(
                f"{photo} is {size[0]} by {size[1]} pixels, but its boxes were drawn on it "
                "sideways, and it does not say which way round. Draw them again."
            )
        if turn < 5:
            return upright
        xs = sorted(1 - y if turn in (6, 7) else y for y in stored[1::2])
        ys = sorted(1 - x if turn in (7, 8) else x for x in stored[::2])
        return xs[0], ys[0], xs[1], ys[1]


def read_boxes(path: Path) -> list[Box]:
    """Read one file, or all that are of a known kind in a folder and below it."""
    folder = path if path.is_dir() else path.parent
    whole = path.is_dir() or path.suffix.lower() in yolo.SUFFIXES
    files = box_files(others := other_files(folder)) if whole else (others := [path])
    described, keypoints = yolo.Description(), False
    if files and files[0].suffix.lower() == ".txt":
        above = ([*parent.glob("*.y*ml")] for parent in (folder, *folder.absolute().parents[:2]))
        nearby = map(yolo.describe, chain([others if path.is_dir() else [path]], above))
        described = next((each for each in nearby if each.names), described)
        keypoints = yolo.has_keypoints(files, described)
    found = (box for file in files for box in boxes_in(file, keypoints))
    boxes = [box._replace(label=described.names.get(box.label, box.label)) for box in found]
    if not boxes:
        raise McbmError(
            f"{path} has no boxes. Give COCO's JSON, VOC's XML, YOLO's text or a table."
        )
    return boxes


def other_files(folder: Path) -> list[Path]:
    """Return the files below a folder that may say something about its photos."""
    files = sorted(path for path in folder.rglob("*") if path.suffix.lower() in _TEXTS)
    return [
        p for p in files if p.is_file() and not any(map(is_clutter, p.relative_to(folder).parts))
    ]


def box_files(files: list[Path]) -> list[Path]:
    """Return COCO's, else VOC's, else YOLO's. A damaged one beside sound ones is among them."""

    def has(file: Path, *marks: bytes) -> bool:
        content = file.read_bytes().replace(b"\0", b"")
        return all(mark in content for mark in marks)

    def of(suffix: str) -> list[Path]:
        return [file for file in files if file.suffix.lower() == suffix]

    def is_yolo(file: Path) -> bool:
        with file.open(errors="replace", encoding="utf-8-sig") as lines:
            return bool(_YOLO_LINE.fullmatch(lines.readline(2**16).strip()))

    def beside(files: list[Path], kind: list[Path]) -> list[Path]:
        folders = {file.parent for file in files}
        return [file for file in kind if file.parent in folders]

    texts = [file for file in of(".txt") if file.stem.lower().split(".")[0] not in _NO_LABELS]
    return (
        [file for file in of(".json") if has(file, b'"annotations"', b'"images"', b'"bbox"')]
        or beside([file for file in of(".xml") if has(file, b"<bndbox")], of(".xml"))
        or beside(list(filter(is_yolo, texts)), texts)
    )


def boxes_in(file: Path, keypoints: bool = False) -> list[Box]:
    """Read a file's boxes. With `keypoints`, further numbers in a YOLO line are no outline."""
    readers: dict[str, Callable[[Path], Iterable[Box]]] = {
        ".json": _coco,
        ".xml": _voc,
        ".txt": partial(_yolo, keypoints=keypoints),
    }
    try:
        return list(readers.get(file.suffix.lower(), _table)(file))
    except (ValueError, LookupError, TypeError, ArithmeticError, SyntaxError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else brief(error)
        raise McbmError(f"{file} cannot be read as boxes: {cause}.") from error


def photos_named(name: str, index: PhotoIndex) -> list[Path]:
    """Labels lie in other folders than photos, so of equal names the one that shares most wins."""
    *folders, file = name.replace("\\", "/").split("/")
    shared = {path: len({*folders} & {*path.parts}) for path in index.matches(file)}
    return [path for path, count in shared.items() if count == max(shared.values())]


def _scaled(corners: tuple[float, ...], width: float, height: float) -> tuple[float, ...]:
    return tuple(corner / side for corner, side in zip(corners, (width, height) * 2, strict=True))


def _box(image: str, corners: tuple[float, ...], label: str, width: float, height: float) -> Box:
    """Make a box, relative to the stated size if there is one, so that it fits a scaled photo."""
    if not (width and height):
        return Box(image, corners, True, tidy(label))
    return Box(image, _scaled(corners, width, height), False, tidy(label), (width, height))


def _coco(file: Path) -> Iterator[Box]:
    content = json.loads(read_text(file))
    images = {image["id"]: image for image in content["images"]}
    names = {kind["id"]: str(kind["name"]) for kind in content.get("categories", [])}
    for annotation in content["annotations"]:
        if annotation.get("bbox") and not annotation.get("iscrowd"):
            image = images[annotation["image_id"]]
            (x, y, width, height) = map(float, annotation["bbox"])
            corners, kind = (x, y, x + width, y + height), annotation.get("category_id", "")
            size = float(image.get("width") or 0), float(image.get("height") or 0)
            yield _box(image["file_name"], corners, names.get(kind, str(kind)), *size)


def _voc(file: Path) -> Iterator[Box]:
    """Labelling tools leave a stale name inside a file that is renamed, so its own name counts."""
    check_size(file, 2**24)
    root = ElementTree.parse(file).getroot()
    size = [float(root.findtext(f"size/{side}") or 0) for side in ("width", "height")]
    for thing in root.findall("object[bndbox]"):
        corners = tuple(float(thing.findtext(f"bndbox/{name}") or "") for name in _CORNERS[0])
        yield _box(f"{file.with_suffix('')}.jpg", corners, thing.findtext("name", ""), *size)


def _yolo(file: Path, keypoints: bool) -> Iterator[Box]:
    for label, numbers in yolo.lines_of(file):
        yield Box(f"{file.with_suffix('')}.jpg", yolo.corners(numbers, keypoints), label=label)


def _table(file: Path) -> Iterable[Box]:
    table = tables.read_table(file)
    if (boxes := table_boxes(table, table.find(tables.IMAGE_COLUMNS)[0])) is None:
        raise McbmError(f"{file} needs the columns xmin, ymin, xmax, ymax; or x, y, width, height.")
    return boxes.values()


def table_boxes(table: tables.Table, image: int) -> dict[int, Box] | None:
    """Return them by line, if it has such columns. They are in pixels if any is above 1."""
    forms = (*_CORNERS, *_SIZES, *_CENTRES)
    names = next((form for form in forms if all(table.find([name]) for name in form)), None)
    if names is None:
        return None
    columns = list(map(table.require, names))
    filled = {line: row for line, row in table.rows.items() if any(row[k] for k in columns)}
    numbers = tables.numbers(row[k] for row in filled.values() for k in columns)
    in_pixels, boxes = max(numbers.values(), default=0) > 1, {}
    for line, row in filled.items():
        if not all(row[k] in numbers for k in columns):
            raise table.error(line, "a box needs four numbers.")
        x, y, a, b = (numbers[row[k]] for k in columns)
        x, y = (x - a / 2, y - b / 2) if names in _CENTRES else (x, y)
        corners = (x, y, a, b) if names in _CORNERS else (x, y, x + a, y + b)
        boxes[line] = Box(row[image], corners, in_pixels)
    return boxes
