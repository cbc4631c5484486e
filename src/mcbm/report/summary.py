"""A run as plain data for the views. `assets/types.d.ts` describes the same data."""

import base64
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from mcbm.backbones.preprocess import Preprocess
from mcbm.data.dataset import Dataset
from mcbm.discovery.tuning import Discovery
from mcbm.errors import ESTIMATED
from mcbm.evaluation.metrics import decide
from mcbm.model.concept import joined_with
from mcbm.model.familiarity import Unfamiliar
from mcbm.model.layer import ConceptLayer
from mcbm.report.concepts import concepts_for_views, describe_regions
from mcbm.report.content import ReportContent
from mcbm.report.folders import dataset_name, folders_of, without_folders
from mcbm.report.maps import as_text

_DENSITY_BINS = 24
_MOST_CURVES = 20
_MOST_SLICE_PHOTOS = 12
_MOST_LISTED = 500  # doubtful labels, and duplicates
_WITH_PATHS = ("labelled_by", "warnings")


def summarise(content: ReportContent, view: Preprocess) -> dict[str, Any]:
    """Return all that the views show, except for the photos. A photo's id is its row."""
    parts, head, dataset = content.parts, content.parts.head(), content.dataset
    plain = partial(without_folders, folders=folders_of(content.settings, content.dataset))
    return {
        "name": dataset_name(dataset),
        "counts": {"train": dataset.n_train, "val": dataset.n_val, "test": len(content.truth)},
        "crop": _crop(view),
        "metrics": content.metrics | plain({n: content.metrics[n] for n in _WITH_PATHS}),
        "settings": plain(content.settings),
        "estimated": ESTIMATED if parts.estimates else None,
        "classes": parts.classes,
        "concepts": _concepts(content),
        "regions": _regions(content),
        "head": {
            "weights": [
                [(k, float(w[k])) for k in w.nonzero()[:, 0].tolist()] for w in head.weight.T
            ],
            "bias": head.bias.tolist(),
            "shift": parts.point.shift if parts.point else [],
            "temperature": head.temperature,
            "normal": parts.normal,
            "leastLead": parts.point.least_lead if parts.point else 0,
        },
        "curves": _curves(content),
        "groups": [(name, list(groups.items())) for name, groups in content.groups.items()],
        "record": content.record,
        "confusions": [(*pair, count) for pair, count in content.confusions],
        "discovery": content.fitted.discovery and discovery_data(content.fitted.discovery),
        "findings": content.findings and _findings(content.findings, dataset),
        "accuracies": content.accuracies,
    }


def describe_photos(
    content: ReportContent, rows: list[int], values: Tensor | None
) -> list[dict[str, Any]]:
    """Return each photo's name, split and class; given its concept values, also the decision."""
    dataset, described = content.dataset, list[dict[str, Any]]()
    for row, label in zip(rows, dataset.labels[rows].tolist(), strict=True):
        held_out = row - dataset.test.start
        described.append(
            {
                "id": row,
                "name": "/".join(Path(dataset.photos.paths[row]).parts[-2:]),
                "split": "test" if held_out >= 0 else "train" if row < dataset.n_train else "val",
                "label": label,
                "blackBox": int(content.black_box[held_out]) if held_out >= 0 else None,
                "excluded": row in content.excluded,
            }
        )
    if content.features and content.parts.familiarity and rows:
        flags = Unfamiliar(content.parts.familiarity)(content.features.pooled[rows])
        for photo, flag in zip(described, flags.tolist(), strict=True):
            photo["unfamiliar"] = flag
    if values is not None and rows:
        decisions = (column.tolist() for column in decide(content.parts.head(), values))
        for photo, probability, predicted in zip(described, *decisions, strict=True):
            photo |= {"predicted": predicted, "probability": round(probability, 4)}
    return described


def packed(values: Tensor) -> str:
    return base64.b64encode(values.numpy().astype("<f4").tobytes()).decode()


def by_interest(mistaken: Tensor, disputed: Tensor) -> Tensor:
    """Order photos: mistakes, then disagreements with the black box, with the classes mixed."""
    mixed = torch.randperm(len(mistaken), generator=torch.Generator().manual_seed(0))
    return mixed[(2 * mistaken + disputed)[mixed].argsort(descending=True, stable=True)]


def photos_in_findings(findings: dict[str, Any] | None) -> list[int]:
    """Return the ids that the "findings" of a summary mention."""
    if not findings:
        return []
    return [
        *(photo["id"] for shortcut in findings["shortcuts"] for photo in shortcut["photos"]),
        *(
            row
            for group in [*findings["slices"], *findings["duplicates"]]
            for row in group["photos"]
        ),
        *(doubt["id"] for doubt in findings["doubtful_labels"]),
    ]


def _curves(content: ReportContent) -> list[dict[str, Any]]:
    """As one class's bias moves: the shares of other test photos, and of its own, that get it."""
    parts, head, curves = content.parts, content.parts.head(), []
    logits = content.values[content.counted] @ head.weight + head.bias
    truth = content.truth[: len(content.values)][content.counted]
    aimed = (content.metrics["target"] or {}).get("recall", ())
    for c in truth.unique().tolist():
        own, few = truth == c, len(parts.classes) <= _MOST_CURVES and c != parts.normal
        if (few or parts.classes[c] in aimed) and not own.all():
            leads = logits[:, c] - logits.index_fill(1, torch.tensor(c), -torch.inf).amax(1)
            cuts = torch.cat([torch.zeros(1), leads[own].quantile(torch.linspace(1, 0, 101))])
            shares = [(leads[rows] >= cuts[:, None]).float().mean(1) for rows in (~own, own)]
            now, *points = torch.stack(shares, 1).double().round(decimals=4).tolist()
            curves.append(
                {"label": parts.classes[c], "now": now, "points": [[0, 0], *points, [1, 1]]}
            )
    return curves


def _crop(view: Preprocess) -> dict[str, Any]:
    """Describe the model's crop, so that the page can outline it on a photo of any shape."""
    left, top, right, bottom = square = view.box((1024, 1024))
    return {"size": (right - left, bottom - top), "squeezed": view.box((2048, 1024)) == square}


def _concepts(content: ReportContent) -> list[dict[str, Any]]:
    layer, concepts = content.parts.layer, concepts_for_views(content.parts.outline(), content.aucs)
    border = ConceptLayer(layer).border
    for k, concept in enumerate(concepts):
        concept |= {
            "present": float(layer.present[k]),
            "absent": float(layer.absent[k]),
            "sharpness": float(layer.sharpness[k]),
            "border": float(border[k]),
            "mapped": content.parts.has_map(content.parts.concepts[k]),
            "patches": content.parts.patches.get(concept["id"], []),
        }
    return concepts


def _regions(content: ReportContent) -> list[dict[str, Any]]:
    parts, regions = content.parts, describe_regions(content.parts.outline())
    weights = dict(
        zip(
            (c.name for c in parts.concepts), parts.head().weight.abs().sum(1).tolist(), strict=True
        )
    )
    for r, (region, shown) in enumerate(zip(regions, content.fitted.region_examples, strict=True)):
        region["use"] = sum(weights[name] for name in region["concepts"])
        region["joined"] = [other + 1 for other in joined_with(parts.region_names, r)[1:]]
        masks = [] if shown.heat is None else map(as_text, shown.heat)
        examples = zip(shown.rows, masks, strict=False)
        region["examples"] = [(row, mask) for row, mask in examples if row not in content.excluded]
    return regions


def _findings(findings: dict[str, Any], dataset: Dataset) -> dict[str, Any]:
    """Put ids in place of paths, which the page neither needs nor should pass on."""
    row_of = {path: row for row, path in enumerate(dataset.photos.paths)}

    def with_ids(items: list[dict[str, Any]]) -> list[dict[str, Any]]:
        return [
            _without(item, "image") | {"id": row_of[item["image"]]}
            for item in items
            if item["image"] in row_of
        ]

    def rows(paths: list[str]) -> list[int]:
        return [row_of[path] for path in paths if path in row_of]

    return findings | {
        "shortcuts": [
            shortcut | {"photos": with_ids(shortcut["photos"])}
            for shortcut in findings["shortcuts"]
        ],
        "slices": [
            failing | {"photos": rows(failing["photos"])[:_MOST_SLICE_PHOTOS]}
            for failing in findings["slices"]
        ],
        "doubtful_labels": with_ids(findings["doubtful_labels"][:_MOST_LISTED]),
        "duplicates": [
            _without(copies, "images") | {"photos": rows(copies["images"])}
            for copies in findings["duplicates"][:_MOST_LISTED]
        ],
        "totals": {name: len(findings[name]) for name in ("doubtful_labels", "duplicates")},
    }


def _without(item: dict[str, Any], key: str) -> dict[str, Any]:
    return {name: value for name, value in item.items() if name != key}


def discovery_data(discovery: Discovery) -> dict[str, Any]:
    """Return the paper's figures 5 and 6 as numbers."""
    alive = discovery.counts[discovery.counts > 0]
    density = (alive / discovery.photos).log10()
    low = min(float(density.min()), -1.0)

    def histogram(chosen: torch.Tensor) -> list[float]:
        return density[chosen].histc(_DENSITY_BINS, low, 0).tolist()

    return {
        "edges": torch.linspace(low, 0, _DENSITY_BINS + 1).tolist(),
        "kept": histogram(alive >= discovery.cutoff),
        "pruned": histogram(alive < discovery.cutoff),
        "dead": len(discovery.counts) - len(alive),
        "cutoff": discovery.cutoff,
        "curve": [asdict(cut) for cut in discovery.curve],
        "trials": [asdict(trial) for trial in discovery.trials],
    }
