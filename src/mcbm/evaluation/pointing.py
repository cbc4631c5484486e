"""Whether a model's reasons lie on the object, beside three ways to point without concepts."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np

from mcbm import progress
from mcbm.backbones.black_box import BlackBox
from mcbm.data.boxes import Box, photos_named
from mcbm.data.dataset import Dataset
from mcbm.data.lookup import PhotoIndex
from mcbm.discovery.saliency import Saliency
from mcbm.evaluation.metrics import wilson
from mcbm.model.model import Model
from mcbm.runtime.errors import McbmError
from mcbm.runtime.maps import peak_in_photo, salient
from mcbm.runtime.reading import MAX_PIXELS

_GRID = (np.indices((64, 64)).reshape(2, -1).T + 0.5) / 64


class _Trial(NamedTuple):
    label: str
    concept: str | None
    hits: dict[str, float]


def boxes_of_photos(boxes: Sequence[Box], dataset: Dataset) -> dict[int, list[Box]]:
    """Return them by the rows of the photos that are not excluded."""
    paths = list(map(Path, dataset.photos.paths))
    index, row_of = PhotoIndex(paths), {path: row for row, path in enumerate(paths)}
    by_row = defaultdict(list)
    for box in boxes:
        if len(matches := photos_named(box.image, index)) > 1:
            raise McbmError(f"The boxes of {box.image} fit {matches[0]} and {matches[1]} alike.")
        if matches and dataset.used[row := row_of[matches[0]]]:
            by_row[row].append(box)
    return dict(sorted(by_row.items()))


def boxes_by_row(boxes: Sequence[Box], dataset: Dataset) -> dict[int, np.ndarray]:
    """Return, for the test photos that have any, their boxes (B, 4) as fractions."""
    by_row = {}
    for row, drawn in boxes_of_photos(boxes, dataset).items():
        if row >= dataset.test.start:
            photo, size = Path(dataset.photos.paths[row]), dataset.photos.open(row, MAX_PIXELS).size
            by_row[row] = np.array([box.fractions(photo, size) for box in drawn])
    if not by_row:
        raise McbmError(f"No box is of a test photo. The first is of {boxes[0].image}.")
    return by_row


def _inside(points: Any, boxes: np.ndarray) -> float:
    """Return the share of points (N, 2) that lie in any box. A missing point is a miss."""
    points = np.reshape((np.nan, np.nan) if points is None else points, (-1, 1, 2))
    return float(((points >= boxes[:, :2]) & (points <= boxes[:, 2:])).all(2).any(1).mean())


def _trials(
    model: Model,
    black_box: BlackBox | None,
    saliency: Saliency | None,
    dataset: Dataset,
    boxes: dict[int, np.ndarray],
) -> Iterator[_Trial]:
    for row, photo_boxes in progress.track(boxes.items(), "Explaining photos", len(boxes)):
        why, trace = model._explained(dataset.photos.open(row))
        reasons = (c for c in why.contributions if c.contribution > 0 and c.value > 0)
        top = next(reasons, None)
        points = {"reason": top and top.peak, "chance": _GRID, "centre": (0.5, 0.5)}
        if black_box and saliency:
            logits = black_box.logits(trace["features"].cpu())[0]
            direction = (
                black_box.weight[logits.argmax()] - black_box.weight.mean(0)
            ) @ saliency.lift
            cells = (trace["maps"][0].cpu() - saliency.centre) @ direction
            points["activation_map"] = peak_in_photo(salient(cells.numpy()), why.box)
        hits = {name: _inside(point, photo_boxes) for name, point in points.items()}
        yield _Trial(dataset.classes[dataset.labels[row]], top.concept if top else None, hits)


def pointing(
    model: Model,
    black_box: BlackBox | None,
    saliency: Saliency | None,
    dataset: Dataset,
    boxes: dict[int, np.ndarray],
) -> dict[str, Any]:
    trials = list(_trials(model, black_box, saliency, dataset, boxes))

    def rates(group: list[_Trial]) -> dict[str, Any]:
        means = {name: fmean(trial.hits[name] for trial in group) for name in group[0].hits}
        interval = wilson(means["reason"], len(group))
        return {"photos": len(group), "activation_map": None, **means, "reason_interval": interval}

    def by(names: list[str | None]) -> dict[str, Any]:
        groups = defaultdict(list)
        for name, trial in zip(names, trials, strict=True):
            groups[name].append(trial)
        ordered = sorted(groups.items(), key=lambda item: -len(item[1]))
        return {name: rates(members) for name, members in ordered if name is not None}

    by_class = by([trial.label for trial in trials])
    by_concept = by([trial.concept for trial in trials])
    return rates(trials) | {"by_class": by_class, "by_concept": by_concept}
