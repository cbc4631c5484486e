"""report.html: the summary, a choice of photos and the views that show them, in one file."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from mcbm.backbones.preprocess import Preprocess
from mcbm.model.heads import LevelHead
from mcbm.report.content import ReportContent
from mcbm.report.maps import Found, Maps, as_text
from mcbm.report.scripts import ASSETS, html_page, modules
from mcbm.report.summary import by_interest, describe_photos, packed, photos_in_findings, summarise
from mcbm.report.thumbnails import thumbnails

_MOST_PREDICTIONS = 1500
_MOST_VALUES = 1_500_000
_PHOTOS_PER_CONCEPT = 5
_MOST_CONCEPT_PHOTOS = 8000  # of each kind
_MOST_MAPPED = 2000  # test photos
_REASONS, _CONTRASTS = 5, 3  # that have a map, for each photo


def render_page(content: ReportContent, view: Preprocess, run: Path) -> str:
    summary, concepts = summarise(content, view), range(len(content.parts.concepts))
    count = max(1, min(_PHOTOS_PER_CONCEPT, _MOST_CONCEPT_PHOTOS // len(concepts)))
    listed, top = _listed(content), content.top_photos(count)
    examples = [content.exemplars(k).rows[:count] for k in concepts]
    maps = _test_maps(content, listed, top, run)
    for k, rows in enumerate(examples):
        if (heat := content.exemplars(k).heat) is not None:
            for row, own in zip(rows, heat, strict=False):
                maps.setdefault(row, {})[k] = as_text(own)
    regions = [row for region in summary["regions"] for row, _ in region["examples"]]
    others = [row for rows in (*top, *examples) for row in rows]
    rows = list(
        dict.fromkeys([*listed, *photos_in_findings(summary["findings"]), *others, *regions])
    )
    photos = _photos(content, rows, len(listed))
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


def _photos(content: ReportContent, rows: list[int], listed: int) -> list[dict[str, Any]]:
    """Describe the photos. As many as fit get their concept values, which explain them."""
    count = _MOST_VALUES // content.values.shape[1] if content.features else listed
    explained, rest, start = torch.tensor(rows[:count]), rows[count:], content.dataset.test.start
    values = content.values[(explained - start).clamp_min(0)]
    if content.features:
        seen = explained < start
        values[seen] = content.parts.layer(content.features.vectors[explained[seen]])
    photos = describe_photos(content, rows[:count], values)
    for photo, own in zip(photos, values, strict=True):
        photo["values"] = packed(own)
    return photos + describe_photos(content, rest, None)


def _test_maps(content: ReportContent, listed: list[int], top: list[list[int]], run: Path) -> Found:
    """Map the main reasons of each listed photo, and each concept on its top photos."""
    if content.features is None:
        return {}
    start, head = content.dataset.test.start, content.parts.head()
    wanted = {
        row: _reasons(head, content.values[row - start], int(content.truth[row - start]))
        for row in listed
    }
    for rank in zip(*top, strict=True):
        for k, row in enumerate(rank):
            if row in wanted or len(wanted) < _MOST_MAPPED:
                wanted[row] = list(dict.fromkeys([*wanted.get(row, []), k]))
    return Maps(content.parts, content.features).stored(wanted, run)


def _reasons(head: LevelHead, values: Tensor, truth: int) -> list[int]:
    """Return the concepts that count most, and those that count most against the true class."""
    label = int((values @ head.weight + head.bias).argmax())
    own, chosen = head.weight[:, label], list[int]()
    for weight, count in ((own, _REASONS), (own - head.weight[:, truth], _CONTRASTS)):
        sizes, order = (values * weight).abs().topk(min(count, len(values)))
        chosen += order[sizes > 0].tolist()
    return list(dict.fromkeys(chosen))
