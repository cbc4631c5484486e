"""`mcbm compare`: methods by seeds, over one set of features and annotations."""

import json
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from mcbm import progress
from mcbm.bottleneck.explanation import explain
from mcbm.bottleneck.heads import concept_values
from mcbm.config import LEVELS, Settings
from mcbm.errors import McbmError, nearest
from mcbm.evaluation import comparison, metrics
from mcbm.pipeline.finishing import Heads
from mcbm.pipeline.fitting import fit_in
from mcbm.pipeline.saved import Fitted, read_saved
from mcbm.pipeline.workspace import Workspace, open_workspace
from mcbm.report import comparison_figures
from mcbm.store import records
from mcbm.store.files import write_text
from mcbm.store.run import Folder

METHODS = ("mcbm", "lf", "dn", "vlg-ca", "vlg", "mcbm-random", "vlg-ca-random", "vlg-random")
_LOW_LEVELS = (1.5, 2, 3)
_SHOWN_PHOTOS = 3


def compare(
    data: str | Path, out: Path, methods: Sequence[str], seeds: int, settings: Settings
) -> dict[str, Any]:
    """Each seed fits the concept layer and the heads to its own 90% of the training photos."""
    methods = [name for item in methods for name in item.split(",") if name] or METHODS
    if unknown := [name for name in methods if name not in METHODS]:
        raise McbmError(f"Unknown method {unknown[0]!r}.{nearest(unknown[0], METHODS)}")
    if seeds < 1:
        raise McbmError("A comparison needs --seeds of 1 or more.")
    folder = Folder(out, "compare")
    with progress.collect_warnings() as heard, open_workspace(data, settings, folder) as base:
        warnings = list(heard)
        runs: dict[str, list[dict[str, Any]]] = {name: [] for name in methods}
        explanations: dict[str, list[Any]] = {}
        for name in runs:
            method: Any = name.removesuffix("-random")
            own = replace(settings, method=method, random_words=name != method, controls=False)
            for seed in range(seeds):
                progress.say(f"Fitting {name}, seed {seed}.")
                work, run = Workspace(own, base.shared, seed), Folder(out / name / f"seed-{seed}")
                with run.writing():
                    fit_in(work, run, warnings, report=seed == 0)
                figures, shown = _examine(work, run)
                runs[name].append(figures)
                explanations.setdefault(name, shown)
        result = {
            "seeds": seeds,
            "methods": {name: comparison.summarise(found) for name, found in runs.items()},
        }
        write_text(out / "comparison.json", json.dumps(result, indent=2) + "\n")
        write_text(out / "comparison.md", comparison.markdown(result))
        write_text(out / "comparison.tex", comparison.latex(result))
        comparison_figures.save_curves(result, out / "accuracy-by-ncc.png")
        dataset = base.dataset
        for number, row in enumerate(_shown_rows(base)):
            comparison_figures.save_side_by_side(
                dataset.photos.open(row),
                dataset.classes[dataset.labels[row]],
                {name: shown[number] for name, shown in explanations.items()},
                out / f"explanations-{number + 1}.png",
            )
    return result


def _shown_rows(work: Workspace) -> range:
    rows = range(len(work.dataset.labels))[work.dataset.test]
    return rows[:: max(1, len(rows) // _SHOWN_PHOTOS)][:_SHOWN_PHOTOS]


def _examine(work: Workspace, run: Folder) -> tuple[dict[str, Any], list[Any]]:
    """Add figure 2's and table 7's levels to a run's metrics, and explain a few photos."""
    saved, dataset, settings = read_saved(run), work.dataset, work.settings
    ids = records.load(run.path / saved.fitted, Fitted).features
    features = work.view.features if ids == work.view.ids else ids.read(dataset.photos)
    assert features is not None
    layer = saved.parts.layer
    values = concept_values(layer, features[dataset.test])

    def scores(measure: Any, levels: Sequence[float]) -> dict[str, Any]:
        own = replace(settings, head=replace(settings.head, measure=measure))
        heads = Heads(work.shared.folder, own, dataset, features, ids.first, work.replicate)
        return metrics.by_level(heads(layer, levels), values, dataset.labels[dataset.test])

    by_nec = scores("nec", LEVELS)
    figures = saved.metrics | {
        "by_ncc": scores("ncc", _LOW_LEVELS) | saved.metrics["by_ncc"],
        "by_nec": by_nec,
        "nec_avg": metrics.over_levels(by_nec),
    }
    head = saved.parts.head()
    return figures, [explain(saved.parts, head, layer(features[row])) for row in _shown_rows(work)]
