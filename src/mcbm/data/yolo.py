"""YOLO's text files of boxes, and the data.yaml that names their classes and splits."""

import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import yaml

from mcbm.data.text import read_lines, read_text
from mcbm.errors import some
from mcbm.runtime.errors import McbmError, brief
from mcbm.runtime.images import find_images
from mcbm.runtime.names import tidy

SUFFIXES = (".yaml", ".yml")


@dataclass(frozen=True)
class Description:
    """What a data.yaml, or a plain list of classes, says."""

    names: dict[str, str] = field(default_factory=dict)
    """By number."""
    file: Path | None = None
    content: dict[str, Any] = field(default_factory=dict)

    def photos(self, images: Path | None) -> dict[Path, str]:
        """Return the split of each photo that it lists."""
        splits: dict[Path, str] = {}
        for split in ("train", "val", "test"):
            given = self.content.get(split) or self.content.get(f"{split}idation") or []
            for entry in [given] if isinstance(given, str) else given:
                if entry not in ("null", "~") and (place := self._find(entry, split, images)):
                    lines = [] if place.is_dir() else read_lines(place)
                    listed = (self._find(line, split, images, place.parent) for line in lines)
                    for photo in filter(None, listed) if lines else find_images(place):
                        splits.setdefault(photo, split)
        return splits

    def _find(self, entry: str, split: str, *folders: Path | None) -> Path | None:
        """Paths are often of another machine, so ever shorter ends of them are tried here."""
        assert self.file
        here, base, entry = self.file.parent, str(self.content.get("path") or ""), str(entry)
        given = Path(base.replace("\\", "/"), entry.replace("\\", "/"))
        ends = [given, *(Path(*given.parts[start:]) for start in range(1, len(given.parts)))]
        places = (root / end for end in ends for root in filter(None, (*folders, here)))
        if found := next((place for place in places if place.exists()), None):
            return Path(os.path.normpath(found))
        if split != "test":  # Exports name a test folder that they do not have.
            raise McbmError(f"{self.file} lists {given} for {split}, but that does not exist.")
        return None


def describe(files: list[Path]) -> Description:
    """Read the one among `files` that names the classes."""
    found = []
    for file in (file for file in files if file.suffix.lower() in SUFFIXES):
        try:  # This loader keeps a class called "no" as text.
            content = yaml.load(read_text(file, 2**20), yaml.BaseLoader)
        except yaml.YAMLError as error:
            raise McbmError(f"{file} is not valid YAML: {brief(error)}") from error
        if isinstance(content, dict) and isinstance(names := content.get("names"), dict | list):
            pairs = names.items() if isinstance(names, dict) else enumerate(names)
            found.append(
                Description({str(k): tidy(str(name)) or str(k) for k, name in pairs}, file, content)
            )
    if any(other.content != found[0].content for other in found):
        raise McbmError(f"{some(each.file for each in found)} describe different sets. Give one.")
    for file in files if not found else ():
        if file.suffix in (".names", ".labels") or file.name in ("classes.txt", "labels.txt"):
            return Description({str(number): name for number, name in enumerate(read_lines(file))})
    return found[0] if found else Description()


def labels_of(photo: Path) -> Path:
    """Return the file of a photo's boxes: under "labels" for the last "images", or beside it."""
    folders = list(photo.parent.parts)
    if "images" in folders:
        folders[len(folders) - 1 - folders[::-1].index("images")] = "labels"
    file = Path(*folders, f"{photo.stem}.txt")
    return file if file.exists() else photo.with_suffix(".txt")


def lines_of(file: Path) -> Iterator[tuple[str, list[float]]]:
    for line in filter(str.strip, read_text(file).splitlines()):
        kind, *numbers = map(float, line.split())
        yield f"{kind:g}", numbers


def has_keypoints(files: list[Path], described: Description) -> bool:
    """Say whether the numbers after the first four are keypoints, and not more of an outline."""
    if described.file:
        return "kpt_shape" in described.content
    try:
        lines = [numbers for file in files for _, numbers in lines_of(file)]
    except ValueError:  # Reading its boxes will name the file.
        return False
    if len({len(numbers) for numbers in lines}) != 1 or len(lines[0]) < 6:
        return False
    box, rest = np.split(np.array(lines), [4], axis=1)
    if rest.shape[1] % 3 == 0 and np.isin(rest[:, 2::3], (0, 1, 2)).all():  # visibilities
        return True
    if rest.shape[1] % 2:
        return False
    points, centres, sizes = rest.reshape(len(rest), -1, 2), box[:, None, :2], box[:, None, 2:]
    oriented = rest.shape[1] == 4 and np.allclose(
        centres + points[:, :1], sizes + points[:, 1:], atol=0.01
    )
    inside = (abs(points - centres) <= sizes / 2 + 0.02) | (points <= 0)
    if not oriented and inside.all() and (abs(centres - 0.5) + sizes / 2 <= 0.52).all():
        raise McbmError(
            f"The lines of {files[0]} may be outlines, or boxes with keypoints. Put the set's "
            "data.yaml beside or above them: it has kpt_shape if they are keypoints."
        )
    return False


def corners(numbers: list[float], keypoints: bool) -> tuple[float, ...]:
    """Read a centre and a size, or the points of an outline. A confidence may follow either."""
    xs, ys = numbers[:-1:2], numbers[1::2]
    if keypoints or len(ys) <= 2:
        xs, ys = ([span[0] - span[1] / 2, span[0] + span[1] / 2] for span in (xs, ys))
    if max(*xs, *ys) > 2:
        raise ValueError("YOLO's numbers are fractions of the photo, and these are not")
    return min(xs), min(ys), max(xs), max(ys)
