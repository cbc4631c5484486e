"""A finished run: look inside it, correct it, evaluate it and ship it."""

import shutil
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import asdict, replace
from functools import cache
from pathlib import Path
from typing import Any, Literal

from torch import nn

from mcbm import progress
from mcbm.annotators.table import TableAnnotator
from mcbm.api import load
from mcbm.backbones.devices import pick_device
from mcbm.backbones.loading import check_backbone, open_backbone
from mcbm.backbones.preprocess import Preprocess
from mcbm.concepts import sheet as sheets
from mcbm.concepts.concept_set import Quality
from mcbm.concepts.corrections import corrected, corrections_for
from mcbm.config import Compute
from mcbm.data.photos import check_photos
from mcbm.data.text import tidy
from mcbm.editing.edits import Edit
from mcbm.editing.taught import lesson_state
from mcbm.errors import McbmError
from mcbm.evaluation.check import PeoplesLabels, check, check_decisions
from mcbm.features.extract import Extractor
from mcbm.features.feature_set import FeatureSet
from mcbm.model.heads import concept_values
from mcbm.model.model import gather
from mcbm.report.content import ReportContent
from mcbm.report.page import render_page
from mcbm.store import records
from mcbm.store.files import atomic, write_text
from mcbm.store.lessons import read_lessons
from mcbm.store.run import PEOPLE_FILE, Folder
from mcbm.store.stages import Stages
from mcbm.workflows import inspect as inspection
from mcbm.workflows import names as naming
from mcbm.workflows.add import EXAMPLES
from mcbm.workflows.edit import Editor, with_lessons
from mcbm.workflows.evaluate import evaluate
from mcbm.workflows.findings import current_findings, read_findings
from mcbm.workflows.finish import finish, report_content
from mcbm.workflows.saved import Fitted, Saved, publish, read_fitted, read_saved

Change = dict[str, dict[str, Any]]
"""The metrics "before" and "after" an edit. Inside a batch it is empty."""
Paths = str | Path | Iterable[str | Path]


class Run:
    """Every edit refits the heads at the same NCC, and survives a later `fit` of this run.

    `backbone` is needed only as in `mcbm.load`, and only where photos must be embedded.
    """

    def __init__(
        self, path: str | Path, *, backbone: nn.Module | str | None = None, device: str = "auto"
    ) -> None:
        self._folder, self._own, self._device = Folder(path), backbone, device
        self._folder.check()
        self._batch: Editor | None = None
        self._change: Change = {}
        self._removed: list[str] = []
        """The ids of the shortcuts that the open batch has removed."""
        self._loaded: dict[str, tuple[Fitted, FeatureSet]] = {}

    def concepts(self) -> list[dict[str, Any]]:
        """Return each concept's name, the evidence for it, and the classes that use it."""
        return naming.list_concepts(self._folder)

    def regions(self) -> list[dict[str, Any]]:
        """Return each region's id, its name or None, and the concepts that read it."""
        return naming.list_regions(self._folder)

    @contextmanager
    def batch(self) -> Iterator[None]:
        """Make many edits, and refit once at the end. An error keeps the edits before it."""
        with self._editing():
            yield

    def ask(self, name: str, count: int = 15) -> list[Path]:
        """Return the training photos whose answers would teach this concept most. It may be new."""
        editor = self._editor()
        return [Path(editor.fitted.dataset.photos.paths[r]) for r in editor.ask(tidy(name), count)]

    def teach(
        self, name: str, present: Paths = (), absent: Paths = (), *, unknown: Paths = ()
    ) -> dict[str, Any]:
        """Create or correct a concept from answers about training photos; return its quality.

        A later answer replaces an earlier one. `unknown` photos are not asked about again.
        """
        given = {True: present, False: absent, None: unknown}
        photos = {answer: _paths(own) for answer, own in given.items()}
        with self._editing() as editor:
            editor.teach(tidy(name), photos)
            k, taught = lesson_state(editor.concepts, tidy(name))
            concept = None if k is None else editor.concepts.concepts[k]
        quality = asdict(taught.quality or Quality(0, 0, 0, None, None, False))
        region = None if concept is None or concept.region is None else concept.region + 1
        standing = {"region": region, "named": concept is not None and concept.named}
        return {"name": taught.name, **quality, **standing, **self._change}

    def answers(self, out: str | Path) -> Path:
        """Write all taught answers as a CSV table that `annotator="table:FILE"` reads."""
        saved, out = read_saved(self._folder), Path(out)
        if out.suffix.lower() != ".csv":
            raise McbmError(f"The answers are written as CSV, so {out.name} must end in .csv.")
        answers = saved.answers
        if self._batch or with_lessons(self._folder, saved.edits) != saved.edits:
            answers = {own.name: own.answers for own in self._editor().concepts.taught.values()}
        if not answers:
            raise McbmError(f"Nothing has been taught in {self._folder.path}.")
        listed = read_fitted(self._folder, saved).dataset.photos
        paths = {
            d: path for own in read_lessons(self._folder.path) for d, path in own.paths.items()
        }
        sheets.write_answers(
            out, answers, paths | dict(zip(listed.digests, listed.paths, strict=True))
        )
        return out

    def rule(self, concept: str, label: str, rule: str) -> Change:
        """Let a concept count only "for" a class, only "against" it, or "never"; or "free" it."""
        return self._edit(Edit("rule", [concept], rule=(label, rule)))

    def name_region(self, region: int, name: str) -> Change:
        """Name a region, by its id. The concepts that are named after it follow."""
        return self._edit(Edit("name-region", new=tidy(name), region=region - 1))

    def check(self, table: str | Path) -> dict[str, Any]:
        """Score the concepts, and the reasons that the model gives, against people's labels.

        A match by name becomes the concept's evidence.
        """
        with self._editing() as editor:
            dataset, found = editor.fitted.dataset, editor.concepts
            read = TableAnnotator(Path(table).expanduser(), dataset)
            people = PeoplesLabels(read.concepts, dataset.photos.digests, read.labels)
            values = concept_values(found.layer, editor.features.vectors)
            records.save(self._folder.path / PEOPLE_FILE, people)
            result = check(found.concepts, values, dataset, people)
        saved = read_saved(self._folder)
        labelled = corrected(dataset, saved.corrections)
        return result | check_decisions(saved.parts, editor.features.vectors, *labelled, people)

    def rename(self, old: str, new: str) -> Change:
        if not self._batch and (change := naming.rename(self._folder, old, new)):
            self._change = change
            return change
        return self._edit(Edit("rename", [old], tidy(new)))

    def drop(self, *names: str, erase: bool = False) -> Change:
        """Remove concepts. With `erase`, also take what they measure out of all the others."""
        return self._edit(Edit("drop", _at_least_one(names), erase=erase))

    def merge(self, *names: str, name: str | None = None) -> Change:
        """Replace concepts by their average, under the first one's name unless given another."""
        return self._edit(Edit("merge", _at_least_one(names), name and tidy(name)))

    def add(self, phrase: str, examples: Paths = ()) -> Change:
        """Add a concept, learned from its phrase or, if there are any, from example photos."""
        stored = set()
        for path, digest in check_photos(_paths(examples)).items():
            with atomic(self._folder.path / EXAMPLES / digest) as partial:
                shutil.copyfile(path, partial)
            stored.add(digest)
        return self._edit(Edit("add", new=tidy(phrase), examples=sorted(stored)))

    def inspect(self, metadata: str | Path | None = None) -> dict[str, Any]:
        """Search for shortcuts, failing slices, doubtful labels and near duplicates.

        `metadata` is a table with a row per photo, whose columns also make slices.
        """
        self._outside_batch("inspect")
        with self._folder.writing():
            saved, table = read_saved(self._folder), metadata and Path(metadata).expanduser()
            inspection.inspect(self._folder, saved, *self._features(saved), table or None)
            self._write_report(saved)
            return self.findings() or {}

    def findings(self, *, pictures: bool = False) -> dict[str, Any] | None:
        """Return what the last inspection of these photos found, if there was one."""
        saved = read_saved(self._folder)
        dataset = read_fitted(self._folder, saved).dataset
        return current_findings(self._folder, saved, dataset, pictures)

    def remove_shortcuts(self, *ids: str) -> dict[str, Any]:
        """Make the model indifferent to shortcuts; return also their effects before and after."""
        if not self._batch and self.findings() is None:
            self.inspect()
        with self._editing() as editor:
            found = read_findings(self._folder, editor.fitted.dataset)
            for shortcut in inspection.chosen(found, ids):
                editor.apply(Edit("remove", pattern=shortcut.candidate.pattern))
                self._removed.append(shortcut.id)
        return self._change

    def relabel(self, classes: Mapping[Any, str]) -> Change:
        """Give photos, by their paths, their true classes. No file is changed."""
        return self._correct("relabel", {Path(path): tidy(c) for path, c in classes.items()})

    def exclude(self, *photos: Paths) -> Change:
        """Leave photos out of the heads and the metrics. No file is changed."""
        return self._correct("exclude", {path: None for own in photos for path in _paths(own)})

    def undo(self) -> Change:
        """Take back the last edit."""
        with self._editing() as editor:
            editor.undo()
        return self._change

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
        with nullcontext() if self._batch else self._folder.writing():
            self._write_report(read_saved(self._folder))
        return self._folder.path / "report.html"

    def figure(self, kind: str, path: str | Path, *, names: Sequence[str] = ()) -> None:
        """Save a figure of the report as PNG, SVG or PDF.

        `kind` is accuracy, density, pruning, sankey, confusion or concepts. `names` chooses the
        classes of sankey and confusion, or the concepts.
        """
        from mcbm.report.figures import save_figure

        saved = read_saved(self._folder)
        save_figure(kind, path, self._content(saved), names, self._steps(saved))

    def sheet(self, out: str | Path, *, samples: int = 50, questions: int | None = None) -> Path:
        """Write the photos chosen for each concept, and a table to fill in; return its path.

        With a budget of `questions`, the most used concepts get the photos that `ask` chooses.
        """
        saved = read_saved(self._folder)
        fitted, features = self._features(saved)
        if questions is not None:
            editor, counts = self._editor(), sheets.shared_out(saved.parts, questions)
            asked = {name: editor.ask(name, count) for name, count in counts.items()}
        elif (found := fitted.draft.discovery) is None:
            raise McbmError("A sheet is chosen by SAE latents, so it needs a run of --method mcbm.")
        else:
            concepts = [concept for concept in saved.parts.concepts if concept.latents]
            asked = sheets.by_latents(concepts, found.sae, features, samples)
        return sheets.write_sheet(Path(out), asked, fitted.dataset.photos)

    def export_onnx(
        self, path: str | Path, *, maps: bool = False, unfamiliar: bool = False
    ) -> float:
        """Write the model as ONNX; return the largest difference from PyTorch that was found.

        With `maps`, a grounded model gets a third output: what each cell adds to each concept.
        With `unfamiliar`, a last output flags photos that are unlike the training photos.
        """
        from mcbm.model.export import export_onnx

        model = load(self._folder.path, backbone=self._own)
        return export_onnx(model, Path(path), maps, unfamiliar)

    def _edit(self, edit: Edit) -> Change:
        with self._editing() as editor:
            editor.apply(edit)
        return self._change

    def _correct(
        self, action: Literal["relabel", "exclude"], given: dict[Path, str | None]
    ) -> Change:
        if not given:
            raise McbmError("Name at least one photo.")
        with self._editing() as editor:
            editor.apply(Edit(action, photos=corrections_for(editor.fitted.dataset, given)))
        return self._change

    def _outside_batch(self, action: str) -> None:
        if self._batch:
            raise McbmError(f"`{action}` needs the refitted model, so call it after the batch.")

    def _write_report(self, saved: Saved) -> None:
        write_text(self._folder.path / "report.html", self._page(saved, self._content(saved)))

    def _editor(self) -> Editor:
        if self._batch:
            return self._batch
        saved = read_saved(self._folder)
        return Editor(self._folder, *self._features(saved), Stages(self._folder.path), saved.edits)

    @contextmanager
    def _editing(self) -> Iterator[Editor]:
        """Lock the run, and publish at the end whatever was changed, also after an error."""
        self._change = {}
        if self._batch:
            yield self._batch
            return
        with self._folder.writing():
            before = read_saved(self._folder)
            with progress.collect_warnings(known=before.metrics["warnings"]):
                editor = self._batch = self._editor()
                try:
                    yield editor
                except Exception:
                    if editor.edits != before.edits:
                        self._publish(editor, before)
                    raise
                else:
                    self._publish(editor, before)
                finally:
                    self._batch, self._removed = None, []

    def _publish(self, editor: Editor, before: Saved) -> None:
        (after, content), run, effects = finish(editor), self._folder, dict[str, Any]()
        after = after.following(before)
        content = replace(content, accuracies=after.history)
        if removed := self._removed:
            repeated = inspection.repeat_experiments(run, before, after, editor.features, removed)
            found = current_findings(run, after, editor.fitted.dataset, pictures=True)
            content, effects = replace(content, findings=found), {"shortcuts": repeated}
        publish(
            run, after, editor.fitted, self._page(after, content), after.fitted == before.fitted
        )
        self._change = {"before": before.metrics, "after": after.metrics, **effects}

    def _extractor(self, saved: Saved, fitted: Fitted) -> Extractor:
        backbone = open_backbone(self._folder.path / saved.backbone, self._own)
        compute = Compute(device=self._device, precision=fitted.settings["precision"])
        return Extractor(backbone.to(pick_device(self._device)), compute, "the backbone").follow(
            fitted.features
        )

    def _features(self, saved: Saved) -> tuple[Fitted, FeatureSet]:
        if saved.fitted not in self._loaded:
            fitted = read_fitted(self._folder, saved)
            extractor, ids = cache(lambda: self._extractor(saved, fitted)), fitted.features
            regions, device = fitted.draft.regions, pick_device(self._device)
            if (vectors := ids.read(fitted.dataset.photos)) is None:
                features = FeatureSet.of(extractor(), fitted.dataset, ids.border).with_regions(
                    regions
                )
            else:
                features = FeatureSet(fitted.dataset, vectors, ids, device, extractor, regions)
            self._loaded = {saved.fitted: (fitted, features)}
        return self._loaded[saved.fitted]

    def _content(self, saved: Saved) -> ReportContent:
        return report_content(
            saved, *self._features(saved), Stages(self._folder.path), self._folder
        )

    def _steps(self, saved: Saved) -> Preprocess:
        return check_backbone(self._folder.path / saved.backbone).spec.preprocess

    def _page(self, saved: Saved, content: ReportContent) -> str:
        return render_page(content, self._steps(saved), self._folder.path)


def _paths(photos: Paths) -> list[Path]:
    return [Path(str(photo)) for photo in gather(photos)]


def _at_least_one(names: Sequence[str]) -> list[str]:
    if not names:
        raise McbmError("Name at least one concept.")
    return list(names)
