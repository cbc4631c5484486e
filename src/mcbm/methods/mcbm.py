"""M-CBM, as in the paper's figure 1: discover, name, annotate, and learn the concept layer."""

from collections import Counter
from dataclasses import replace
from functools import partial

from torch import Tensor

from mcbm.annotators.embedding.annotator import EmbeddingAnnotator
from mcbm.annotators.registry import Annotators, Roles, describe
from mcbm.backbones.black_box import BlackBox
from mcbm.concepts import evidence, learning
from mcbm.concepts.class_names import ClassNames
from mcbm.concepts.concept_set import ConceptSet
from mcbm.concepts.labels import HARD_RIDGE, Labels
from mcbm.concepts.latents import Groups, Latents, find_exemplars, find_latents
from mcbm.concepts.naming import has_words, name_latents
from mcbm.config import Settings
from mcbm.features.feature_set import FeatureSet, kept_rows
from mcbm.methods.estimating import dry_run
from mcbm.model.concept import Concept
from mcbm.store.stages import Stages

_LEAN = 0.5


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
    discovery, latents = find_latents(seen, black_box, settings, cached)

    # 2. Concept naming
    fits = cached(has_words)(seen, roles.namer) or roles.labeller.concepts is not None
    named = cached(name_latents)(latents, roles.namer, roles.checker, class_names)
    groups = learning.concepts_to_label(named.groups, roles.labeller, class_names, settings)

    # 3. Data set annotation, and 4. the concept layer
    if isinstance(roles.labeller, EmbeddingAnnotator):
        concept_set = _from_scores(
            features, latents, groups, roles.labeller, settings, cached, keep
        )
    else:
        concept_set = _from_answers(features, latents, groups, annotators, settings, cached, keep)

    # The evidence for the names, a control, and example photos
    concept_set = _with_evidence(concept_set, seen, latents, roles, settings, cached)
    if settings.controls:
        projection = learning.random_projection(
            seen.train, len(concept_set.concepts), settings.seed
        )
        concept_set.controls["random_projection"] = projection
    return features, replace(
        concept_set,
        discovery=discovery,
        saliency=latents.saliency,
        vocabulary_fits=fits,
        exemplars=cached(find_exemplars)(latents, groups),
        unanswered=dict(Counter(concept_set.unanswered) + Counter(named.unanswered)),
    )


estimate = partial(dry_run, learn)


def _with_evidence(
    concept_set: ConceptSet,
    seen: FeatureSet,
    latents: Latents,
    roles: Roles,
    settings: Settings,
    cached: Stages,
) -> ConceptSet:
    if (judge := roles.judge) is None or settings.random_words:
        return concept_set
    names = [concept.name for concept in concept_set.concepts]
    if isinstance(judge, EmbeddingAnnotator):
        checks = cached(evidence.score_names)(
            seen, concept_set.layer, names, judge, roles.independent
        )
    elif judge.concepts is not None:
        checks = cached(evidence.ask_judge)(
            seen, concept_set.layer, names, judge, roles.independent
        )
    else:
        groups = {
            concept.name: concept.latents for concept in concept_set.concepts if concept.latents
        }
        names = list(groups)
        checks = cached(evidence.ask_judge_across_classes)(
            latents, groups, judge, roles.independent
        )
    checked = dict(zip(names, checks, strict=True))
    judged = {
        name for name, verdict in checked.items() if verdict.auc is not None and not verdict.too_few
    }
    concepts = [
        replace(c, evidence=checked.get(c.name), admitted=c.name in judged)
        for c in concept_set.concepts
    ]
    return replace(concept_set, concepts=concepts)


def _from_scores(
    features: FeatureSet,
    latents: Latents,
    groups: Groups,
    embedder: EmbeddingAnnotator,
    settings: Settings,
    cached: Stages,
    keep: Tensor | None,
) -> ConceptSet:
    """Learn the concepts, and the controls too, from an image-text model's free labels."""
    # Random words go without the latents, as the paper's go without reference photos.
    random = embedder.random_scorer(len(groups), settings.seed), 0.0
    lean = _LEAN if settings.lean is None else settings.lean
    scorer, lean = random if settings.random_words else (embedder.scorer(list(groups)), lean)
    wanted = {"": (scorer, lean)}
    if settings.controls and not settings.random_words:
        shuffled = scorer.take(learning.derangement(len(groups), settings.seed))
        wanted |= {"random_words": random, "shuffled_names": (shuffled, lean)}
    fit = cached(learning.learn_from_scores)
    layers = {
        name: fit(latents, groups, embedder, *arguments, settings.layer_passes, keep)
        for name, arguments in wanted.items()
    }
    held_out = Labels.of_test_photos(scorer, embedder.clip, features.dataset)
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
    answered = learning.ask_labeller(features, latents, groups, annotators, settings, cached)
    learn_layer, passes = cached(learning.learn_from_labels), settings.layer_passes
    layer = learn_layer(features.seen, answered.train, HARD_RIDGE, passes, keep)
    concepts = [Concept(name, groups[name], column=k) for k, name in enumerate(groups)]
    return ConceptSet(
        [concept for concept, ok in zip(concepts, answered.learnable, strict=True) if ok],
        layer.take(answered.learnable),
        describe(settings.annotator),
        answered.test,
        unanswered=answered.unanswered,
        learned=answered.learned,
    )
