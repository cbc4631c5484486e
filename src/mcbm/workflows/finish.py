"""From a fit to a finished model: the edits, the sparse heads and the metrics."""

from collections.abc import Sequence
from dataclasses import asdict, replace
from functools import partial
from typing import Any

from mcbm import maths, options, progress
from mcbm.concepts.concept_set import ConceptSet
from mcbm.concepts.editing import Edit, apply_edit
from mcbm.concepts.evidence import class_shares
from mcbm.concepts.regions import training_sample
from mcbm.config import LEVELS, Settings
from mcbm.discovery.tuning import Discovery
from mcbm.errors import McbmError
from mcbm.evaluation import metrics
from mcbm.evaluation.cautions import cautions
from mcbm.features.feature_set import FeatureSet, kept_rows
from mcbm.model.bottleneck import Bottleneck
from mcbm.model.heads import LevelHead, concept_values, learn_heads
from mcbm.model.layer import Layer, patterns
from mcbm.report.content import ReportContent
from mcbm.store.run import Folder
from mcbm.store.stages import Stages
from mcbm.workflows.add import learn_added
from mcbm.workflows.saved import Fitted, Saved, fitted_name


def finish(
    run: Folder,
    fitted: Fitted,
    features: FeatureSet,
    cached: Stages,
    edits: Sequence[Edit],
    new: Edit | None = None,
) -> tuple[Saved, ReportContent]:
    """Replay the `edits`, apply the `new` one, fit the heads and measure the model."""
    dataset, settings = fitted.dataset, options.resolve(Settings, fitted.settings)
    keep, truth = kept_rows(dataset.n_train, fitted.replicate), dataset.labels[dataset.test]
    learn = partial(learn_added, run, fitted, features, settings, cached)

    def heads_for(layer: Layer, levels: Sequence[float]) -> list[LevelHead]:
        wanted = [float(level) for level in levels]
        return cached(learn_heads)(features.seen, layer, wanted, settings.head, keep)

    with progress.collect_warnings() as warnings:
        found = fitted.draft
        for edit in edits:
            try:
                found = apply_edit(found, edit, dataset, features.vectors, learn)
            except McbmError as error:  # It is kept, since it may apply to another fit.
                progress.warn(f"The edit `{edit}` is not applied to this fit. {error}")
        if new is not None:
            found, edits = apply_edit(found, new, dataset, features.vectors, learn), [*edits, new]

        heads = heads_for(found.layer, LEVELS)
        if settings.ncc not in LEVELS:
            heads = sorted([*heads, *heads_for(found.layer, [settings.ncc])], key=lambda h: h.level)
        rows = training_sample(dataset, max(maths.CHUNK, 8 * len(dataset.classes)))
        shares = class_shares(found.layer(features.vectors[rows]), dataset.labels[rows]).tolist()
        parts = Bottleneck(
            dataset.classes,
            [replace(c, class_share=s) for c, s in zip(found.concepts, shares, strict=True)],
            found.layer,
            heads,
            settings.ncc,
            found.lens,
            patterns(found.layer, features.train),
            found.regions,
            found.region_names,
        )

        values = concept_values(found.layer, features.test)
        aucs = metrics.concept_aucs(parts, values, found.held_out, dataset.test.start)
        size = fitted.facts["backbone_parameters"]
        figures = metrics.measure(parts, values, truth, fitted.black_box_test, aucs, size)
        imbalanced = maths.is_imbalanced(dataset.labels[dataset.train])
        main, controls = "balanced_accuracy" if imbalanced else "accuracy", {}
        for name, layer in found.controls.items():
            (head,) = heads_for(layer, [settings.ncc])
            predicted = metrics.decide(head, concept_values(layer, features.test))[1]
            control = metrics.accuracies(predicted, truth)
            earned = figures[main] - control[main]
            controls[name] = control | {
                "ncc": head.ncc,
                "concepts": len(layer.bias),
                "earned": earned,
            }
        figures |= fitted.facts | {
            "main_measure": main,
            "labelled_by": found.labelled_by,
            "controls": controls,
            "sae": found.discovery and _sae_figures(found.discovery),
            "unanswered": found.unanswered,
        }
        for caution in cautions(parts, figures):
            progress.warn(caution)
    figures |= {"edits": list(map(str, edits)), "warnings": [*fitted.warnings, *warnings]}
    saved = Saved(parts, fitted.backbone, fitted_name(fitted), list(edits), aucs, figures)
    return saved, report_content(saved, fitted, features, found)


def report_content(
    saved: Saved, fitted: Fitted, features: FeatureSet, concepts: ConceptSet
) -> ReportContent:
    return ReportContent(
        saved.parts,
        concepts,
        fitted.dataset,
        concept_values(saved.parts.layer, features.test),
        fitted.black_box_test,
        saved.aucs,
        saved.metrics,
        fitted.settings,
    )


def _sae_figures(found: Discovery) -> dict[str, Any]:
    return {
        "width": found.chosen.width,
        "penalty": found.chosen.penalty,
        "focus": found.chosen.focus,
        **asdict(found.chosen.quality),
        "dead": int((found.counts == 0).sum()),
        "kept": len(found.sae.bias),
        "pruned": asdict(found.pruned),
    }
