"""`mcbm compare`: methods by seeds, over one set of features and annotations."""

import json
from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from mcbm import progress
from mcbm.config import LEVELS, Settings
from mcbm.data.dataset import Dataset
from mcbm.evaluation import comparison, metrics
from mcbm.evaluation.record import Level
from mcbm.features.feature_set import FeatureSet, kept_rows
from mcbm.model.explanation import explainer_of
from mcbm.model.heads import HeadTask, concept_values, learn_heads
from mcbm.model.layer import ConceptLayer
from mcbm.report import comparison_figures
from mcbm.runtime.errors import McbmError, nearest
from mcbm.store.files import write_text
from mcbm.store.run import Folder, marker_text
from mcbm.store.stages import Stages
from mcbm.store.upkeep import using_cache
from mcbm.workflows.fit import fit
from mcbm.workflows.prepare import prepare
from mcbm.workflows.saved import read_fitted, read_saved

METHODS = ("mcbm", "lf", "dn", "vlg-ca", "vlg", "mcbm-random", "vlg-ca-random", "vlg-random")
_LOW_LEVELS = (1.5, 2, 3)
_SHOWN_PHOTOS = 3


def compare(
    data: str | Path, out: Path, methods: Sequence[str], seeds: int, settings: Settings
) -> dict[str, Any]:
    """Fit and compare methods. Each seed learns from its own 90% of the training photos."""
    methods = [name for item in methods for name in item.split(",") if name] or METHODS
    if unknown := [name for name in methods if name not in METHODS]:
        raise McbmError(f"Unknown method {unknown[0]!r}.{nearest(unknown[0], METHODS)}")
    if seeds < 1:
        raise McbmError("A comparison needs --seeds of 1 or more.")
    folder = Folder(out, "compare")
    with (
        progress.collect_warnings() as heard,
        using_cache(),
        prepare(data, settings, folder) as prepared,
    ):
        warnings = list(heard)
        runs: dict[str, list[dict[str, Any]]] = {name: [] for name in methods}
        explanations: dict[str, list[Any]] = {}
        for name in runs:
            method: Any = name.removesuffix("-random")
            variant = replace(settings, method=method, random_words=name != method, controls=False)
            variant = variant if method == "mcbm" else replace(variant, grounding="off")
            for seed in range(seeds):
                progress.say(f"Fitting {name}, seed {seed}.")
                run = Folder(out / name / f"seed-{seed}")
                with run.writing():
                    fit(prepared, variant, run, warnings, out, seed)
                figures, shown = _examine(run, prepared.features, variant, Stages(out))
                runs[name].append(figures)
                explanations.setdefault(name, shown)
        result = {
            "seeds": seeds,
            "methods": {name: comparison.summarise(results) for name, results in runs.items()},
        }
        write_text(folder.marker, marker_text({"grounding": settings.grounding}))
        write_text(out / "comparison.json", json.dumps(result, indent=2) + "\n")
        write_text(out / "comparison.md", comparison.markdown(result))
        write_text(out / "comparison.tex", comparison.latex(result))
        comparison_figures.save_curves(result, out / "accuracy-by-ncc.png")
        dataset = prepared.features.dataset
        for number, row in enumerate(_shown_rows(dataset)):
            comparison_figures.save_side_by_side(
                dataset.photos.open(row),
                dataset.classes[dataset.labels[row]],
                {name: shown[number] for name, shown in explanations.items()},
                out / f"explanations-{number + 1}.png",
            )
    return result


def _shown_rows(dataset: Dataset) -> range:
    rows = range(len(dataset.labels))[dataset.test]
    return rows[:: max(1, len(rows) // _SHOWN_PHOTOS)][:_SHOWN_PHOTOS]


def _examine(
    run: Folder, features: FeatureSet, settings: Settings, cached: Stages
) -> tuple[dict[str, Any], list[Any]]:
    """Add figure 2's and table 7's levels to a run's metrics, and explain a few photos."""
    saved, dataset = read_saved(run), features.dataset
    fitted, parts = read_fitted(run, saved), saved.parts
    if (ids := fitted.features) != features.ids:
        vectors = ids.read(dataset.photos)
        assert vectors is not None
        features = replace(features, vectors=vectors, ids=ids, regions=fitted.draft.regions)
    values = concept_values(parts.layer, features.test)
    keep = kept_rows(dataset.n_train, fitted.replicate)

    def scores(measure: Any, levels: Sequence[float]) -> dict[str, Level]:
        head_settings = replace(settings.head, measure=measure)
        heads = learn_heads(
            HeadTask(features.seen, parts.layer, head_settings, keep), levels, cached
        )
        return metrics.by_level(heads, values, dataset.labels[dataset.test])

    by_nec = scores("nec", LEVELS)
    by_ncc = scores("ncc", _LOW_LEVELS) | saved.metrics.by_ncc
    figures = replace(saved.metrics, by_ncc=by_ncc).plain() | {
        "by_nec": {level: asdict(figures) for level, figures in by_nec.items()},
        "nec_avg": metrics.over_levels(by_nec),
    }
    layer = ConceptLayer(parts.layer)
    explainer = explainer_of(parts)
    shown = (layer(features.vectors[row, None])[0].numpy() for row in _shown_rows(dataset))
    return figures, [explainer.explain({"concepts": values}) for values in shown]
