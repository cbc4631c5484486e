"""Labelling names by asking an annotator about some photos."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch

from mcbm import progress
from mcbm.annotators import adaptive
from mcbm.annotators.questions import plan_questions
from mcbm.annotators.respondent import Question, Respondent
from mcbm.annotators.task import Task
from mcbm.concepts.detectors import Labelled
from mcbm.concepts.labels import Labels
from mcbm.concepts.names import Candidate, Scores
from mcbm.errors import some
from mcbm.features.feature_set import FeatureSet
from mcbm.features.place import PHOTO
from mcbm.grounding import admit
from mcbm.grounding.score import score_answers
from mcbm.recipe import RECIPE
from mcbm.runtime.errors import McbmError
from mcbm.store.stages import stage


@dataclass(frozen=True)
class Annotated:
    labels: Labels
    unanswered: dict[str, int]


def best_names(task: Task, candidates: Sequence[Candidate]) -> list[Candidate]:
    """Keep each look's best name only, since labels are paid for by the name."""
    leading = sorted((c for c in candidates if c.leads), key=lambda c: c.leads[0])
    best = [replace(task.candidate(c.name, c.leads[:1]), latents=c.leads) for c in leading]
    return task.with_random_words(best) if task.settings.random_words else best


def plan(
    task: Task, candidates: list[Candidate], labeller: Respondent
) -> tuple[list[Question], list[Question]]:
    """Return the questions about training photos, and those about test photos."""
    settings, names = task.settings.questions, [candidate.name for candidate in candidates]
    settings = replace(settings, grid=labeller.side or settings.grid)
    if task.settings.random_words:  # It follows the subject's name, and gets no reference photos.
        subject = task.vocabulary.subject.rpartition(" ")[2]
        names, settings = [f"{subject} {word}" for word in names], replace(settings, references=0)
    looks = replace(task.looks, features=task.features)
    codes = looks.grouped([candidate.latents for candidate in candidates])
    return plan_questions(names, codes, task.features, settings, looks.seed)


def most_asked(task: Task, candidates: list[Candidate], labeller: Respondent) -> list[Question]:
    """Return questions that cost at least as much as the real ones, which may be adaptive."""
    train, test = plan(task, candidates, labeller)
    if task.settings.questions.adaptive:
        most, test = adaptive.allot(train, test, (labeller.side or 1) ** 2)
        train = [replace(q, rows=torch.arange(len(task.features.train))[:most]) for q in train]
    return [*train, *test]


def ask(task: Task, candidates: list[Candidate], labeller: Respondent) -> Annotated:
    settings, planned = task.settings, plan(task, candidates, labeller)
    how = settings.questions.adaptive, settings.layer_passes
    return task.cached(annotate)(task.looks.features, *planned, labeller, *how)


@stage("labels")
def annotate(
    seen: FeatureSet,
    train: list[Question],
    test: list[Question],
    labeller: Respondent,
    adaptively: bool,
    passes: int,
) -> Annotated:
    answers, count = [], len(train)
    if adaptively:
        most, test = adaptive.allot(train, test, batch := (labeller.side or 1) ** 2)
        answers, train = adaptive.ask_adaptively(labeller, train, most, seen, batch, passes), []
    asked = [*enumerate(train), *enumerate(test)]
    replies = labeller.answer([question for _, question in asked])
    answers += [(k, q.rows, reply) for (k, q), reply in zip(asked, replies, strict=True)]
    return Annotated(Labels.of(answers, count), labeller.take_unanswered())


def scores_of(
    task: Task, candidates: list[Candidate], annotated: Annotated, admitting: bool = True
) -> Scores:
    """Keep the names that were labelled both present and absent."""
    data, seen, cached = task.features.dataset, task.looks.features, task.cached
    learnable = annotated.labels.within(data.train).learnable()
    if not learnable.any():
        raise McbmError(
            f"{task.settings.annotator} labelled no concept as both present and absent on "
            f"training photos ({some(annotated.unanswered) or 'no faults'}), so there is nothing "
            "to learn. A small model may need --questions.grid 1."
        )
    if dropped := [c.name for c, ok in zip(candidates, learnable, strict=True) if not ok]:
        progress.warn(
            f"Concepts never labelled both present and absent are dropped: {some(dropped)}."
        )
    kept = learnable.nonzero()[:, 0].tolist()
    train, test = map(annotated.labels.take(kept).within, (data.train, data.test))
    scores = Scores(
        [candidates[k] for k in kept],
        test,
        whole=Labelled([PHOTO], train, RECIPE.paper.for_answers),
    )
    if task.grounded:  # They face no decoys, whose labels would have to be paid for.
        names = cached(score_answers)(seen, scores.candidates, train)
        passed = cached(admit.learnable)(seen, names) if admitting else [False] * len(names)
        scores = Scores.admitted(names, passed, test)
    return replace(scores, unanswered=annotated.unanswered)
