"""A finished run: look inside it, correct it, evaluate it and ship it."""

import shutil
from collections.abc import Iterable, Sequence
from functools import cache
from pathlib import Path
from typing import Any

from torch import nn

from mcbm import progress
from mcbm.backbones.backbone import Backbone
from mcbm.backbones.devices import pick_device
from mcbm.backbones.extract import Extractor
from mcbm.backbones.loading import check_backbone, open_backbone
from mcbm.backbones.preprocess import Preprocess
from mcbm.bottleneck.heads import concept_values
from mcbm.bottleneck.model import gather
from mcbm.concepts.editing import Edit
from mcbm.config import Compute
from mcbm.data.photos import check_photos
from mcbm.data.text import tidy
from mcbm.errors import McbmError
from mcbm.pipeline import evaluating
from mcbm.pipeline.adding import EXAMPLES, Adder
from mcbm.pipeline.finishing import Finisher
from mcbm.pipeline.saved import Fitted, Saved, load, publish, read_saved
from mcbm.report.material import Material, describe_concepts
from mcbm.report.page import render_page
from mcbm.store import records
from mcbm.store.files import atomic, write_text
from mcbm.store.run import Folder

Change = dict[str, dict[str, Any]]
"""The metrics "before" and "after" an edit."""


class Run:
    """Every edit refits the heads at the same NCC, and survives a later `fit` of this run.

    `backbone` is needed only as in `mcbm.load`, and only where photos must be embedded.
    """

    def __init__(
        self, path: str | Path, *, backbone: nn.Module | str | None = None, device: str = "auto"
    ) -> None:
        self._folder, self._own, self._device = Folder(path), backbone, device
        self._folder.check()

    def concepts(self) -> list[dict[str, Any]]:
        """Return each concept's name, the evidence for it, and the classes that use it."""
        saved = read_saved(self._folder)
        return describe_concepts(saved.parts, saved.aucs)

    def rename(self, old: str, new: str) -> Change:
        return self._edit(Edit("rename", [old], tidy(new)))

    def drop(self, *names: str, erase: bool = False) -> Change:
        """Remove concepts. With `erase`, also take what they measure out of all the others."""
        return self._edit(Edit("drop", _at_least_one(names), erase=erase))

    def merge(self, *names: str, name: str | None = None) -> Change:
        """Replace concepts by their average, under the first one's name unless given another."""
        return self._edit(Edit("merge", _at_least_one(names), name and tidy(name)))

    def add(self, phrase: str, examples: str | Path | Iterable[str | Path] = ()) -> Change:
        """Add a concept, learned from its phrase or, if there are any, from example photos."""
        stored = set()
        for path, digest in check_photos([Path(str(p)) for p in gather(examples)]).items():
            with atomic(self._folder.path / EXAMPLES / digest) as partial:
                shutil.copyfile(path, partial)
            stored.add(digest)
        return self._edit(Edit("add", new=tidy(phrase), examples=sorted(stored)))

    def undo(self) -> Change:
        """Take back the last edit."""
        return self._edit(None)

    def evaluate(self, data: str | Path | None = None, **settings: Any) -> dict[str, Any]:
        """Return the metrics on the run's own test split, or on other labelled photos.

        `settings` say how to read them, as in `fit`: images, columns and skip_unreadable.
        """
        saved = read_saved(self._folder)
        if data is None:
            return saved.metrics
        backbone = self._backbone(saved)
        return evaluating.evaluate(
            saved, self._fitted(saved), backbone, data, settings, self._device
        )

    def report(self) -> Path:
        """Write report.html again, and return its path."""
        with self._folder.writing():
            saved = read_saved(self._folder)
            write_text(self._folder.path / "report.html", self._page(saved, self._material(saved)))
        return self._folder.path / "report.html"

    def figure(self, kind: str, path: str | Path, *, names: Sequence[str] = ()) -> None:
        """Save a figure of the report as PNG, SVG or PDF.

        `kind` is accuracy, density, pruning, sankey, confusion or concepts. `names` chooses the
        classes of sankey and confusion, or the concepts.
        """
        from mcbm.report.figures import save_figure

        saved = read_saved(self._folder)
        save_figure(kind, path, self._material(saved), names, self._steps(saved))

    def sheet(self, out: str | Path, *, samples: int = 50) -> Path:
        """Write the photos chosen for each concept, and a table to fill in; return its path."""
        from mcbm.concepts.sheet import write_sheet

        saved = read_saved(self._folder)
        finisher = self._finisher(saved)
        found = finisher.fitted.draft.discovery
        if found is None:
            raise McbmError("A sheet is chosen by SAE latents, so it needs a run of --method mcbm.")
        concepts = [concept for concept in saved.parts.concepts if concept.latents]
        return write_sheet(
            Path(out), concepts, found.sae, finisher.features, finisher.dataset, samples
        )

    def export_onnx(self, path: str | Path) -> float:
        """Write the model as ONNX; return the largest difference from PyTorch that was found."""
        from mcbm.bottleneck.export import export_onnx

        return export_onnx(load(self._folder.path, backbone=self._own), Path(path))

    def _edit(self, edit: Edit | None) -> Change:
        with self._folder.writing():
            before = read_saved(self._folder)
            if edit is None and not before.edits:
                raise McbmError(f"{self._folder.path} has no edit to undo.")
            finisher = self._finisher(before)
            kept = before.edits if edit else before.edits[:-1]
            with progress.collect_warnings(known=before.metrics["warnings"]):
                after, material = finisher.finish(kept, edit)
            publish(self._folder, after, finisher.fitted, self._page(after, material))
        return {"before": before.metrics, "after": after.metrics}

    def _fitted(self, saved: Saved) -> Fitted:
        return records.load(self._folder.path / saved.fitted, Fitted)

    def _backbone(self, saved: Saved) -> Backbone:
        return open_backbone(self._folder.path / saved.backbone, self._own).to(
            pick_device(self._device)
        )

    def _finisher(self, saved: Saved) -> Finisher:
        fitted, backbone = self._fitted(saved), cache(lambda: self._backbone(saved))
        features = fitted.features.read(fitted.dataset.photos)
        if features is None:
            compute = Compute(device=self._device, precision=fitted.settings["precision"])
            extract = Extractor(backbone(), compute, "the backbone")
            features = extract(fitted.dataset.photos, exact_from=fitted.features.border)
        adder = Adder(self._folder, fitted, features, backbone, self._device)
        return Finisher(self._folder, fitted, features, adder, self._device)

    def _material(self, saved: Saved) -> Material:
        finisher = self._finisher(saved)
        values = concept_values(saved.parts.layer, finisher.features[finisher.dataset.test])
        return finisher.material(saved, finisher.fitted.draft, values)

    def _steps(self, saved: Saved) -> Preprocess:
        return check_backbone(self._folder.path / saved.backbone).spec.preprocess

    def _page(self, saved: Saved, material: Material) -> str:
        return render_page(material, self._steps(saved), self._folder.path)


def _at_least_one(names: Sequence[str]) -> list[str]:
    if not names:
        raise McbmError("Name at least one concept.")
    return list(names)
