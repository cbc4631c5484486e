"""Labelling named concepts, and fitting the concept layer to the labels."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from mcbm import maths, progress
from mcbm.annotators.embedding.annotator import EmbeddingAnnotator, Scorer
from mcbm.annotators.embedding.vocabulary import random_words
from mcbm.annotators.registry import Annotators, describe
from mcbm.annotators.roles import Labeller, Question
from mcbm.concepts import adaptive, labels, sampling
from mcbm.concepts.class_names import ClassNames
from mcbm.concepts.labels import Labels
from mcbm.concepts.latents import Groups, Latents, Units
from mcbm.config import QuestionSettings, Settings
from mcbm.errors import some
from mcbm.features.feature_set import FeatureSet
from mcbm.model.layer import Layer, Targets, calibrated, fit_logits
from mcbm.runtime.errors import McbmError
from mcbm.runtime.names import fold
from mcbm.store.stages import Stages, stage

_LATENTS_SUMMED = 5


@dataclass(frozen=True)
class Annotated:
    labels: Labels
    unanswered: dict[str, int]


def plan_questions(
    latents: Units, groups: Groups, labeller: Labeller, settings: QuestionSettings
) -> tuple[list[Question], list[Question]]:
    """Return what a per-call labeller is asked, about training and about test photos."""
    features, settings = latents.features, replace(settings, grid=labeller.side or settings.grid)
    return sampling.plan_questions(
        list(groups),
        latents.units(groups),
        features.pooled,
        features.dataset,
        settings,
        latents.seed,
    )


@stage("labels", version=1)
def annotate(
    latents: Units, groups: Groups, labeller: Labeller, settings: QuestionSettings, passes: int
) -> Annotated:
    features, answers = latents.features, []
    if labeller.concepts is not None:  # A table has its answers already, so all are taken.
        rows = torch.arange(len(features.vectors))
        train = [Question(name, rows, rows[:0]) for name in groups]
        test: list[Question] = []
    else:
        train, test = plan_questions(latents, groups, labeller, settings)
        if settings.adaptive:
            batch = (labeller.side or 1) ** 2
            most, test = adaptive.allot(train, test, batch)
            answers = adaptive.ask_adaptively(
                labeller,
                train,
                most,
                features.pooled[features.dataset.train],
                features.whitener,
                batch,
                passes,
            )
            train = []
    asked = [*enumerate(train), *enumerate(test)]
    replies = labeller.answer([question for _, question in asked])
    answers += [(k, q.rows, reply) for (k, q), reply in zip(asked, replies, strict=True)]
    return Annotated(Labels.of(answers, len(groups)), labeller.take_unanswered())


def concepts_to_label(
    groups: Groups, labeller: Labeller, class_names: ClassNames, settings: Settings
) -> Groups:
    if settings.random_words:
        return dict(zip(random_words(len(groups), settings.seed), groups.values(), strict=True))
    if labeller.concepts is None:
        return groups
    latents = {fold(name): members for name, members in groups.items()}
    wanted = (name for name in labeller.concepts if not class_names.is_class(name))
    return {name: latents.get(fold(name), []) for name in wanted}


def as_asked(
    groups: Groups, annotators: Annotators, settings: Settings
) -> tuple[Groups, QuestionSettings]:
    """Return the names and settings to ask with.

    A random word follows the subject's name, and gets no reference photos.
    """
    if not settings.random_words or annotators(settings.annotator).concepts:
        return groups, settings.questions
    subject = annotators.vocabulary.subject.rpartition(" ")[2]
    asked = {f"{subject} {word}": members for word, members in groups.items()}
    return asked, replace(settings.questions, references=0)


@dataclass(frozen=True)
class Answered:
    train: Labels
    test: Labels
    learnable: Tensor
    """Flags the concepts that are labelled both present and absent."""
    unanswered: dict[str, int]
    learned: dict[str, float]
    """As in `ConceptSet`."""


def ask_labeller(
    features: FeatureSet,
    latents: Units,
    groups: Groups,
    annotators: Annotators,
    settings: Settings,
    cached: Stages,
) -> Answered:
    labeller, (asked, asking) = (
        annotators(settings.annotator),
        as_asked(groups, annotators, settings),
    )
    everywhere = replace(latents, features=features)
    annotated = cached(annotate)(everywhere, asked, labeller, asking, settings.layer_passes)
    train, test = map(annotated.labels.within, (features.dataset.train, features.dataset.test))
    learnable = train.learnable()
    if not learnable.any():
        raise McbmError(
            f"{describe(settings.annotator)} labelled no concept as both present and absent on "
            f"training photos ({some(annotated.unanswered) or 'no faults'}), so there is nothing "
            "to learn. A small model may need --questions.grid 1."
        )
    if unusable := [name for name, ok in zip(groups, learnable, strict=True) if not ok]:
        progress.warn(
            f"Concepts never labelled both present and absent are dropped: {some(unusable)}."
        )
    aucs = zip(groups, latent_aucs(latents, train), strict=True) if labeller.concepts else ()
    return Answered(train, test, learnable, annotated.unanswered, dict(aucs))


def fit_layer(
    seen: FeatureSet,
    targets: Targets,
    ridge: float,
    passes: int,
    keep: Tensor | None,
    known: Targets | None = None,
) -> Layer:
    """Fit a concept layer to `targets` on the `keep` rows; `known` says what its values mean."""

    def kept(rows: slice) -> Tensor:
        return targets(rows) if keep is None else targets(rows).where(keep[rows, None], torch.nan)

    linear = fit_logits(seen.train, kept, seen.whitener, ridge, passes)
    return calibrated(*linear, seen.train, known or targets)


@stage("layer", version=1)
def learn_from_labels(
    seen: FeatureSet, known: Labels, ridge: float, passes: int, keep: Tensor | None
) -> Layer:
    return fit_layer(seen, known, ridge, passes, keep)


@stage("layer", version=1)
def learn_from_scores(
    latents: Latents,
    groups: Groups,
    embedder: EmbeddingAnnotator,
    scorer: Scorer,
    lean: float,
    passes: int,
    keep: Tensor | None,
) -> Layer:
    progress.say("Fitting a concept layer.")
    seen, embeddings = latents.features, embedder.embeddings
    units = latents.units(groups)
    graded = labels.graded_targets(scorer, embeddings, seen.dataset.n_train, units, lean)
    ternary = labels.ternary_targets(scorer, embeddings)
    return fit_layer(seen, graded, labels.GRADED_RIDGE, passes, keep, ternary)


def random_projection(train: Tensor, count: int, seed: int) -> Layer:
    weight = torch.randn(count, train.shape[1], generator=maths.generator(seed))
    return calibrated(weight, torch.zeros(count), train, Labels.of([], count))


def derangement(count: int, seed: int) -> Tensor:
    """Return a random order in which nothing keeps its place."""
    order = torch.randperm(count, generator=maths.generator(seed))
    return order.roll(1)[order.argsort()]


def latent_aucs(latents: Units, known: Labels) -> list[float]:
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
