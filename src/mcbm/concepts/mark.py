"""A possible shortcut, such as a stamp. It is stored as places in photos, to suit any backbone."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from mcbm.data.dataset import Dataset

Box = tuple[float, float, float, float]
"""Left, top, right and bottom, as fractions of the upright, uncropped photo."""
_GLIMPSE = 0.2  # of a mark's box, whose cells take in some of its surroundings


@dataclass(frozen=True)
class Spot:
    digest: str
    frame: Box
    """The part of the photo that the cells divide."""
    cells: list[str]
    """A line for each row, with "#" where the mark is."""

    @classmethod
    def of(cls, digest: str, frame: Box, mask: Tensor) -> "Spot":
        return cls(digest, frame, ["".join(".#"[flag] for flag in row) for row in mask.tolist()])

    @property
    def _flags(self) -> np.ndarray:
        return np.array([list(row) for row in self.cells]) == "#"

    @property
    def box(self) -> Box:
        (left, top, right, bottom), (rows, columns) = self.frame, self._flags.nonzero()
        x = np.linspace(left, right, len(self.cells[0]) + 1).round(4).tolist()
        y = np.linspace(top, bottom, len(self.cells) + 1).round(4).tolist()
        return x[columns.min()], y[rows.min()], x[columns.max() + 1], y[rows.max() + 1]

    def mask(self, frame: Box, size: tuple[int, int]) -> Tensor:
        """Flag its pixels in a crop of this height and width, which shows `frame` of the photo."""
        picture, (left, top, right, bottom) = Image.fromarray(self._flags), self.frame
        across, down = picture.width / (right - left), picture.height / (bottom - top)
        extent = (np.array(frame) - (left, top) * 2) * ((across, down) * 2)
        shown = picture.transform(size[::-1], Image.Transform.EXTENT, extent.tolist())
        return torch.from_numpy(np.array(shown))


@dataclass(frozen=True)
class Mark:
    label: str
    """The class that it goes with."""
    places: list[Spot]
    """In training photos of that class, the clearest first."""

    def in_terms_of(self, dataset: Dataset) -> "Mark":
        """Return the mark for this data set, in which its class may have another name."""
        label = dataset.class_now(self.label, (place.digest for place in self.places))
        places = [replace(place, digest=dataset.now(place.digest)) for place in self.places]
        return Mark(label or self.label, places)

    def may_show(self, digest: str, label: str, box: Sequence[float]) -> bool:
        """Say whether a box of a photo holds part of it. In its class, it is where it mostly is."""
        own = [place.box for place in self.places if place.digest == digest]
        if not own and label != self.label:
            return False
        at = np.median(own or [place.box for place in self.places], axis=0)
        shared = (np.minimum(at[2:], box[2:]) - np.maximum(at[:2], box[:2])).clip(0).prod()
        return bool(shared > _GLIMPSE * (at[2:] - at[:2]).prod())

    def is_like(self, other: "Mark") -> bool:
        """Say whether most places of the two, in photos that both have, overlap."""
        theirs = {place.digest: place.box for place in other.places}
        boxes = np.array([(p.box, theirs[p.digest]) for p in self.places if p.digest in theirs])
        if self.label != other.label or 2 * len(boxes) < min(len(self.places), len(theirs)):
            return False
        shared = (boxes[..., 2:].min(1) - boxes[..., :2].max(1)).clip(0).prod(1)
        return bool(np.median(shared / (boxes[..., 2:] - boxes[..., :2]).prod(2).max(1)) > 0.4)
