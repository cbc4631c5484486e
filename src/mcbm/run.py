"""A finished run: look inside it, correct it, evaluate it and ship it."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any, Literal

from torch import nn

from mcbm import options, progress
from mcbm.annotators import sheet as sheets
from mcbm.annotators.table import TableAnnotator
from mcbm.api import open_model
from mcbm.backbones.loading import check_backbone
from mcbm.backbones.preprocess import Preprocess
from mcbm.concepts.concept_set import ConceptSet, Quality
from mcbm.concepts.corrections import corrected, corrections_for, excluded_by
from mcbm.concepts.spots import Point
from mcbm.data.boxes import read_boxes
from mcbm.data.frames import Tabular, as_path
from mcbm.data.layouts import Data
from mcbm.editing.edits import (
    Add,
    Aim,
    Check,
    ConfirmName,
    Correct,
    Drop,
    Edit,
    Keep,
    Merge,
    NameRegion,
    Reject,
    Remove,
    Rename,
    Rule,
    Skip,
    Teach,
)
from mcbm.editing.lineup import Patch, gate_of
from mcbm.editing.log import Entry, Outcome, Reversal
from mcbm.editing.review import chance_of, evidence_of
from mcbm.editing.taught import lesson_state, lessons_by_name
from mcbm.errors import some
from mcbm.evaluation.check import PeoplesLabels, check, check_decisions
from mcbm.evaluation.drift import usual_photos
from mcbm.evaluation.pointing import boxes_by_row, pointing
from mcbm.features.feature_set import FeatureSet
from mcbm.model.concept import Ref, Review, find_concept
from mcbm.model.heads import concept_values
from mcbm.model.model import Images, gather
from mcbm.model.target import Target
from mcbm.report.content import ReportContent
from mcbm.report.notebook import Cards, run_table
from mcbm.report.page import render_page
from mcbm.runtime.errors import McbmError, brief
from mcbm.runtime.names import tidy
from mcbm.store import records
from mcbm.store.files import write_text
from mcbm.store.run import LEARNED, BusyError, Folder
from mcbm.store.stages import Stages
from mcbm.workflows import inspect as inspection
from mcbm.workflows import monitor as monitoring
from mcbm.workflows import names as naming
from mcbm.workflows import review as reviewing
from mcbm.workflows.add import keep_examples
from mcbm.workflows.against import Contender, compare_runs
from mcbm.workflows.batch import Batch, Change, made
from mcbm.workflows.edit import Editor
from mcbm.workflows.evaluate import evaluate, listed, own_test_split, write_disagreements
from mcbm.workflows.findings import current_findings, read_findings
from mcbm.workflows.groups import GROUPS_FILE, Groups, read_groups, results_of
from mcbm.workflows.levels import with_every_level
from mcbm.workflows.provenance import record_of
from mcbm.workflows.reporting import report_content
from mcbm.workflows.saved import (
    Fitted,
    Saved,
    open_extractor,
    open_log,
    read_features,
    read_fitted,
    read_saved,
)
from mcbm.workflows.table import rows_of_photos, write_table

Paths = str | Path | Iterable[str | Path]


class Run:
    """Every edit refits the heads at the same NCC, and survives a later `fit` of this run.

    An edit returns the metrics "before" and "after" it; inside a batch it returns nothing.
    `backbone` is needed only as in `mcbm.load`, and only where photos must be embedded.
    """

    def __init__(
        self, path: str | Path, *, backbone: nn.Module | str | None = None, device: str = "auto"
    ) -> None:
        self._folder, self._user_net, self._device = Folder(path), backbone, device
        self._folder.check()
        self._log = open_log(self._folder)
        self._batch: Batch | None = None
        self._change: Change = {}
        self._made: list[Entry] = []
        self._loaded: dict[str, tuple[Fitted, FeatureSet]] = {}

    def _repr_html_(self) -> str:
        return run_table(read_saved(self._folder).metrics.plain(), self.concepts())

    def concepts(self) -> list[dict[str, Any]]:
        """Return each concept's name, the evidence for it, and the classes that use it."""
        return naming.list_concepts(self._folder)

    def regions(self) -> list[dict[str, Any]]:
        """Return each region's id, its name or None, and the concepts that read it."""
        return naming.list_regions(self._folder)

    def table(self) -> list[dict[str, Any]]:
        """Return a row for each photo that is not excluded: its split, label and results."""
        fitted, features = self._corrected(saved := read_saved(self._folder))
        return list(rows_of_photos(saved.parts, fitted, features, fitted.black_box_test))

    @contextmanager
    def batch(self) -> Iterator[None]:
        """Make many edits, and refit once at the end. An error keeps the edits before it."""
        with self._editing() as batch:
            batch.keeps_answers = True
            yield

    def ask(self, name: str, count: int = 15) -> list[Path]:
        """Return the training photos whose answers would teach this concept most. It may be new."""
        editor = self._editor()
        rows = editor.ask(editor.teachable(tidy(name)), count)
        return [Path(editor.fitted.dataset.photos.paths[row]) for row in rows]

    def review(self, count: int = 12, out: str | Path | None = None) -> list[dict[str, Any]]:
        """Return the concepts with the largest shares of all reasons, each with its patches.

        Those run from weak to strong. A `box` is left, top, right and bottom, as fractions.
        `out` is a PNG file to write them to, a row for each concept.
        """
        fitted, features = self._corrected(saved := read_saved(self._folder))
        cards = reviewing.cards(saved.parts, features.seen, self._steps(saved), count)
        if out:
            reviewing.save_patches(Path(out), [c["patches"] for c in cards], fitted.dataset.photos)
        return Cards(cards, partial(reviewing.picture_of, fitted.dataset.photos))

    def lineup(self, concept: str, out: str | Path | None = None) -> list[dict[str, Any]]:
        """Return patches in mixed order, of which a person ticks those that show a name.

        `out` is a PNG file to write them to, numbered from 1.
        """
        editor = self._editor()
        dataset = editor.fitted.dataset
        patches = reviewing.describe_lineup(_lineup(editor, concept), dataset, editor.view)
        if out:
            reviewing.save_patches(Path(out), [patches[:7], patches[7:]], dataset.photos)
        return patches

    def confirm_name(self, concept: str, name: str, ticked: Iterable[str]) -> dict[str, Any]:
        """Check a name by the ids of the patches of its `lineup` that show it.

        Only a name that is "confirmed" is given. Concepts that get one name become one.
        """
        ticked = sorted({ticked} if isinstance(ticked, str) else set(map(str, ticked)))
        with self._editing() as batch:
            editor, found = batch.editor, list[Review]()

            def make() -> ConfirmName:
                ref, lineup = _ref(editor.concepts, concept), _lineup(editor, concept)
                edit = ConfirmName.of(ref, name, lineup, ticked, editor.features.ids.encoder)
                found.append(edit.tally(editor.concepts, editor))
                return edit

            batch.submit(("confirm-name", concept, name, ticked), make)
        tally = found[0] if found else _last_review(editor.concepts, name)
        verdict = {"confirmed": bool(evidence_of(tally).confirmed), "chance": chance_of(tally)}
        return verdict | asdict(tally) | self._change

    def reject(self, concept: str) -> Change:
        """Remove a look that is no real feature, with all concepts that would take it over.

        The result names them as "removed".
        """
        with self._editing() as batch:
            editor, before = batch.editor, batch.editor.concepts

            def make() -> Reject:
                shown = editor.showing(find_concept(before.concepts, concept))
                return Reject(_ref(before, concept), shown.look(), shown.share)

            batch.submit(("reject", concept), make)
            left = {concept.id for concept in editor.concepts.concepts}
        return {"removed": [c.name for c in before.concepts if c.id not in left]} | self._change

    def skip(self, concept: str) -> Change:
        """Note that you cannot tell what a concept shows, so that a review passes over it."""
        return self._edit(("skip", concept), lambda now: Skip(_ref(now, concept)))

    def teach(
        self,
        name: str,
        present: Paths = (),
        absent: Paths = (),
        *,
        unknown: Paths = (),
        points: Mapping[Any, Point] | None = None,
        boxes: Tabular = None,
    ) -> dict[str, Any]:
        """Create or correct a concept from answers about training photos; return its quality.

        A later answer replaces an earlier one. `unknown` photos are not asked about again. A
        photo in `points` is a yes with a place: x and y, as fractions of the upright photo.
        `boxes` is a file or a folder of boxes, whose middles serve as points.
        """
        given = {True: present, False: absent, None: unknown}
        photos = {answer: _paths(paths) for answer, paths in given.items()}
        places = {Path(path).absolute(): point for path, point in (points or {}).items()}
        with self._editing() as batch:
            if boxes is not None:
                drawn, editor = read_boxes(as_path(boxes)), batch.editor
                dataset = corrected(editor.fitted.dataset, editor.concepts.corrections)
                places = reviewing.points_from_boxes(drawn, name, photos[True], dataset) | places
            call = "teach", name, list(photos.values()), *map(str, places.items())
            batch.submit(call, lambda: batch.editor.lesson(tidy(name), photos, places))
            concept_set = batch.editor.concepts
            k, taught = lesson_state(concept_set, batch.editor.teachable(tidy(name)))
            concept = None if k is None else concept_set.concepts[k]
        quality = asdict(taught.quality or Quality())
        region = None if concept is None or concept.region is None else concept.region + 1
        standing = {"region": region, "named": concept is not None and concept.named}
        return {"name": taught.name, **quality, **standing, **self._change}

    def answers(self, out: str | Path) -> Path:
        """Write all taught answers as a CSV table that `annotator="table:FILE"` reads."""
        saved, out = read_saved(self._folder), Path(out)
        if out.suffix.lower() != ".csv":
            raise McbmError(f"The answers are written as CSV, so {out.name} must end in .csv.")
        steps = self._log.read().without_queue().steps
        answers, rounds, corrections = saved.answers, saved.rounds, saved.corrections
        if self._batch or steps != saved.edits:
            now = self._editor().concepts
            taught, corrections = lessons_by_name(now), now.corrections
            answers = {name: lesson.answers for name, lesson in taught.items()}
            rounds = {name: lesson.rounds for name, lesson in taught.items()}
        if not answers:
            raise McbmError(f"Nothing has been taught in {self._folder.path}.")
        listed = read_fitted(self._folder, saved).dataset.photos
        lessons = (step.edit for step in steps if isinstance(step.edit, Teach))
        paths = {digest: path for lesson in lessons for digest, path in lesson.paths.items()}
        paths |= zip(listed.digests, listed.paths, strict=True)
        sheets.write_answers(out, answers, rounds, paths, excluded_by(corrections))
        return out

    def rule(self, concept: str, label: str, rule: str) -> Change:
        """Let a concept count only "for" a class, only "against" it, or "never"; or "free" it."""
        return self._edit(
            ("rule", concept, label, rule), lambda now: Rule(_ref(now, concept), label, rule)
        )

    def name_region(self, region: int, name: str) -> Change:
        """Name a region by its id, or clear its name with "". Regions of one name count as one."""
        return self._edit(
            ("name-region", region, name), lambda now: NameRegion.of(now.regions, region, name)
        )

    def check(self, table: Tabular) -> dict[str, Any]:
        """Score the concepts, and the reasons that the model gives, against people's labels.

        This is an edit: a match by name becomes the concept's evidence.
        """
        with self._editing() as batch:
            editor, path = batch.editor, as_path(table)
            concept_set = editor.concepts
            dataset = corrected(editor.fitted.dataset, concept_set.corrections)
            read = TableAnnotator(path, dataset)
            people = PeoplesLabels(read.concepts, dataset.photos.digests, read.labels)
            values = concept_values(concept_set.layer, editor.features.vectors)
            result = check(concept_set.concepts, values, dataset, people)
            file = f"{LEARNED}/people-{records.key(people)}.safetensors"
            records.save(self._folder.path / file, people)
            batch.submit(("check", file), partial(Check, file, path.name))
        parts = read_saved(self._folder).parts
        return (
            result | check_decisions(parts, editor.features.vectors, dataset, people) | self._change
        )

    def rename(self, old: str, new: str) -> Change:
        return self._edit(("rename", old, new), lambda now: Rename(_ref(now, old), tidy(new)))

    def drop(self, *names: str, erase: bool = False) -> Change:
        """Remove concepts. With `erase`, also take what they measure out of all the others."""
        return self._edit(
            ("drop", names, erase), lambda now: Drop.of(now.concepts, _refs(now, names), erase)
        )

    def keep(self, *names: str) -> Change:
        """Remove all other concepts, and those that later fits find."""
        return self._edit(("keep", names), lambda now: Keep(_refs(now, names)))

    def merge(self, *names: str, name: str | None = None) -> Change:
        """Replace concepts by their average, under the first one's name unless given another."""
        new = name and tidy(name)
        return self._edit(("merge", names, new), lambda now: Merge(_refs(now, names), new))

    def add(self, phrase: str, examples: Paths = ()) -> Change:
        """Add a concept, learned from its phrase or, if there are any, from example photos.

        Examples that are test photos, or are excluded, are "left_out".
        """
        name, (files, left_out) = tidy(phrase), keep_examples(self._folder, _paths(examples))
        change = self._edit(
            ("add", name, files), lambda now: Add(Ref.by_name(name, now.concepts, now.ids), files)
        )
        return change | {"left_out": left_out} if change and files else change

    def inspect(self, metadata: Tabular = None) -> dict[str, Any]:
        """Search for shortcuts, failing slices, doubtful labels and near duplicates.

        `metadata` is a table with a row per photo, whose columns also make slices.
        """
        self._outside_batch("inspect")
        with self._folder.writing():
            saved, table = read_saved(self._folder), None if metadata is None else as_path(metadata)
            inspection.inspect(self._folder, saved, *self._features(saved), table)
            self._write_report(saved)
            return self.findings() or {}

    def findings(self, *, pictures: bool = False) -> dict[str, Any] | None:
        """Return what the last inspection of these photos found, if there was one."""
        saved = read_saved(self._folder)
        dataset = read_fitted(self._folder, saved).dataset
        return current_findings(self._folder, saved, dataset, pictures)

    def remove_shortcuts(self, *ids: str) -> Change:
        """Make the model indifferent to shortcuts; return also their effects before and after."""
        if not self._batch and self.findings() is None:
            self.inspect()
        with self._editing() as batch:
            findings = read_findings(self._folder, batch.editor.fitted.dataset)
            for shortcut in inspection.chosen(findings, ids):
                batch.submit(("remove", shortcut.id), partial(Remove, shortcut.candidate.mark))
        return self._change

    def relabel(self, classes: Mapping[Any, str]) -> Change:
        """Give photos, by their paths, their true classes. No file is changed."""
        return self._correct("relabel", {Path(path): tidy(c) for path, c in classes.items()})

    def exclude(self, *photos: Paths) -> Change:
        """Leave photos and their copies out of all that is learned or shown. No file is changed."""
        return self._correct("exclude", {path: None for paths in photos for path in _paths(paths)})

    def include(self, *photos: Paths) -> Change:
        """Take an exclusion back."""
        return self._correct("include", {path: None for paths in photos for path in _paths(paths)})

    def confirm(self, *photos: Paths) -> Change:
        """Mark photos' labels as right, so that they leave the list of doubtful ones."""
        with self._editing() as batch:
            now = corrected(batch.editor.fitted.dataset, batch.editor.concepts.corrections)
            given = corrections_for(now, {path: None for paths in photos for path in _paths(paths)})
            confirmed = [replace(photo, label=now.label_of[photo.digest]) for photo in given]
            batch.submit(edit := Correct(confirmed, "confirm"), lambda: edit)
        return self._change

    def undo(self) -> Change:
        """Take back the last edit. The result names it as its "edit"."""
        return self._reverse("undo")

    def redo(self) -> Change:
        """Make the last edit that was taken back again, if no new one has come since."""
        return self._reverse("redo")

    def target(
        self,
        recall: Mapping[str, float] | None = None,
        accuracy: float | None = None,
        *,
        clear: bool = False,
    ) -> Change:
        """Say what the model must achieve, in place of any earlier target.

        The decision moves until each class's `recall` holds. Then the closest calls become unsure,
        until the others reach the `accuracy`. Both are found again after every edit and fit.
        """
        target = options.resolve(Target, {"recall": recall or {}, "accuracy": accuracy})
        if bool(target) == clear:
            raise McbmError("Give a recall, an accuracy or both; or else clear the target.")
        return self._edit(("target", target), lambda _: Aim(target))

    def monitor(self, photos: Images, out: str | Path | None = None) -> dict[str, Any]:
        """Say whether new photos differ from those of the fit, and how. They need no labels.

        `out` is the page to write. By default that is monitor.html in the run.
        """
        page = Path(out).expanduser() if out else self._folder.path / "monitor.html"
        if page.suffix.lower() not in (".html", ".htm"):
            raise McbmError(f"The result is written as a page, so {page.name} must end in .html.")
        saved, given = read_saved(self._folder), gather(photos)
        model = open_model(self._folder, self._user_net, self._device, quick=True)
        usual = saved.usual or usual_photos(saved.parts, self._corrected(saved)[1])
        watched = monitoring.watch(model, given)
        result = monitoring.compared(
            saved.parts, usual, read_fitted(self._folder, saved).light, watched
        )
        write_text(page, monitoring.page_of(result, model, watched))
        return result | {"page": str(page)}

    def evaluate(
        self,
        data: Data = None,
        *,
        disagreements: str | Path | None = None,
        boxes: Tabular = None,
        table: str | Path | None = None,
        metadata: Tabular = None,
        against: "Run | str | Path | None" = None,
        **settings: Any,
    ) -> dict[str, Any]:
        """Return the metrics on the run's own test split, or on other labelled photos.

        `disagreements` and `table` are CSV files to write: of the photos that the black box decides
        otherwise, and of every photo's result. With `boxes`, the result also says how often the top
        reason lies in one. The columns of `metadata` make "groups". `against` is a run to compare
        with. `settings` say how to read the photos, as in `fit`: images, columns, skip_unreadable.
        """
        saved, drawn = (
            read_saved(self._folder),
            None if boxes is None else read_boxes(as_path(boxes)),
        )
        for file in filter(None, (disagreements, table)):
            if Path(file).suffix.lower() != ".csv":
                raise McbmError(f"The list is written as CSV, so {file} must end in .csv.")
        if isinstance(against, str | Path):
            against = Run(against, backbone=self._user_net, device=self._device)
        saved = with_every_level(self._folder, saved)
        if all(x is None for x in (data, disagreements, boxes, table, metadata, against)):
            return saved.metrics.plain()
        fitted = read_fitted(self._folder, saved)
        if data is None:
            evaluated = own_test_split(saved, *self._features(saved))
        else:
            evaluated = evaluate(saved, fitted, self._contender().extract, data, settings)
        result, dataset = evaluated.metrics.plain(), evaluated.dataset
        if metadata is not None:
            groups = read_groups(as_path(metadata), dataset)
            result["groups"] = results_of(groups, saved.parts, dataset, evaluated.values)
            if data is None:
                self._keep_groups(groups)
        if against is not None:
            this = self._contender()
            given = None if data is None else listed(data, settings, this.extract)
            result["against"] = compare_runs(this, against._contender(), given)
        if drawn:
            model = open_model(self._folder, self._user_net, self._device)
            found = fitted.black_box, fitted.draft.saliency, dataset, boxes_by_row(drawn, dataset)
            result["boxes"] = pointing(model, *found)
        if disagreements:
            write_disagreements(Path(disagreements), saved.parts, evaluated)
        if table:
            rows = rows_of_photos(saved.parts, fitted, evaluated.features, evaluated.black_box)
            write_table(Path(table), rows)
        return result

    def report(self) -> Path:
        """Write report.html again, and return its path."""
        with nullcontext() if self._batch else self._folder.writing():
            self._write_report(with_every_level(self._folder, read_saved(self._folder)))
        return self._folder.path / "report.html"

    def figure(self, kind: str, path: str | Path, *, names: Sequence[str] = ()) -> None:
        """Save a figure of the report as PNG, SVG or PDF.

        `kind` is accuracy, density, pruning, sankey, confusion or concepts. `names` chooses the
        classes of sankey and confusion, or the concepts.
        """
        from mcbm.report.figures import save_figure

        saved = with_every_level(self._folder, read_saved(self._folder))
        save_figure(kind, path, self._content(saved), names, self._steps(saved))

    def sheet(self, out: str | Path, *, samples: int = 50, questions: int | None = None) -> Path:
        """Write the photos chosen for each concept, and a table to fill in; return its path.

        With a budget of `questions`, the most used concepts get the photos that `ask` chooses.
        """
        fitted, features = self._corrected(saved := read_saved(self._folder))
        if questions is not None:
            editor, counts = self._editor(), sheets.shared_out(saved.parts, questions)
            asked = {name: editor.ask(editor.teachable(name), n) for name, n in counts.items()}
        elif (discovery := fitted.draft.discovery) is None:
            raise McbmError("A sheet is chosen by SAE latents, so it needs a run of --method mcbm.")
        else:
            asked = sheets.as_for_a_model(saved.parts, discovery.sae, features, samples)
        return sheets.write_sheet(Path(out), asked, fitted.dataset.photos)

    def export_onnx(
        self, path: str | Path, *, maps: bool = False, unfamiliar: bool = False
    ) -> float:
        """Write the model as ONNX; return the largest difference from PyTorch that was found.

        With `maps`, a grounded model gets a third output: what each cell adds to each concept.
        With `unfamiliar`, a last output flags photos that are unlike the training photos.
        """
        from mcbm.model.export import export_onnx

        model = open_model(self._folder, self._user_net, "cpu")
        saved = read_saved(self._folder)
        record = record_of(saved, read_fitted(self._folder, saved))
        return export_onnx(model, Path(path), record, maps, unfamiliar)

    def _edit(self, call: object, make: Callable[[ConceptSet], Edit]) -> Change:
        with self._editing() as batch:
            batch.submit(call, lambda: make(batch.editor.concepts))
        return self._change

    def _reverse(self, action: Literal["undo", "redo"]) -> Change:
        with self._editing() as batch:
            done = batch.submit(action, lambda: self._log.read().reversal(action))
        assert isinstance(done, Reversal)
        return self._change and self._change | {"edit": done.text}

    def _correct(
        self, action: Literal["relabel", "exclude", "include"], given: dict[Path, str | None]
    ) -> Change:
        if not given:
            raise McbmError("Name at least one photo.")
        with self._editing() as batch:
            edit = Correct(corrections_for(batch.editor.fitted.dataset, given), action)
            batch.submit(edit, lambda: edit)
        return self._change

    def _outside_batch(self, action: str) -> None:
        if self._batch:
            raise McbmError(f"`{action}` needs the refitted model, so call it after the batch.")

    def _write_report(self, saved: Saved) -> None:
        write_text(self._folder.path / "report.html", self._page(saved, self._content(saved)))

    def _editor(self) -> Editor:
        """Return one to read from, which needs no lock."""
        if self._batch:
            return self._batch.editor
        editor = Editor(self._folder, *self._features(read_saved(self._folder)))
        editor.follow(self._log.read().without_queue().steps)
        return editor

    @contextmanager
    def _editing(self) -> Iterator[Batch]:
        """Lock the run, and publish at the end whatever was changed, also after an error."""
        self._change = {}
        if self._batch:
            yield self._batch
            return
        with self._folder.writing():
            before = read_saved(self._folder)
            editor = Editor(self._folder, *self._features(before), before.holding)
            with progress.collect_warnings(known=before.metrics.warnings):
                batch = self._batch = Batch(editor, self._log, before)
                try:
                    yield batch
                except BaseException as error:
                    if batch.submitted:
                        batch.publish(self._page)
                        error.add_note(
                            f"Made before this: {some(e.work for e in batch.submitted)}."
                        )
                    raise
                else:
                    self._change = batch.publish(self._page)
                    self._made += batch.submitted
                finally:
                    self._batch = None

    def _untold(self) -> str | None:
        """Note that the result of its edits could not be printed, and return what to say."""
        outcomes = self._log.read().outcomes
        if entries := [e for e in self._made if e.id in outcomes and not outcomes[e.id].error]:
            self._log.append(Outcome([entry.id for entry in entries], untold=True))
        return made(entries) if entries else None

    def _features(self, saved: Saved) -> tuple[Fitted, FeatureSet]:
        if saved.fitted not in self._loaded:
            fitted = read_fitted(self._folder, saved)
            features = read_features(self._folder, fitted, self._user_net, self._device)
            self._loaded = {saved.fitted: (fitted, features)}
        return self._loaded[saved.fitted]

    def _corrected(self, saved: Saved) -> tuple[Fitted, FeatureSet]:
        fitted, features = self._features(saved)
        return fitted, replace(features, dataset=corrected(fitted.dataset, saved.corrections))

    def _contender(self) -> Contender:
        fitted = read_fitted(self._folder, saved := read_saved(self._folder))
        extract = open_extractor(self._folder, fitted, self._user_net, self._device)
        return Contender(saved, fitted, extract)

    def _keep_groups(self, groups: Groups) -> None:
        try:
            with nullcontext() if self._batch else self._folder.writing():
                records.save(self._folder.path / GROUPS_FILE, groups)
                self._write_report(with_every_level(self._folder, read_saved(self._folder)))
        except (BusyError, OSError) as error:
            progress.warn(f"The report does not get these groups: {brief(error)}")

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


def _ref(concept_set: ConceptSet, name: str) -> Ref:
    return Ref.to(concept_set.concepts[find_concept(concept_set.concepts, name)])


def _refs(concept_set: ConceptSet, names: Sequence[str]) -> list[Ref]:
    if not names:
        raise McbmError("Name at least one concept.")
    return [_ref(concept_set, name) for name in names]


def _lineup(editor: Editor, name: str) -> list[Patch]:
    shown = editor.showing(find_concept(editor.concepts.concepts, name))
    return shown.lineup(gate_of(editor.fitted.draft))


def _last_review(concept_set: ConceptSet, name: str) -> Review:
    """Return the ticks for a name, when a command that was cut short is repeated."""
    reviews = (concept.review for concept in concept_set.concepts if concept.review)
    return next((review for review in reviews if review.name == tidy(name)), Review())
