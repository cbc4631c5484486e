"""A finished run: look inside it, correct it, evaluate it and ship it."""

import shutil
from collections.abc import Iterable, Sequence
from functools import cache
from pathlib import Path
from typing import Any

from torch import nn

from mcbm import progress
from mcbm.api import load
from mcbm.backbones.devices import pick_device
from mcbm.backbones.loading import check_backbone, open_backbone
from mcbm.backbones.preprocess import Preprocess
from mcbm.concepts.editing import Edit
from mcbm.config import Compute
from mcbm.data.photos import check_photos
from mcbm.data.text import tidy
from mcbm.errors import McbmError
from mcbm.features.extract import Extractor
from mcbm.features.feature_set import FeatureSet
from mcbm.model.model import gather
from mcbm.report.content import ReportContent, describe_concepts
from mcbm.report.page import render_page
from mcbm.store.files import atomic, write_text
from mcbm.store.run import Folder
from mcbm.store.stages import Stages
from mcbm.workflows.add import EXAMPLES
from mcbm.workflows.evaluate import evaluate
from mcbm.workflows.finish import finish, report_content
from mcbm.workflows.saved import Fitted, Saved, publish, read_fitted, read_saved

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
        fitted = read_fitted(self._folder, saved)
        return evaluate(saved, fitted, self._extractor(saved, fitted), data, settings)

    def report(self) -> Path:
        """Write report.html again, and return its path."""
        with self._folder.writing():
            saved = read_saved(self._folder)
            write_text(self._folder.path / "report.html", self._page(saved, self._content(saved)))
        return self._folder.path / "report.html"

    def figure(self, kind: str, path: str | Path, *, names: Sequence[str] = ()) -> None:
        """Save a figure of the report as PNG, SVG or PDF.

        `kind` is accuracy, density, pruning, sankey, confusion or concepts. `names` chooses the
        classes of sankey and confusion, or the concepts.
        """
        from mcbm.report.figures import save_figure

        saved = read_saved(self._folder)
        save_figure(kind, path, self._content(saved), names, self._steps(saved))

    def sheet(self, out: str | Path, *, samples: int = 50) -> Path:
        """Write the photos chosen for each concept, and a table to fill in; return its path."""
        from mcbm.concepts.sheet import write_sheet

        saved = read_saved(self._folder)
        fitted = read_fitted(self._folder, saved)
        found = fitted.draft.discovery
        if found is None:
            raise McbmError("A sheet is chosen by SAE latents, so it needs a run of --method mcbm.")
        concepts = [concept for concept in saved.parts.concepts if concept.latents]
        vectors = self._features(saved, fitted).pooled
        return write_sheet(Path(out), concepts, found.sae, vectors, fitted.dataset, samples)

    def export_onnx(self, path: str | Path, *, maps: bool = False) -> float:
        """Write the model as ONNX; return the largest difference from PyTorch that was found.

        With `maps`, a grounded model gets a third output: what each cell adds to each concept.
        """
        from mcbm.model.export import export_onnx

        return export_onnx(load(self._folder.path, backbone=self._own), Path(path), maps)

    def _edit(self, edit: Edit | None) -> Change:
        with self._folder.writing():
            before = read_saved(self._folder)
            if edit is None and not before.edits:
                raise McbmError(f"{self._folder.path} has no edit to undo.")
            fitted, cached = read_fitted(self._folder, before), Stages(self._folder.path)
            features, kept = self._features(before, fitted), before.edits[: None if edit else -1]
            with progress.collect_warnings(known=before.metrics["warnings"]):
                after, content = finish(self._folder, fitted, features, cached, kept, edit)
            publish(self._folder, after, fitted, self._page(after, content))
        return {"before": before.metrics, "after": after.metrics}

    def _extractor(self, saved: Saved, fitted: Fitted) -> Extractor:
        backbone = open_backbone(self._folder.path / saved.backbone, self._own)
        compute = Compute(device=self._device, precision=fitted.settings["precision"])
        return Extractor(backbone.to(pick_device(self._device)), compute, "the backbone")

    def _features(self, saved: Saved, fitted: Fitted) -> FeatureSet:
        extractor, ids = cache(lambda: self._extractor(saved, fitted)), fitted.features
        regions = fitted.draft.regions
        if (vectors := ids.read(fitted.dataset.photos)) is None:
            return FeatureSet.of(extractor(), fitted.dataset, ids.border).with_regions(regions)
        return FeatureSet(
            fitted.dataset, vectors, ids, pick_device(self._device), extractor, regions
        )

    def _content(self, saved: Saved) -> ReportContent:
        fitted = read_fitted(self._folder, saved)
        return report_content(saved, fitted, self._features(saved, fitted), fitted.draft)

    def _steps(self, saved: Saved) -> Preprocess:
        return check_backbone(self._folder.path / saved.backbone).spec.preprocess

    def _page(self, saved: Saved, content: ReportContent) -> str:
        return render_page(content, self._steps(saved), self._folder.path)


def _at_least_one(names: Sequence[str]) -> list[str]:
    if not names:
        raise McbmError("Name at least one concept.")
    return list(names)
