"""From a draft to a finished model: the edits, the sparse heads and the metrics."""

from collections.abc import Callable, Sequence
from dataclasses import asdict
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from mcbm import maths, options, progress
from mcbm.backbones.devices import pick_device
from mcbm.bottleneck.heads import LevelHead, concept_values, fit_heads
from mcbm.bottleneck.layer import Layer, patterns
from mcbm.bottleneck.parts import Bottleneck
from mcbm.concepts.draft import Draft
from mcbm.concepts.editing import Edit, apply_edit
from mcbm.config import LEVELS, Settings
from mcbm.data.dataset import Dataset
from mcbm.errors import McbmError
from mcbm.evaluation import metrics
from mcbm.evaluation.cautions import cautions
from mcbm.pipeline.saved import Fitted, Saved, fitted_name
from mcbm.pipeline.workspace import kept_rows, seen_key
from mcbm.report.material import Material
from mcbm.store.run import Folder


class Heads:
    """Fits the heads of any layer over one data set's features, and stores them as stages."""

    def __init__(
        self,
        folder: Folder,
        settings: Settings,
        dataset: Dataset,
        features: Tensor,
        encoder: str,
        replicate: int | None,
    ) -> None:
        self.folder, self.settings, self.dataset, self.features = (
            folder,
            settings,
            dataset,
            features,
        )
        self._inputs = (seen_key(encoder, dataset), settings.head, settings.layer_passes, replicate)
        self._keep = kept_rows(dataset.n_train, replicate)

    def __call__(self, layer: Layer, levels: Sequence[float]) -> list[LevelHead]:
        dataset, settings = self.dataset, self.settings

        def compute() -> list[LevelHead]:
            heads = fit_heads(
                concept_values(layer, self.features[dataset.seen]),
                dataset.labels[dataset.seen],
                dataset.n_train,
                levels,
                settings.head,
                pick_device(settings.device),
                self._keep,
            )
            return list(
                progress.track(heads, "Fitting sparse heads", len(levels) * (len(levels) > 1))
            )

        inputs = (self._inputs, layer.weight, layer.bias, [float(level) for level in levels])
        return self.folder.stage("heads", inputs, list[LevelHead], compute)


class Finisher:
    def __init__(
        self,
        folder: Folder,
        fitted: Fitted,
        features: Tensor,
        learn: Callable[[Edit], Draft],
        device: str,
    ) -> None:
        self.fitted, self.features, self.learn = fitted, features, learn
        self.dataset = fitted.dataset
        self.settings = options.resolve(Settings, fitted.settings | {"device": device})
        self.heads = Heads(
            folder, self.settings, self.dataset, features, fitted.features.first, fitted.replicate
        )

    def edited(self, edits: Sequence[Edit], new: Edit | None = None) -> Draft:
        """Replay the edits. One that no longer applies is skipped, but kept for another fit."""
        draft = self.fitted.draft
        for edit in edits:
            try:
                draft = apply_edit(draft, edit, self.dataset, self.features, self.learn)
            except McbmError as error:
                progress.warn(f"The edit `{edit}` is not applied to this fit. {error}")
        return (
            draft
            if new is None
            else apply_edit(draft, new, self.dataset, self.features, self.learn)
        )

    def finish(self, edits: Sequence[Edit], new: Edit | None = None) -> tuple[Saved, Material]:
        fitted, dataset, level = self.fitted, self.dataset, self.settings.ncc
        with progress.collect_warnings() as warnings:
            draft = self.edited(edits, new)
            heads = self.heads(draft.layer, LEVELS)
            if level not in LEVELS:
                heads = sorted([*heads, *self.heads(draft.layer, [level])], key=lambda h: h.level)
            directions = patterns(draft.layer, self.features[dataset.train])
            parts = Bottleneck(
                dataset.classes, draft.concepts, draft.layer, heads, level, draft.lens, directions
            )
            values = concept_values(draft.layer, self.features[dataset.test])
            aucs = metrics.concept_aucs(parts, values, draft.held_out, dataset.test.start)
            truth, size = dataset.labels[dataset.test], fitted.facts["backbone_parameters"]
            figures = metrics.measure(parts, values, truth, fitted.black_box_test, aucs, size)
            figures |= fitted.facts | self._about(draft, figures)
            for caution in cautions(parts, figures):
                progress.warn(caution)
        edits = [*edits, *([new] if new else [])]
        figures |= {"edits": list(map(str, edits)), "warnings": [*fitted.warnings, *warnings]}
        saved = Saved(parts, fitted.backbone, fitted_name(fitted), edits, aucs, figures)
        return saved, self.material(saved, draft, values)

    def material(self, saved: Saved, draft: Draft, values: Tensor) -> Material:
        fitted = self.fitted
        return Material(
            saved.parts,
            draft,
            self.dataset,
            values,
            fitted.black_box_test,
            saved.aucs,
            saved.metrics,
            fitted.settings,
        )

    @cached_property
    def _measure(self) -> str:
        imbalanced = maths.is_imbalanced(self.dataset.labels[self.dataset.train])
        return "balanced_accuracy" if imbalanced else "accuracy"

    def _about(self, draft: Draft, figures: dict[str, Any]) -> dict[str, Any]:
        controls = {}
        for name, layer in draft.controls.items():
            (head,) = self.heads(layer, [self.settings.ncc])
            predicted = metrics.decide(
                head, concept_values(layer, self.features[self.dataset.test])
            )[1]
            control = metrics.accuracies(predicted, self.dataset.labels[self.dataset.test])
            earned = figures[self._measure] - control[self._measure]
            controls[name] = control | {
                "ncc": head.ncc,
                "concepts": len(layer.bias),
                "earned": earned,
            }
        found = draft.discovery
        sae = found and {
            "width": found.chosen.width,
            "penalty": found.chosen.penalty,
            "focus": found.chosen.focus,
            **asdict(found.chosen.quality),
            "dead": int(torch.sum(found.counts == 0)),
            "kept": len(found.sae.bias),
            "pruned": asdict(found.pruned),
        }
        return {
            "main_measure": self._measure,
            "labelled_by": draft.labelled_by,
            "controls": controls,
            "sae": sae,
            "unanswered": draft.unanswered,
        }
