"""A fit's concepts as they are after the edits of a log."""

from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import torch
from torch import Tensor

from mcbm import options, progress
from mcbm.annotators.registry import parse
from mcbm.backbones.loading import check_backbone, saved_splits
from mcbm.backbones.preprocess import Preprocess
from mcbm.concepts.class_names import check_name
from mcbm.concepts.concept_set import Answers, ConceptSet
from mcbm.concepts.corrections import corrected, excluded_by
from mcbm.concepts.learner import Learner
from mcbm.concepts.mark import Mark
from mcbm.concepts.spots import Point, pointed_at
from mcbm.config import Compute, Settings
from mcbm.data.sampling import glimpse
from mcbm.editing.asking import choose_photos
from mcbm.editing.edits import NO_CHANGE, Drop, Edit, Step, Teach
from mcbm.editing.lineup import Showing
from mcbm.editing.log import History, Log, Reversal
from mcbm.editing.taught import lesson_state, without_concepts
from mcbm.features.feature_set import FeatureSet
from mcbm.inspection.removal import Indifference, Pairs, learn_pairs, without_mark
from mcbm.model.concept import Ref
from mcbm.runtime.errors import McbmError
from mcbm.runtime.names import fold
from mcbm.store.records import key
from mcbm.store.run import LEARNED, Folder
from mcbm.store.stages import Stages
from mcbm.words.clip import Clip
from mcbm.workflows.add import NoExamplesError, image_text_model, learn_added
from mcbm.workflows.saved import Fitted


class Editor:
    """Applies edits to the concept layer. The heads are fitted later, by `finish`.

    `holding` has the steps that the run's model has in effect. If one of those cannot be made
    again, that is an error. Any other that was once accepted is set aside.
    """

    def __init__(
        self, run: Folder, fitted: Fitted, features: FeatureSet, holding: Collection[str] = ()
    ) -> None:
        self.run, self.fitted, self.features, self._holding = run, fitted, features, holding
        self._corrected = replace(features, dataset=corrected(fitted.dataset, fitted.corrections))
        self.learning = self._corrected.seen
        """What the fit's concepts learned from, and so also those that edits make."""
        self.settings = options.resolve(Settings, fitted.settings)
        self.learner = Learner(self._corrected, lambda: self.view)
        self._learned, self._pairs = Stages(run.path, LEARNED), dict[str, Pairs]()
        self.last_entry = ""
        self._start_again()

    @cached_property
    def view(self) -> Preprocess:
        if (stored := self.run.path / self.fitted.backbone).is_dir():
            return check_backbone(stored).spec.preprocess
        return self.features.extractor().backbone.spec.preprocess

    @property
    def backbone_is_tuned(self) -> bool:
        """Whether `mcbm finetune` has trained it."""
        if (stored := self.run.path / self.fitted.backbone).is_dir():
            return bool(saved_splits(stored))
        return bool(self.features.extractor().backbone.splits)

    def showing(self, k: int) -> Showing:
        dataset = corrected(self.fitted.dataset, self.concepts.corrections)
        seen = replace(self.features, dataset=dataset).seen
        return Showing(self.concepts.concepts[k], self.concepts.layer.take([k]), seen, self.view)

    def _start_again(self) -> None:
        self.concepts, self.steps = self.fitted.draft, list[Step]()
        self.set_aside: list[Step] = []
        self.warnings: list[str] = []
        """Those that the edits gave."""
        self.unmet: dict[str, str] = {}
        """By id, why a step is set aside or is among the `unerased`."""
        self.unerased: list[str] = []

    def settle(self, log: Log) -> History:
        """Follow the log, and refuse those of its open entries that cannot be applied."""
        while True:
            history = log.read()
            reversals = (entry for entry in history.open if isinstance(entry.work, Reversal))
            if late := [entry for entry in reversals if entry.id not in history.step_of]:
                log.close(late, "The run has changed since, so this is no longer its last edit.")
            elif refusal := self.follow(history.steps, {entry.id for entry in history.open}):
                step, error = refusal
                log.close((e for e in history.open if history.step_of.get(e.id) == step.id), error)
            else:
                self.last_entry = history.entries[-1].id if history.entries else ""
                return history

    def follow(self, steps: list[Step], new: Collection[str] = ()) -> tuple[Step, str] | None:
        """Go on from the steps that are applied, and stop at a `new` one that cannot be."""
        done = len(self.steps)
        if self.steps != steps[:done]:
            grown = self.steps[:-1] == steps[: done - 1] and done <= len(steps)
            if grown and self.steps[-1].id == steps[done - 1].id and not self.set_aside:
                self.steps.pop()  # A page has more answers, which replace those before.
            else:
                self._start_again()
        for group, edit in _learned_once(steps[len(self.steps) :], new):
            step, edit = group[0], edit.in_terms_of(self.fitted.dataset)
            with progress.collect_warnings() as heard:
                try:
                    self.concepts = (
                        self._first(edit) if step.id in new else self._again(edit, step.id)
                    )
                except McbmError as error:
                    if step.id in self._holding and not isinstance(error, NoExamplesError):
                        raise McbmError(
                            f"The earlier edit `{step.edit}` cannot be made again, so the model "
                            f"stays as it is. {error}"
                        ) from error
                    if step.id in new:
                        return step, str(error)
                    progress.warn(f"The edit `{edit}` is set aside, and not applied. {error}")
                    self.set_aside += group
                    self.unmet[step.id] = str(error)
            self.steps, self.warnings = [*self.steps, *group], [*self.warnings, *heard]
        return None

    def _first(self, edit: Edit) -> ConceptSet:
        changed = edit.apply(self.concepts, self)
        if not edit.changes(self.concepts, changed, self.fitted.dataset):
            raise McbmError(NO_CHANGE)
        return changed

    def _again(self, edit: Edit, id: str) -> ConceptSet:
        """Apply an edit that was accepted before, perhaps on another fit."""
        concept_set = _with_room(self.concepts, edit)
        try:
            return edit.apply(concept_set, self)
        except McbmError as error:
            if not (isinstance(edit, Drop) and edit.erase):
                raise
            concept_set = replace(edit, erase=False).apply(concept_set, self)
            progress.warn(f"The edit `{edit}` drops, but does not erase. {error}")
            self.unerased, self.unmet[id] = [*self.unerased, id], str(error)
            return concept_set

    def learn(self, concept_set: ConceptSet, name: str, examples: list[str]) -> ConceptSet:
        inputs = self.run, self.fitted, self._corrected, self.settings, self._learned
        return learn_added(*inputs, name, examples, concept_set.region_names)

    def without(self, concept_set: ConceptSet, mark: Mark) -> ConceptSet:
        concept_set = replace(concept_set, removed=[*concept_set.removed, mark])
        pairs = self.pairs(concept_set.removed), self.pairs([mark])
        return without_mark(concept_set, self.learning, *pairs)

    def cleaned(self, concept_set: ConceptSet, concept: Ref) -> ConceptSet:
        if not concept_set.removed or (k := lesson_state(concept_set, concept)[0]) is None:
            return concept_set
        solver = Indifference(self.learning, self.pairs(concept_set.removed))
        new = solver.corrected(concept_set.layer.take([k])).standardised(self.learning.learned)
        return replace(concept_set, layer=concept_set.layer.replaced([k], new))

    def pairs(self, marks: Sequence[Mark]) -> Pairs:
        """Return training photos' features with these marks pasted in, and covered."""
        for mark in marks:
            if key(mark) not in self._pairs:
                self._pairs[key(mark)] = self._learned(learn_pairs)(self.features.seen, mark)
        return Pairs.joined([self._pairs[key(mark)] for mark in marks]).of(self.learning.dataset)

    def checked(self, concept_set: ConceptSet, file: str) -> ConceptSet:
        if not (self.run.path / file).is_file():
            raise McbmError(f"{self.run.path / file} is lost. Check against the table again.")
        return replace(concept_set, people=file)

    def teachable(self, name: str) -> Ref:
        """Return the concept of this name, or the new one that answers would make."""
        concept = Ref.by_name(name, self.concepts.concepts, self.concepts.ids)
        if concept.find(self.concepts.concepts) is None:
            check_name(name, [], self.fitted.dataset.classes)
        return concept.held_to(self.concepts.region_names)

    def lesson(
        self, name: str, photos: dict[bool | None, list[Path]], points: dict[Path, Point]
    ) -> Teach:
        """Check answers about photos, and return the edit that teaches them."""
        concept, listed = self.teachable(name), self.fitted.dataset.photos
        answers: Answers = {}
        paths, spots = {}, {}
        for answer, paths_given in (*photos.items(), (True, list(points))):
            for path in (path.absolute() for path in paths_given):
                digest = listed.find(path) or ""
                if digest in self.learner.test_digests:
                    raise McbmError(f"{path} is a test photo, which must not shape the model.")
                if digest not in self.learner.row_of:
                    raise McbmError(f"{path} is not one of the run's training photos.")
                if answers.setdefault(digest, answer) != answer:
                    raise McbmError(f"{path} has two different answers. Give it one.")
                paths[digest] = str(path)
                if point := points.get(path):
                    place = self.learner.row_of[digest], point, self.view
                    spots[digest] = pointed_at(self.fitted.dataset, self.features.regions, *place)
        if not answers:
            raise McbmError("Give at least one photo as --present or --absent.")
        return Teach(concept, answers, paths, points=spots)

    def ask(
        self, concept: Ref, count: int, passed_over: Collection[int] = (), hinted: bool = True
    ) -> list[int]:
        """Return the rows to ask about. If `hinted`, SigLIP suggests some of the first ones."""
        if count < 1:
            raise McbmError("Ask about 1 or more photos.")
        taught, discovery = lesson_state(self.concepts, concept)[1], self.fitted.draft.discovery

        def phrase(rows: Tensor) -> Tensor | None:
            return self.phrase_scores(taught.name, rows) if hinted else None

        def latents(rows: Tensor) -> Tensor | None:
            return discovery.sae.encode(self.features.pooled[rows]) if discovery else None

        excluded: Answers = dict.fromkeys(excluded_by(self.concepts.corrections))
        excluded |= dict.fromkeys(self.fitted.dataset.photos.take(passed_over).digests)
        known = taught.answers | excluded, taught.base, taught.held
        return choose_photos(self.learner, *known, count, phrase, latents)

    def phrase_scores(self, phrase: str, rows: Tensor) -> Tensor | None:
        """Score the photos that the fit has embedded. The others count as usual."""
        with suppress(McbmError):  # The photos may have moved, and it is only a hint.
            if clip := self._clip:
                known = torch.isin(rows, glimpse(self.fitted.dataset))
                photos = self.fitted.dataset.photos.take(rows[known].tolist())
                scores = clip.photos(photos) @ clip.texts([phrase])[0]
                return scores.median().repeat(len(rows)).masked_scatter(known, scores)
        return None

    @cached_property
    def _clip(self) -> Clip | None:
        """The run's image-text model, if it has one that has words for these photos."""
        settings = self.settings
        if parse(settings.annotator)[0] != "siglip" or not self.fitted.draft.vocabulary_fits:
            return None
        compute = Compute(device=str(self.features.device), precision=settings.precision)
        with suppress(McbmError):
            clip = Clip(image_text_model(settings), compute)
            if self.fitted.int8:
                clip.use_int8()
            return clip
        return None


def _learned_once(steps: list[Step], new: Collection[str]) -> list[tuple[list[Step], Edit]]:
    """Join accepted lessons on one concept that follow each other."""
    groups: list[tuple[list[Step], Edit]] = []
    for step in steps:
        edit, (group, last) = step.edit, groups[-1] if groups else ([], None)
        goes_on = last and step.id not in new and last.refs == edit.refs
        if goes_on and isinstance(edit, Teach) and isinstance(last, Teach):
            groups[-1] = [*group, step], last.then(edit)
        else:
            groups.append(([step], edit))
    return groups


def _with_room(concept_set: ConceptSet, edit: Edit) -> ConceptSet:
    """Drop a concept that a later fit found, if the edit needs its name for a person's concept."""
    edited_ids, name = {ref.id for ref in edit.refs}, fold(edit.new_name or "")
    if isinstance(edit, Teach) and edit.concept.find(concept_set.concepts) is not None:
        return concept_set
    for k, concept in enumerate(concept_set.concepts):
        if fold(concept.name) == name and not (
            concept.id in edited_ids or concept.edited or concept.rules
        ):
            return without_concepts(concept_set, [k])
    return concept_set
