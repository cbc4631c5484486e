"""A run's concepts as they are after its edits, and further edits to them."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, reduce
from itertools import takewhile
from pathlib import Path
from uuid import uuid4

import torch
from torch import Tensor

from mcbm import options, progress
from mcbm.annotators.embedding.clip import Clip
from mcbm.annotators.registry import parse
from mcbm.concepts.class_names import check_name
from mcbm.concepts.concept_set import ConceptSet
from mcbm.concepts.pattern import Pattern
from mcbm.concepts.sampling import glimpse
from mcbm.config import Compute, Settings
from mcbm.data.photos import digest_of
from mcbm.editing.asking import choose_photos
from mcbm.editing.edits import Edit, apply_edit
from mcbm.editing.taught import lesson_state
from mcbm.editing.teaching import Learner
from mcbm.errors import McbmError
from mcbm.features.feature_set import FeatureSet
from mcbm.inspection.removal import Indifference, Pairs, learn_pairs, without_pattern
from mcbm.store import lessons
from mcbm.store.records import key
from mcbm.store.run import Folder
from mcbm.store.stages import Stages
from mcbm.workflows.add import image_text_model, learn_added
from mcbm.workflows.saved import Fitted


def with_lessons(run: Folder, edits: Sequence[Edit]) -> list[Edit]:
    """Bring the edits in line with the stored answers, which are written before the model is."""
    stored, known = lessons.read_lessons(run.path), {edit.lesson for edit in edits}
    undone = {lesson.id for lesson in stored if lesson.undone}
    pending = [_as_edit(lesson) for lesson in stored if lesson.id not in known]
    return [edit for edit in [*edits, *pending] if edit.lesson not in undone]


def _as_edit(lesson: lessons.Lesson) -> Edit:
    return Edit("teach", new=lesson.concept, answers=lesson.answers, lesson=lesson.id)


def _extends(new: Edit, old: Edit) -> bool:
    return bool(old.lesson) and old.new == new.new and old.answers.keys() <= new.answers.keys()


class Editor:
    """Applies edits to the concept layer at once. The heads are fitted later, by `finish`."""

    def __init__(
        self,
        run: Folder,
        fitted: Fitted,
        features: FeatureSet,
        cached: Stages,
        edits: Sequence[Edit],
    ) -> None:
        self.run, self.fitted, self.features, self.cached = run, fitted, features, cached
        self.settings = options.resolve(Settings, fitted.settings)
        self.learner, self.edits = Learner(features), with_lessons(run, edits)
        self.warnings: list[str] = []
        """Those that the edits gave."""
        self._pairs: dict[str, Pairs] = {}

    @cached_property
    def concepts(self) -> ConceptSet:
        found, replayed = self.fitted.draft, list[Edit]()
        for edit in self.edits:  # Pages of answers in a row are learned once.
            if replayed and edit.lesson and replayed[-1].lesson and replayed[-1].new == edit.new:
                edit = replace(edit, answers=replayed.pop().answers | edit.answers)
            replayed.append(edit)
        with progress.collect_warnings() as self.warnings:
            for edit in replayed:
                try:
                    found = self._applied(found, edit)
                except McbmError as error:  # It is kept, since it may apply to another fit.
                    progress.warn(f"The edit `{edit}` is not applied to this fit. {error}")
        return found

    def _applied(self, found: ConceptSet, edit: Edit) -> ConceptSet:
        def learn(edit: Edit) -> ConceptSet:
            inputs = self.run, self.fitted, self.features, self.settings, self.cached
            return learn_added(*inputs, edit, found.region_names)

        if edit.pattern:
            if edit.pattern in found.removed:
                raise McbmError("That shortcut is removed already.")
            found = replace(found, removed=[*found.removed, edit.pattern])
            pairs = self.pairs(found.removed), self.pairs([edit.pattern])
            return without_pattern(found, self.features.seen, *pairs)
        found = apply_edit(found, edit, self.features, learn, self.learner)
        if found.removed and edit.action in ("add", "teach"):  # It was learned with the pattern.
            k = lesson_state(found, edit.new or "")[0]
            if k is not None:
                solver = Indifference(self.features.seen, self.pairs(found.removed))
                new = solver.corrected(found.layer.take([k])).standardised(self.features.train)
                found = replace(found, layer=found.layer.replaced([k], new))
        return found

    def pairs(self, patterns: Sequence[Pattern]) -> Pairs:
        """Return training photos' features with these patterns pasted in, and covered."""
        for pattern in patterns:
            if key(pattern) not in self._pairs:
                self._pairs[key(pattern)] = self.cached(learn_pairs)(self.features.seen, pattern)
        return Pairs.joined([self._pairs[key(pattern)] for pattern in patterns])

    def apply(self, edit: Edit) -> None:
        found, edit = self.concepts, edit.tied_to(self.concepts)
        with progress.collect_warnings() as heard:
            self.concepts = self._applied(found, edit)
        self.edits, self.warnings = [*self.edits, edit], [*self.warnings, *heard]

    def follow(self, edits: list[Edit]) -> None:
        """Take on another list of edits. If it only has more answers, only those are learned."""
        pairs = zip(self.edits, edits, strict=False)
        same = sum(1 for _ in takewhile(lambda pair: pair[0] == pair[1], pairs))
        old, new = self.edits[same:], edits[same:]
        grown = not old or (len(old) == 1 and bool(new) and _extends(new[0], old[0]))
        found, self.edits = vars(self).pop("concepts", None), edits
        if found and grown and all(edit.lesson for edit in new):
            with suppress(McbmError):  # The replay will warn of it.
                self.concepts = reduce(self._applied, new, found)

    def undo(self) -> None:
        if not self.edits:
            raise McbmError(f"{self.run.path} has no edit to undo.")
        if lesson := self.edits.pop().lesson:
            lessons.undo_lesson(self.run.path, lesson)
        vars(self).pop("concepts", None)

    def teach(self, name: str, photos: dict[bool | None, list[Path]]) -> None:
        """Check the answers, store them, and only then learn from them."""
        self._check_teachable(name)
        listed = self.fitted.dataset.photos
        moved = dict(zip(listed.paths, listed.digests, strict=True))
        answers: lessons.Answers = {}
        paths = {}
        for answer, own in photos.items():
            for path in (path.absolute() for path in own):
                digest = digest_of(path) if path.is_file() else moved.get(str(path), "")
                if digest in self.learner.test_digests:
                    raise McbmError(f"{path} is a test photo, which must not shape the model.")
                if digest not in self.learner.row_of:
                    raise McbmError(f"{path} is not one of the run's training photos.")
                if answers.setdefault(digest, answer) != answer:
                    raise McbmError(f"{path} has two different answers. Give it one.")
                paths[digest] = str(path)
        if not answers:
            raise McbmError("Give at least one photo as --present or --absent.")
        lesson = lessons.Lesson(uuid4().hex, name, answers, paths)
        lessons.add_lesson(self.run.path, lesson)
        self.apply(_as_edit(lesson))

    def _check_teachable(self, name: str) -> None:
        if lesson_state(self.concepts, name)[0] is None:
            check_name(name, [], self.fitted.dataset.classes)

    def ask(self, name: str, count: int) -> list[int]:
        if count < 1:
            raise McbmError("Ask about 1 or more photos.")
        self._check_teachable(name)
        taught, found = lesson_state(self.concepts, name)[1], self.fitted.draft.discovery

        def phrase(rows: Tensor) -> Tensor | None:
            with suppress(McbmError):  # The photos may have moved, and it is only a hint.
                if clip := self._clip:
                    # Only photos that the fit has embedded are scored; the others count as usual.
                    known = torch.isin(rows, glimpse(self.fitted.dataset))
                    photos = self.fitted.dataset.photos.take(rows[known].tolist())
                    scores = clip.photos(photos) @ clip.texts([name])[0]
                    return scores.median().repeat(len(rows)).masked_scatter(known, scores)
            return None

        def latents(rows: Tensor) -> Tensor | None:
            return found.sae.encode(self.features.pooled[rows]) if found else None

        labels = {own.digest: own.label for own in self.concepts.corrections}
        excluded: lessons.Answers = {digest: None for digest in labels if labels[digest] is None}
        known = excluded | taught.answers, taught.base, taught.region
        return choose_photos(self.learner, *known, count, phrase, latents)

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
