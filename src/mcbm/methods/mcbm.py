"""M-CBM, as in the paper's figure 1: discover, name, annotate, and learn the concept layer."""

from collections import Counter
from dataclasses import replace

import torch
from torch import Tensor

from mcbm import progress
from mcbm.annotators.embedding.annotator import EmbeddingAnnotator
from mcbm.annotators.embedding.vocabulary import random_words
from mcbm.annotators.registry import Annotators, describe
from mcbm.annotators.roles import Cost, Labeller, Question
from mcbm.backbones.black_box import BlackBox
from mcbm.concepts import adaptive, learning
from mcbm.concepts.class_names import ClassNames
from mcbm.concepts.concept_set import ConceptSet
from mcbm.concepts.evidence import gather_evidence
from mcbm.concepts.labels import HARD_RIDGE, Labels, ternary_targets
from mcbm.concepts.latents import Groups, Latents, discover, find_exemplars, fit_saliency
from mcbm.concepts.naming import name_latents
from mcbm.config import QuestionSettings, Settings
from mcbm.data.text import fold
from mcbm.errors import McbmError, some
from mcbm.features.feature_set import FeatureSet, kept_rows
from mcbm.model.bottleneck import Concept
from mcbm.store.stages import Stages

UNNAMED = "a name of about this length"
_JUDGED_PHOTOS = 25


def learn(
    features: FeatureSet,
    black_box: BlackBox,
    annotators: Annotators,
    settings: Settings,
    cached: Stages,
    replicate: int | None,
) -> tuple[FeatureSet, ConceptSet]:
    seen, keep = features.seen, kept_rows(features.dataset.n_train, replicate)
    roles = annotators.roles(settings)
    class_names = ClassNames(seen.dataset.classes, annotators.vocabulary.texts)

    # 1. Concept extraction
    discovery = cached(discover)(seen, black_box, settings.sae, settings.seed)
    discovery = discovery.first(settings.max_concepts)
    latents = Latents(discovery.sae, seen, cached(fit_saliency)(seen), settings.seed)

    # 2. Concept naming
    named = cached(name_latents)(latents, roles.namer, roles.checker, class_names)
    groups = _concepts_to_label(named.groups, roles.labeller, class_names, settings)

    # 3. Data set annotation, and 4. the concept layer
    if embedder := roles.labeller.embedder:
        found = _from_scores(features, latents, groups, embedder, settings, cached, keep)
    else:
        found = _from_answers(features, latents, groups, annotators, settings, cached, keep)

    # The evidence: names tested on other photos, example photos, and a control.
    if roles.judge and not settings.random_words:
        evidence = cached(gather_evidence)(latents, groups, roles.judge, roles.independent)
        concepts = [replace(c, evidence=evidence.get(c.name)) for c in found.concepts]
        found = replace(found, concepts=concepts)
    if settings.controls:
        projection = learning.random_projection(seen.train, len(found.concepts), settings.seed)
        found.controls["random_projection"] = projection
    return features, replace(
        found,
        discovery=discovery,
        lens=latents.saliency,
        exemplars=cached(find_exemplars)(latents, groups),
        unanswered=dict(Counter(found.unanswered) + Counter(named.unanswered)),
    )


def estimate(
    features: FeatureSet,
    black_box: BlackBox,
    annotators: Annotators,
    settings: Settings,
    cached: Stages,
) -> tuple[int, Cost]:
    """Until latents are named, each counts as a concept."""
    seen, roles = features.seen, annotators.roles(settings)
    class_names = ClassNames(seen.dataset.classes, annotators.vocabulary.texts)
    discovery = cached(discover)(seen, black_box, settings.sae, settings.seed)
    sae = discovery.first(settings.max_concepts).sae
    latents = Latents(sae, seen, cached(fit_saliency)(seen), settings.seed)
    naming, cost = (latents, roles.namer, roles.checker, class_names), Cost()
    if roles.namer.generative and not cached.stored(name_latents, *naming):
        cost = roles.namer.naming_cost(latents.examples)
        groups = {f"{UNNAMED} {j}": [j] for j in range(len(sae.bias))}
    else:
        named = cached(name_latents)(*naming)
        groups = _concepts_to_label(named.groups, roles.labeller, class_names, settings)
    if side := roles.labeller.side:
        asked, asking = _as_asked(groups, annotators, settings)
        everywhere = replace(latents, features=features)
        train, test = learning.plan_questions(everywhere, asked, roles.labeller, asking)
        if asking.adaptive:  # Which photos is not known yet, only how many at most.
            most, test = adaptive.allot(train, test, side**2)
            train = [replace(q, rows=torch.arange(len(seen.train))[:most]) for q in train]
        cost += roles.labeller.labelling_cost([*train, *test])
    if roles.judge:
        rows = seen.dataset.labels.argsort()[:_JUDGED_PHOTOS]
        cost += roles.judge.labelling_cost([Question(name, rows, rows[:0]) for name in groups])
    return len(groups), cost


def _concepts_to_label(
    groups: Groups, labeller: Labeller, class_names: ClassNames, settings: Settings
) -> Groups:
    if settings.random_words:
        return dict(zip(random_words(len(groups), settings.seed), groups.values(), strict=True))
    if labeller.concepts is None:
        return groups
    latents = {fold(name): members for name, members in groups.items()}
    wanted = (name for name in labeller.concepts if not class_names.is_class(name))
    return {name: latents.get(fold(name), []) for name in wanted}


def _as_asked(
    groups: Groups, annotators: Annotators, settings: Settings
) -> tuple[Groups, QuestionSettings]:
    """A random word is asked about after the subject, and without reference photos."""
    if not settings.random_words or annotators(settings.annotator).concepts:
        return groups, settings.questions
    subject = annotators.vocabulary.subject.rpartition(" ")[2]
    asked = {f"{subject} {word}": members for word, members in groups.items()}
    return asked, replace(settings.questions, references=0)


def _from_scores(
    features: FeatureSet,
    latents: Latents,
    groups: Groups,
    embedder: EmbeddingAnnotator,
    settings: Settings,
    cached: Stages,
    keep: Tensor | None,
) -> ConceptSet:
    """An image-text model labels every photo, so the controls come free as well."""
    # Random words go without the latents, as the paper's go without reference photos.
    random = embedder.random_scorer(len(groups), settings.seed), 0.0
    scorer, lean = (
        random if settings.random_words else (embedder.scorer(list(groups)), settings.lean)
    )
    wanted = {"": (scorer, lean)}
    if settings.controls and not settings.random_words:
        shuffled = scorer.take(learning.derangement(len(groups), settings.seed))
        wanted |= {"random_words": random, "shuffled_names": (shuffled, lean)}
    fit = cached(learning.learn_from_scores)
    layers = {
        name: fit(latents, groups, embedder, *own, settings.layer_passes, keep)
        for name, own in wanted.items()
    }
    held_out = Labels.sampled(ternary_targets(scorer, embedder.embeddings), features.dataset.test)
    concepts = [Concept(name, groups[name], column=k) for k, name in enumerate(groups)]
    by = describe(settings.annotator)
    return ConceptSet(concepts, layers.pop(""), by, held_out, scorer, controls=layers)


def _from_answers(
    features: FeatureSet,
    latents: Latents,
    groups: Groups,
    annotators: Annotators,
    settings: Settings,
    cached: Stages,
    keep: Tensor | None,
) -> ConceptSet:
    labeller, by = annotators(settings.annotator), describe(settings.annotator)
    (asked, asking), passes = _as_asked(groups, annotators, settings), settings.layer_passes
    everywhere = replace(latents, features=features)
    annotated = cached(learning.annotate)(everywhere, asked, labeller, asking, passes)
    known = annotated.labels.within(features.dataset.train)
    learnable = known.learnable()
    if not learnable.any():
        raise McbmError(
            f"{by} labelled no concept as both present and absent on training photos "
            f"({some(annotated.unanswered) or 'no faults'}), so there is nothing to learn. A "
            "small model may need --questions.grid 1."
        )
    if unusable := [name for name, ok in zip(groups, learnable, strict=True) if not ok]:
        progress.warn(
            f"Concepts never labelled both present and absent are dropped: {some(unusable)}."
        )
    layer = cached(learning.learn_from_labels)(features.seen, known, HARD_RIDGE, passes, keep)
    return ConceptSet(
        [Concept(name, groups[name], column=k) for k, name in enumerate(groups) if learnable[k]],
        layer.take(learnable),
        by,
        annotated.labels.within(features.dataset.test),
        unanswered=annotated.unanswered,
    )
