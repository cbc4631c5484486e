"""Boxes around objects, as COCO, Pascal VOC, YOLO and tables give them."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree

from mcbm.data import tables
from mcbm.data.text import check_size, read_text
from mcbm.errors import McbmError, brief
from mcbm.runtime.images import is_clutter

_CORNERS = [
    ("xmin", "ymin", "xmax", "ymax"),
    ("x min", "y min", "x max", "y max"),
    ("x1", "y1", "x2", "y2"),
    ("left", "top", "right", "bottom"),
]
_SIZES = [("x", "y", "width", "height"), ("x", "y", "w", "h"), ("left", "top", "width", "height")]
_NO_LABELS = ("classes", "labels", "readme", "train", "val", "test")  # other text files of YOLO's


class Box(NamedTuple):
    image: str
    """The photo's name or path, as the file gives it."""
    corners: tuple[float, ...]
    """Left, top, right and bottom."""
    in_pixels: bool = False
    """Else they are fractions of the photo."""

    def fractions(self, size: tuple[int, int]) -> tuple[float, ...]:
        return _scaled(self.corners, *size) if self.in_pixels else self.corners


def read_boxes(path: Path) -> list[Box]:
    """Read one file, or all that are of a known kind in a folder and below it."""
    readers = {".json": _coco, ".xml": _voc, ".txt": _yolo}
    if path.is_dir():
        files = sorted(p for p in path.rglob("*") if p.suffix.lower() in readers)
        files = [p for p in files if not any(map(is_clutter, p.relative_to(path).parts))]
        for suffix in readers:  # A VOC folder also has lists in text files.
            files = [file for file in files if file.suffix.lower() == suffix] or files
    else:
        files = [path]
    boxes = []
    for file in files:
        try:
            boxes += list(readers.get(file.suffix.lower(), _table)(file))
        except (ValueError, LookupError, TypeError, ArithmeticError, SyntaxError) as error:
            cause = f"it lacks {error}" if isinstance(error, KeyError) else brief(error)
            raise McbmError(f"{file} cannot be read as boxes: {cause}.") from error
    if not boxes:
        raise McbmError(
            f"{path} has no boxes. Give COCO's JSON, VOC's XML, YOLO's text or a table."
        )
    return boxes


def _scaled(corners: tuple[float, ...], width: float, height: float) -> tuple[float, ...]:
    return tuple(own / side for own, side in zip(corners, (width, height) * 2, strict=True))


def _box(image: str, corners: tuple[float, ...], width: float, height: float) -> Box:
    """A stated size holds also if the photo has been scaled since."""
    return Box(image, _scaled(corners, width, height)) if width else Box(image, corners, True)


def _coco(file: Path) -> Iterator[Box]:
    content = json.loads(read_text(file))
    images = {image["id"]: image for image in content["images"]}
    for own in content["annotations"]:
        image, (x, y, width, height) = images[own["image_id"]], own["bbox"]
        corners = x, y, x + width, y + height
        yield _box(image["file_name"], corners, image.get("width"), image.get("height"))


def _voc(file: Path) -> Iterator[Box]:
    """Labelling tools leave a stale name inside a file that is renamed, so its own name counts."""
    check_size(file, 2**24)
    root = ElementTree.parse(file).getroot()
    width, height = (float(root.findtext(f"size/{side}") or 0) for side in ("width", "height"))
    for box in root.findall("object/bndbox"):
        corners = tuple(float(box.findtext(name) or "") for name in _CORNERS[0])
        yield _box(f"{file.with_suffix('')}.jpg", corners, width, height)


def _yolo(file: Path) -> Iterator[Box]:
    """A line has a class, and then a centre and a size, or the points of an outline."""
    lines = [] if file.stem.lower().split(".")[0] in _NO_LABELS else read_text(file).splitlines()
    for line in filter(str.strip, lines):
        xs, ys = (list(map(float, line.split()[start::2])) for start in (1, 2))
        if len(ys) == 2:
            xs, ys = ([own[0] - own[1] / 2, own[0] + own[1] / 2] for own in (xs, ys))
        yield Box(f"{file.with_suffix('')}.jpg", (min(xs), min(ys), max(xs), max(ys)))


def _table(file: Path) -> Iterator[Box]:
    """Numbers are pixels, unless none is above 1."""
    table = tables.read_table(file)
    names = next((own for own in _CORNERS + _SIZES if all(table.find([n]) for n in own)), None)
    if names is None:
        raise McbmError(f"{file} needs the columns xmin, ymin, xmax, ymax; or x, y, width, height.")
    image, columns = table.find(tables.IMAGE_COLUMNS)[0], list(map(table.require, names))
    rows = [
        (row[image], [float(row[k].replace(",", ".")) for k in columns])
        for row in table.rows.values()
        if any(row[k] for k in columns)
    ]
    in_pixels = any(max(numbers) > 1 for _, numbers in rows)
    for name, (x, y, a, b) in rows:
        yield Box(name, (x, y, a, b) if names in _CORNERS else (x, y, x + a, y + b), in_pixels)
