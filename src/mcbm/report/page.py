"""report.html: the summary, a choice of photos and the views that show them, in one file."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from mcbm.backbones.preprocess import Preprocess
from mcbm.model.bottleneck import Bottleneck
from mcbm.report.content import ReportContent
from mcbm.report.maps import Found, Maps, as_text
from mcbm.report.scripts import ASSETS, html_page, modules
from mcbm.report.summary import by_interest, describe_photos, packed, photos_in_findings, summarise
from mcbm.report.thumbnails import thumbnails

_MOST_PREDICTIONS = 1500
_MOST_VALUES = 1_500_000
_PHOTOS_PER_CONCEPT = 5
_MOST_CONCEPT_PHOTOS = 8000  # of each kind
_MOST_MAPPED = 4000  # photos
_ALL_MAPS_BELOW = 30_000  # photos times concepts
_REASONS, _CONTRASTS, _MISSED, _TRAITS = 5, 6, 3, 6  # as many as the views show


def render_page(content: ReportContent, view: Preprocess, run: Path) -> str:
    summary, concepts = summarise(content, view), range(len(content.parts.concepts))
    count = max(1, min(_PHOTOS_PER_CONCEPT, _MOST_CONCEPT_PHOTOS // len(concepts)))
    listed, top = _listed(content), content.top_photos(count)
    examples = [content.exemplars(k).rows[:count] for k in concepts]
    regions = [row for region in summary["regions"] for row, _ in region["examples"]]
    others = [row for rows in (*top, *examples) for row in rows]
    rows = list(
        dict.fromkeys([*listed, *photos_in_findings(summary["findings"]), *others, *regions])
    )
    values = _values(content, rows, len(listed))
    photos = describe_photos(content, rows[: len(values)], values)
    for photo, photo_values in zip(photos, values, strict=True):
        photo["values"] = packed(photo_values)
    photos += describe_photos(content, rows[len(values) :], None)
    maps = _maps(content, rows, values, [*zip(top, examples, strict=True)], run)
    for k, shown_rows in enumerate(examples):
        if (heat := content.exemplars(k).heat) is not None:
            for row, light in zip(shown_rows, heat, strict=False):
                if light.any():
                    maps.setdefault(row, {}).setdefault(k, as_text(light))
    pictures = thumbnails(content.dataset.photos.take(rows), run)
    for photo, (picture, cropped) in zip(photos, pictures, strict=True):
        shown = dict(sorted(maps.get(photo["id"], {}).items()))
        photo |= {"picture": picture, "cropped": cropped, "maps": shown}
    data = {"run": summary, "photos": photos, "listed": listed, "top": top, "examples": examples}
    return html_page(modules(), "report/file.js", [ASSETS / "report.css"], data=data)


def _listed(content: ReportContent) -> list[int]:
    """Return the test photos of the Photos view."""
    predicted, start = content.predicted, content.dataset.test.start
    order = by_interest(predicted != content.truth, predicted != content.black_box)
    most = min(_MOST_PREDICTIONS, _MOST_VALUES // content.values.shape[1])
    return (order[content.counted[order]][:most] + start).tolist()


def _values(content: ReportContent, rows: list[int], listed: int) -> Tensor:
    """Return the concept values of as many of the photos as fit."""
    count = _MOST_VALUES // content.values.shape[1] if content.features else listed
    explained, start = torch.tensor(rows[:count]), content.dataset.test.start
    values = content.values[(explained - start).clamp_min(0)]
    if content.features:
        seen = explained < start
        values[seen] = content.parts.layer(content.features.vectors[explained[seen]])
    return values


def _maps(
    content: ReportContent, rows: list[int], values: Tensor, highest: list[Any], run: Path
) -> Found:
    """Map all concepts on all photos; in a large report, those that a view shows unasked.

    `highest` has each concept's highest test photos and training photos.
    """
    if content.features is None:
        return {}
    every = list(range(values.shape[1]))
    wanted = {row: every for row in rows if len(rows) * len(every) < _ALL_MAPS_BELOW}
    if not wanted:
        mapped = rows[: min(_MOST_MAPPED, len(values))]
        shown = _shown_with(content.parts, values[: len(mapped)], content.dataset.labels[mapped])
        wanted = dict(zip(mapped, shown, strict=True))
        for k, (test, train) in enumerate(highest):
            for row in (*test, *train):
                if row in wanted or len(wanted) < _MOST_MAPPED:
                    wanted[row] = list(dict.fromkeys([*wanted.get(row, []), k]))
    return Maps(content.parts, content.features).stored(wanted, run)


def _shown_with(parts: Bottleneck, values: Tensor, truth: Tensor) -> list[list[int]]:
    """Return, for each photo, the concepts that its page lists, and those on its class's page."""
    head, chosen = parts.head(), []
    label, runner_up = (values @ head.weight + head.bias).topk(2).indices.T
    weights, rival = head.weight.T[label], head.weight.T[runner_up.where(truth == label, truth)]
    missed = (rival - weights) * (parts.layer.present - values).relu() * (rival > 0)
    for sizes, count in (
        ((values * weights).abs(), _REASONS),
        ((values * (weights - rival)).abs(), _CONTRASTS),
        (missed, _MISSED),
        (head.weight.T[truth], _TRAITS),
    ):
        largest, order = sizes.topk(min(count, values.shape[1]))
        chosen.append(order.where(largest > 0, -1))
    return [[k for k in dict.fromkeys(row) if k >= 0] for row in torch.cat(chosen, 1).tolist()]
