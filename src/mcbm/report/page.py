"""report.html: the data as JSON, with the script and the style that show it, in one file."""

import base64
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Any

import jinja2
import torch

from mcbm.backbones.preprocess import Preprocess
from mcbm.discovery.tuning import Discovery
from mcbm.report.content import ReportContent, describe_concepts, describe_regions
from mcbm.report.thumbnails import shade, thumbnails

_MOST_PREDICTIONS = 1500
_MOST_VALUES = 1_500_000
_PHOTOS_PER_CONCEPT = 5
_MOST_CONCEPT_PHOTOS = 8000  # of each kind
_DENSITY_BINS = 24


def render_page(content: ReportContent, view: Preprocess, run: Path) -> str:
    place: dict[int, int] = {}

    def photo(row: int) -> int:
        return place.setdefault(row, len(place))

    parts, head = content.parts, content.parts.head()
    data: dict[str, Any] = {
        "metrics": content.metrics,
        "settings": content.settings,
        "classes": parts.classes,
        "concepts": _concepts(content, photo),
        "grounded": parts.regions is not None,
        "regions": [
            region
            | {
                "photos": [
                    (photo(row), shade(mask)) for row, mask in zip(own.rows, own.heat, strict=True)
                ]
            }
            for region, own in zip(
                describe_regions(parts), content.fitted.region_examples, strict=True
            )
            if own.heat is not None
        ],
        "head": {
            "weights": [
                [(k, float(w[k])) for k in w.nonzero()[:, 0].tolist()] for w in head.weight.T
            ],
            "bias": head.bias.tolist(),
            "temperature": head.temperature,
        },
        "predictions": _predictions(content, photo),
        "confusions": [(*pair, count) for pair, count in content.confusions],
        "discovery": content.fitted.discovery and discovery_data(content.fitted.discovery),
    }
    photos = content.dataset.photos.take(place)
    names = ("/".join(Path(path).parts[-2:]) for path in photos.paths)
    data["photos"] = [
        (n, *own) for n, own in zip(names, thumbnails(photos, view, run), strict=True)
    ]
    loader = jinja2.PackageLoader("mcbm.report", "assets")
    pages = jinja2.Environment(loader=loader, autoescape=True)
    pages.policies["json.dumps_kwargs"] = {"separators": (",", ":"), "allow_nan": False}
    return pages.get_template("page.html").render(
        data=data, source=lambda name: loader.get_source(pages, name)[0]
    )


def _concepts(content: ReportContent, photo: Callable[[int], int]) -> list[dict[str, Any]]:
    layer, concepts = content.parts.layer, describe_concepts(content.parts, content.aucs)
    count = max(1, min(_PHOTOS_PER_CONCEPT, _MOST_CONCEPT_PHOTOS // len(concepts)))
    for k, (concept, top) in enumerate(zip(concepts, content.top_photos(count), strict=True)):
        shown = content.exemplars(k)
        shades = [None] * count if shown.heat is None else map(shade, shown.heat[:count])
        concept |= {
            "classes": list(concept["classes"].items()),
            "top": [photo(row) for row in top],
            "exemplars": [
                (photo(row), over) for row, over in zip(shown.rows, shades, strict=False)
            ],
            "present": float(layer.present[k]),
            "absent": float(layer.absent[k]),
            "sharpness": float(layer.sharpness[k]),
        }
    return concepts


def _predictions(content: ReportContent, photo: Callable[[int], int]) -> list[dict[str, Any]]:
    """Mistakes come first, then disagreements with the black box."""
    predicted, truth, values = content.predicted, content.truth, content.values
    interest = 2 * (predicted != truth) + (predicted != content.black_box)
    mixed = torch.randperm(len(truth), generator=torch.Generator().manual_seed(0))
    order = mixed[interest[mixed].argsort(descending=True, stable=True)]
    return [
        {
            "photo": photo(content.dataset.test.start + row),
            "truth": int(truth[row]),
            "label": int(predicted[row]),
            "blackBox": int(content.black_box[row]),
            "values": base64.b64encode(values[row].numpy().astype("<f4").tobytes()).decode(),
        }
        for row in order[: min(_MOST_PREDICTIONS, _MOST_VALUES // values.shape[1])].tolist()
    ]


def discovery_data(found: Discovery) -> dict[str, Any]:
    """Return the paper's figures 5 and 6 as numbers."""
    alive = found.counts[found.counts > 0]
    density = (alive / found.photos).log10()
    low = min(float(density.min()), -1.0)

    def histogram(chosen: torch.Tensor) -> list[float]:
        return density[chosen].histc(_DENSITY_BINS, low, 0).tolist()

    return {
        "edges": torch.linspace(low, 0, _DENSITY_BINS + 1).tolist(),
        "kept": histogram(alive >= found.cutoff),
        "pruned": histogram(alive < found.cutoff),
        "dead": len(found.counts) - len(alive),
        "cutoff": found.cutoff,
        "curve": [asdict(cut) for cut in found.curve],
        "trials": [asdict(trial) for trial in found.trials],
    }
