"""Concept labels made by people: a table, a filled-in sheet, or CUB's attribute files."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, cached_property
from pathlib import Path

import torch
from torch import Tensor

from mcbm import maths, progress
from mcbm.annotators.annotator import Annotator
from mcbm.annotators.labelling import Annotated, scores_of
from mcbm.annotators.respondent import Proposal, Question
from mcbm.annotators.task import Task
from mcbm.concepts.concept_set import Rounds
from mcbm.concepts.evidence import by_people
from mcbm.concepts.examples import Examples
from mcbm.concepts.labels import Labels
from mcbm.concepts.latents import Looks
from mcbm.concepts.learner import check_columns
from mcbm.concepts.names import Candidate, Proposed, Scores
from mcbm.data.attributes import attribute_key, read_attributes, read_rounds
from mcbm.data.dataset import Dataset
from mcbm.data.lookup import PhotoIndex
from mcbm.errors import some
from mcbm.model.concept import Evidence
from mcbm.model.heads import concept_values
from mcbm.model.layer import Layer
from mcbm.runtime.errors import McbmError
from mcbm.runtime.names import fold
from mcbm.store.records import key

_LATENTS_SUMMED = 5


class TableAnnotator(Annotator):
    concepts: list[str]

    def __init__(self, source: Path, dataset: Dataset) -> None:
        photos, n_train = dataset.photos, dataset.n_train
        paths = [Path(path) for path in photos.paths]
        index, place = PhotoIndex(paths), {path: row for row, path in enumerate(paths)}
        strangers: list[str] = []

        @cache
        def row_of(photo: str) -> int | None:
            if len(matches := index.matches(photo)) > 1:
                raise McbmError(f"In {source}, {photo} could be {some(matches)}. Give more of it.")
            strangers.extend([] if matches else [photo])
            return place[matches[0]] if matches else None

        def class_of(photo: str) -> int | None:
            return None if (row := row_of(photo)) is None else int(dataset.labels[row])

        names: dict[str, str] = {}
        cells: dict[str, dict[int, bool]] = {}
        for photo, concept, present in read_attributes(source, dataset.classes, class_of):
            if concept not in names:
                names[concept] = next((n for n in cells if fold(n) == fold(concept)), concept)
            column = cells.setdefault(names[concept], {})
            if (row := row_of(photo)) is not None and column.setdefault(row, present) != present:
                raise McbmError(f"{source} says both yes and no for {concept!r} in {photo}.")
        if not any(cells.values()):
            raise McbmError(f"{source} has no label for any photo of the data set.")
        if strangers:
            progress.warn(
                f"{source} labels photos that are not in the data set: {some(strangers, 3)}."
            )

        self.concepts, self._checked = list(cells), dict[str, Evidence]()
        self._rounds = defaultdict[str, Rounds](dict)
        for photo, concept, turn in read_rounds(source):
            if (row := row_of(photo)) is not None:
                self._rounds[fold(concept)][photos.digests[row]] = turn
        self.n_train = n_train
        self.labels = torch.full((len(photos), len(cells)), -1, dtype=torch.int8)
        for number, column in enumerate(cells.values()):
            self.labels[list(column), number] = torch.tensor(
                list(column.values()), dtype=torch.int8
            )

    @cached_property
    def cache_key(self) -> str:
        return key(self.concepts, self.labels)

    def propose(self, task: Task) -> Proposed:
        return super().propose(replace(task, own_names=True, checker=None))

    def score(self, task: Task, candidates: list[Candidate]) -> Scores:
        """Take all its columns and all its answers, whatever was proposed."""
        if task.settings.random_words:
            raise McbmError("A table has no labels for random words. Use another --annotator.")
        leads = {fold(candidate.name): candidate.leads for candidate in candidates}
        names = [name for name in self.concepts if not task.class_names.is_class(name)]
        given = [
            Candidate(task.vocabulary.phrase_for(name), [], leads.get(fold(name), []), given=True)
            for name in names
        ]
        rows = task.features.dataset.used.nonzero()[:, 0]
        labels = Labels.of(
            ((k, rows, self._column(n)[rows]) for k, n in enumerate(names)), len(names)
        )
        aucs = _latent_aucs(task.looks, labels.within(task.features.dataset.train))
        scores = scores_of(task, given, Annotated(labels, {}), admitting=False)
        kept, seen = [candidate.name for candidate in scores.candidates], task.looks.features
        columns = self.labels[: len(seen.vectors), list(map(self.concepts.index, kept))]
        checks = task.cached(check_columns)(seen, columns, [self._rounds[fold(n)] for n in kept])
        self._checked = dict(zip(kept, checks, strict=True))
        pairs = zip(scores.placed, checks, strict=False)
        placed = [replace(name, admitted=bool(check.confirmed)) for name, check in pairs]
        return replace(scores, placed=placed, learned=dict(zip(names, aucs, strict=True)))

    def judge(self, task: Task, layer: Layer, named: list[Candidate]) -> list[Evidence]:
        """Names that it has labelled are checked as taught ones are. Others face its photos."""
        if self._checked:
            return [self._checked[candidate.name] for candidate in named]
        seen = task.looks.features
        rows = torch.arange(0 if task.independent else self.n_train, len(seen.vectors))
        rows = rows[seen.dataset.used[rows]]
        values, classes = concept_values(layer, seen.vectors)[rows], seen.dataset.labels[rows]
        return [
            by_people(column, self._column(candidate.name)[rows], classes, task.independent)
            for column, candidate in zip(values.T, named, strict=True)
        ]

    def suggest(
        self, looks: Sequence[Examples], forbidden: Callable[[str], bool]
    ) -> list[list[Proposal]]:
        """Match each latent to the concept that it has the best ROC-AUC for on training photos."""
        allowed = torch.tensor([not forbidden(name) for name in self.concepts])
        yes, no = ((self.labels[: self.n_train] == value).sum(0) for value in (1, 0))
        proposals = []
        for latent in looks:
            # Inactive photos all tie at zero, so only the active ones need ranking.
            hits, misses = (self.labels[latent.active] == value for value in (1, 0))
            wins = (hits * (no - misses.cumsum(0))).sum(0)
            ties = (yes - hits.sum(0)) * (no - misses.sum(0))
            aucs = ((wins + ties / 2) / (yes * no)).nan_to_num(0) * allowed
            best = int(aucs.argmax())
            proposals.append([Proposal(self.concepts[best])] if aucs[best] > 0.5 else [])
        return proposals

    def answer(self, questions: Sequence[Question]) -> list[Tensor]:
        return [self._column(question.concept)[question.rows] for question in questions]

    def _column(self, concept: str) -> Tensor:
        for same in (fold, attribute_key):
            for name, column in zip(self.concepts, self.labels.T, strict=True):
                if same(name) == same(concept):
                    return column.float().masked_fill(column < 0, torch.nan)
        return torch.full((len(self.labels),), torch.nan)


def _latent_aucs(latents: Looks, known: Labels) -> list[float]:
    """Say how well the black box knows each concept: the ROC-AUC of its few best latents' sum."""
    aucs = []
    for _, rows, present in known.answers():
        some = maths.sample_rows(len(rows), maths.CHUNK)
        codes, flags = latents.codes.of_rows(rows[some]), present[some, None] > 0
        if flags.all() or not flags.any():
            aucs.append(0.5)
            continue
        leads = maths.auc(codes, flags) - 0.5
        best = leads.abs().topk(min(_LATENTS_SUMMED, len(leads))).indices
        total = maths.standardise(codes[:, best]) @ leads[best]
        aucs.append(float(maths.auc(total[:, None], flags)))
    return aucs
