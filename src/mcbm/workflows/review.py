"""A review's cards and line-ups as plain data, and the points that boxes give."""

from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

from PIL import Image

from mcbm.annotators.llm import pictures
from mcbm.backbones.preprocess import Preprocess
from mcbm.concepts.spots import Point, Spot
from mcbm.data.boxes import Box
from mcbm.data.dataset import Dataset
from mcbm.data.photos import Photos
from mcbm.editing.lineup import Patch, Showing
from mcbm.evaluation.pointing import boxes_of_photos
from mcbm.features.feature_set import FeatureSet
from mcbm.model.bottleneck import Bottleneck
from mcbm.runtime.errors import McbmError
from mcbm.runtime.names import fold
from mcbm.runtime.reading import MAX_PIXELS
from mcbm.store.files import atomic

Plain = dict[str, Any]
_PIXELS = 256


def cards(parts: Bottleneck, seen: FeatureSet, view: Preprocess, count: int) -> list[Plain]:
    """Describe the concepts that have the largest shares of all reasons."""
    if count < 1:
        raise McbmError("Review 1 or more concepts.")
    weight = parts.head().weight
    used = [k for k in range(len(parts.concepts)) if weight[k].any()]

    def card(k: int) -> Plain:
        concept, spots = parts.concepts[k], showing(parts, k, seen, view).card()
        return {
            **{name: getattr(concept, name) for name in ("id", "name", "kind", "confirmed")},
            "share": concept.support or 0.0,
            "reviewed": concept.review is not None,
            "classes": [c for c, w in zip(parts.classes, weight[k], strict=True) if w > 0],
            "patches": [describe(spot, seen.dataset, view) for spot in spots],
        }

    return list(map(card, sorted(used, key=lambda k: -(parts.concepts[k].support or 0))[:count]))


def showing(parts: Bottleneck, k: int, seen: FeatureSet, view: Preprocess) -> Showing:
    return Showing(parts.concepts[k], parts.layer.take([k]), seen, view)


def describe(spot: Spot, dataset: Dataset, view: Preprocess) -> Plain:
    photos = dataset.photos
    return {"image": photos.paths[photos.digests.index(spot.digest)], "box": spot.box(view)}


def describe_lineup(patches: list[Patch], dataset: Dataset, view: Preprocess) -> list[Plain]:
    return [{"id": patch.id, **describe(patch.spot, dataset, view)} for patch in patches]


def cut_out(photos: Photos, row: int, box: Sequence[float]) -> Image.Image:
    photo = photos.open(row)
    left, top, right, bottom = (x * side for x, side in zip(box, photo.size * 2, strict=True))
    scale = _PIXELS / max(right - left, bottom - top, 1)
    size = max(round(scale * (right - left)), 1), max(round(scale * (bottom - top)), 1)
    return photo.resize(size, Image.Resampling.BICUBIC, (left, top, right, bottom))


def picture_of(photos: Photos, patch: Plain) -> Image.Image:
    return cut_out(photos, photos.paths.index(patch["image"]), patch["box"])


def save_patches(out: Path, rows: list[list[Plain]], photos: Photos) -> None:
    """Write rows of patches as one numbered picture."""
    if out.suffix.lower() != ".png":
        raise McbmError(f"The patches are written as PNG, so {out.name} must end in .png.")
    columns, blank = max([1, *map(len, rows)]), Image.new("RGB", (1, 1), "white")
    cut = [[picture_of(photos, patch) for patch in row] for row in rows]
    padded = [patch for row in cut for patch in (*row, *[blank] * (columns - len(row)))]
    with atomic(out) as partial:
        pictures.grid(padded or [blank], columns).save(partial, "PNG")


def points_from_boxes(
    boxes: list[Box], name: str, present: Collection[Path], dataset: Dataset
) -> dict[Path, Point]:
    """Return the middle of each photo's largest box.

    Boxes with the concept's name count on all training photos. If there are none, any box counts
    on the photos that are `present`.
    """
    own, photos = [box for box in boxes if fold(box.label) == fold(name)], dataset.photos
    wanted, points = {photos.find(path) for path in present}, {}
    for row, drawn in boxes_of_photos(own or boxes, dataset).items():
        if row < dataset.test.start and (own or photos.digests[row] in wanted):
            size = photos.open(row, MAX_PIXELS).size
            left, top, right, bottom = max(
                (box.fractions(Path(photos.paths[row]), size) for box in drawn),
                key=lambda box: abs((box[2] - box[0]) * (box[3] - box[1])),
            )
            points[Path(photos.paths[row])] = (left + right) / 2, (top + bottom) / 2
    if not points:
        raise McbmError(f"No box of a training photo is called {name!r}, or is on a present one.")
    return points
