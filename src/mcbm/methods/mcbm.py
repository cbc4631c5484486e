"""M-CBM, as in the paper's figure 1: discover, name, annotate, and learn the concept layer."""

from collections import Counter
from dataclasses import replace

import torch
from torch import Tensor

from mcbm import progress
from mcbm.annotators.embedding.annotator import EmbeddingAnnotator
from mcbm.annotators.embedding.vocabulary import random_words
from mcbm.annotators.registry import Annotators, Roles, describe
from mcbm.annotators.roles import Cost, Labeller, Question
from mcbm.backbones.black_box import BlackBox
from mcbm.concepts import adaptive, evidence, learning
from mcbm.concepts.class_names import ClassNames
from mcbm.concepts.concept_set import ConceptSet
from mcbm.concepts.labels import HARD_RIDGE, Labels
from mcbm.concepts.latents import Groups, Latents, Places, discover, find_exemplars, fit_saliency
from mcbm.concepts.naming import name_latents
from mcbm.concepts.regions import check_vocabulary
from mcbm.config import QuestionSettings, Settings
from mcbm.data.text import fold
from mcbm.errors import NO_FIT, McbmError, some
from mcbm.features.feature_set import FeatureSet, kept_rows
from mcbm.model.concept import Concept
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
    vocabulary_fits(seen, roles, cached)
    named = cached(name_latents)(latents, roles.namer, roles.checker, class_names)
    groups = concepts_to_label(named.groups, roles.labeller, class_names, settings)

    # 3. Data set annotation, and 4. the concept layer
    if embedder := roles.labeller.embedder:
        found = _from_scores(features, latents, groups, embedder, settings, cached, keep)
    else:
        found = from_answers(features, latents, groups, annotators, settings, cached, keep)

    # The evidence for the names, a control, and example photos
    found = with_evidence(found, seen, latents, roles, settings, cached)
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
    naming, groups = (latents, roles.namer, roles.checker, class_names), None
    if not roles.namer.generative or cached.stored(name_latents, *naming) is not None:
        groups = cached(name_latents)(*naming).groups
    return asking_cost(features, latents, groups, annotators, settings)


def asking_cost(
    features: FeatureSet,
    latents: Latents,
    groups: Groups | None,
    annotators: Annotators,
    settings: Settings,
) -> tuple[int, Cost]:
    """Return the concepts, and the cost of labelling, judging and (without `groups`) naming."""
    roles, cost = annotators.roles(settings), Cost()
    if groups is None:
        cost = roles.namer.naming_cost(latents.examples)
        groups = {f"{UNNAMED} {j}": [j] for j in range(len(latents.sae.bias))}
    else:
        class_names = ClassNames(features.dataset.classes)
        groups = concepts_to_label(groups, roles.labeller, class_names, settings)
    if groups and (side := roles.labeller.side):
        asked, asking = _as_asked(groups, annotators, settings)
        everywhere = replace(latents, features=features)
        train, test = learning.plan_questions(everywhere, asked, roles.labeller, asking)
        if asking.adaptive:  # Which photos is not known yet, only how many at most.
            most, test = adaptive.allot(train, test, side**2)
            train = [replace(q, rows=torch.arange(len(features.train))[:most]) for q in train]
        cost += roles.labeller.labelling_cost([*train, *test])
    return len(groups), cost + judging_cost(len(groups), roles, features.seen)


def judging_cost(concepts: int, roles: Roles, seen: FeatureSet) -> Cost:
    rows = seen.dataset.labels.argsort()[:_JUDGED_PHOTOS]
    questions = [Question(f"{UNNAMED} {k}", rows, rows[:0]) for k in range(concepts)]
    return roles.judge.labelling_cost(questions) if roles.judge else Cost()


def vocabulary_fits(seen: FeatureSet, roles: Roles, cached: Stages) -> bool:
    """Warn if the namer chooses from a vocabulary that has no words for these photos."""
    fits = not roles.namer.embedder or cached(check_vocabulary)(seen, roles.namer.embedder)
    if not fits and roles.labeller.concepts is None:
        progress.warn(NO_FIT)
    return fits


def with_evidence(
    found: ConceptSet,
    seen: FeatureSet,
    latents: Latents,
    roles: Roles,
    settings: Settings,
    cached: Stages,
) -> ConceptSet:
    if (judge := roles.judge) is None or settings.random_words:
        return found
    names = [concept.name for concept in found.concepts]
    if judge.embedder:
        checks = cached(evidence.score_names)(
            seen, found.layer, names, judge.embedder, roles.independent
        )
    elif seen.regions or judge.concepts is not None:
        checks = cached(evidence.ask_judge)(seen, found.layer, names, judge, roles.independent)
    else:
        groups = {concept.name: concept.latents for concept in found.concepts if concept.latents}
        names = list(groups)
        checks = cached(evidence.ask_judge_across_classes)(
            latents, groups, judge, roles.independent
        )
    checked = dict(zip(names, checks, strict=True))
    return replace(
        found, concepts=[replace(c, evidence=checked.get(c.name)) for c in found.concepts]
    )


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
    held_out = Labels.of_test_photos(scorer, embedder.clip, features.dataset)
    concepts = [Concept(name, groups[name], column=k) for k, name in enumerate(groups)]
    by = describe(settings.annotator)
    return ConceptSet(concepts, layers.pop(""), by, held_out, scorer, controls=layers)


def from_answers(
    features: FeatureSet,
    latents: Latents,
    groups: Groups,
    annotators: Annotators,
    settings: Settings,
    cached: Stages,
    keep: Tensor | None,
    places: Places | None = None,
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
    concepts = [Concept(name, groups[name], column=k) for k, name in enumerate(groups)]
    if places is None:
        layer = cached(learning.learn_from_labels)(features.seen, known, HARD_RIDGE, passes, keep)
    else:  # A table's concept lies where its labels say; any other, where it was named.
        given = [None if labeller.concepts else places.of_latents[c.latents[0]] for c in concepts]
        layer, regions = cached(learning.learn_grounded)(features.seen, known, given, keep)
        concepts = [replace(c, region=region) for c, region in zip(concepts, regions, strict=True)]
    return ConceptSet(
        [concept for concept, ok in zip(concepts, learnable, strict=True) if ok],
        layer.take(learnable),
        by,
        annotated.labels.within(features.dataset.test),
        unanswered=annotated.unanswered,
        learned=dict(zip(groups, learning.latent_aucs(latents, known), strict=True))
        if labeller.concepts
        else {},
    )
