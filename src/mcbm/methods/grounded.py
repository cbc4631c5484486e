"""M-CBM with grounded concepts: detectors of what their names say, and patterns for the rest."""

from collections import Counter
from dataclasses import replace

from torch import Tensor

from mcbm import progress
from mcbm.annotators.registry import Annotators, Roles, describe
from mcbm.annotators.roles import Cost
from mcbm.backbones.black_box import BlackBox
from mcbm.concepts import learning
from mcbm.concepts.concept_set import ConceptSet
from mcbm.concepts.latents import find_latents
from mcbm.concepts.naming import has_words
from mcbm.config import Settings
from mcbm.discovery.tuning import Trial
from mcbm.features.feature_set import FeatureSet, kept_rows
from mcbm.features.regions import WINDOWS
from mcbm.grounding import exemplars, lean, regions
from mcbm.grounding.learn import learn_detectors, named_concept, pattern_concept, pattern_layer
from mcbm.grounding.sources import Source, Study
from mcbm.methods.estimating import dry_run
from mcbm.model.concept import Concept
from mcbm.model.layer import Layer
from mcbm.store.stages import Stages

_FOCUS = 0.9


def learn(
    features: FeatureSet,
    black_box: BlackBox,
    annotators: Annotators,
    settings: Settings,
    cached: Stages,
    replicate: int | None,
) -> tuple[FeatureSet, ConceptSet]:
    roles, keep = annotators.roles(settings), kept_rows(features.dataset.n_train, replicate)

    # 1. The black box's latents, and the photos' regions
    discovery, latents = find_latents(features.seen, black_box, _focused(settings), cached)
    places = find_regions(features.seen, roles, settings, cached)
    features = features.with_regions(places.regions)
    seen, study = (
        features.seen,
        Study(features, places.names, latents, annotators, settings, cached),
    )
    namer, labeller, judge = study.sources()

    # 2. Propose names, 3. score them, and 4. admit those that earn it
    candidates, unnamed = namer.propose()
    scores = labeller.score(candidates)
    passed = labeller.admit(scores.names)
    kept = [k for k, name in enumerate(scores.names) if passed[k] or name.candidate.given]
    names = [scores.names[k] for k in kept]

    # 5. Learn a detector for each name, and have it judged
    words = cached(learn_detectors)(seen, names, keep) if names else None
    real = not settings.random_words
    concepts = [named_concept(scores.names[k], passed[k] and real, places.names) for k in kept]
    if words and judge and real:
        checks = zip(concepts, judge.judge(words, names), strict=True)
        concepts = [replace(concept, evidence=evidence) for concept, evidence in checks]

    # 6. Patterns, where words run out. A table's names, or random ones, stand alone.
    prescribed = any(name.candidate.given for name in names)
    wanted = 0 if prescribed and (settings.lean is None or not real) else settings.lean
    layer, leaning, used = _with_patterns(study, words, discovery.chosen, wanted)
    shown = cached(exemplars.top_photos)(seen, layer, latents.saliency)
    examples = shown[len(names) :]
    homes = zip(used, cached(exemplars.place_patterns)(seen, examples), strict=True)
    patterns = [pattern_concept(latents, latent, home, places.names) for latent, home in homes]
    patches = zip(patterns, cached(exemplars.cut_patches)(seen, examples), strict=True)
    concepts = [replace(concept, column=k) for k, concept in enumerate([*concepts, *patterns])]

    lost = Counter(places.unanswered) + Counter(unnamed) + Counter(scores.unanswered)
    return features, ConceptSet(
        concepts,
        layer,
        describe(settings.annotator),
        scores.held_out.take(kept),
        exemplars=shown,
        discovery=discovery,
        saliency=latents.saliency,
        controls=_controls(study, labeller, concepts, layer, keep) if settings.controls else {},
        unanswered=dict(lost),
        regions=features.regions,
        region_names=places.names,
        region_examples=cached(regions.typical_of_regions)(seen),
        learned=scores.learned,
        vocabulary_fits=bool(names) and namer.knows_the_field(),
        refused=_refused(study, concepts) if settings.vocabulary else [],
        lean=leaning,
        patches={pattern.id: urls for pattern, urls in patches},
    )


def find_regions(
    seen: FeatureSet, roles: Roles, settings: Settings, cached: Stages
) -> regions.NamedRegions:
    if roles.checker:
        roles.checker.clip.extract.keep_cells()
    fits = cached(has_words)(seen, roles.namer)
    clusters = cached(regions.cluster_cells)(seen, settings.seed)
    places = cached(regions.name_regions)(seen, clusters, roles.namer if fits else None)
    return replace(places, regions=replace(places.regions, windows=WINDOWS * bool(roles.checker)))


def estimate(
    features: FeatureSet,
    black_box: BlackBox,
    annotators: Annotators,
    settings: Settings,
    cached: Stages,
) -> tuple[int, Cost]:
    return dry_run(learn, features, black_box, annotators, _focused(settings), cached, True)


def _refused(study: Study, concepts: list[Concept]) -> list[str]:
    """Return the phrases of a user's vocabulary that are no concept, if names came from it."""
    names, chose = {concept.name for concept in concepts}, study.roles.namer is study.roles.checker
    return [text for text in study.annotators.vocabulary.texts if chose and text not in names]


def _focused(settings: Settings) -> Settings:
    """Patterns decide alone where words run out, so they must be what the black box decides by.

    Left to itself, the autoencoder spends most latents on what the black box's head ignores.
    """
    focus = _FOCUS if settings.sae.focus is None else settings.sae.focus
    return replace(settings, sae=replace(settings.sae, focus=focus))


def _with_patterns(
    study: Study, words: Layer | None, chosen: Trial, leaning: float | None
) -> tuple[Layer, float, list[int]]:
    """Return the layer of both kinds, the lean, and the latents of its patterns."""
    seen, settings, cached = study.features.seen, study.settings, study.cached
    balance = settings.head.balance
    if words is None:
        if leaning == 0:
            progress.warn("--lean 0 asks for words only, but there are none, so patterns decide.")
        leaning = leaning or lean.WITHOUT_WORDS
    elif leaning is None:
        sae = replace(settings.sae, width=chosen.width, penalty=chosen.penalty, focus=chosen.focus)
        leaning = cached(lean.choose_lean)(seen, words, sae, settings.seed, balance)
    if words and not leaning:
        return words, 0, []
    patterns = pattern_layer(study.latents.sae, study.latents.features.train)
    layer = lean.both_kinds(words, patterns, len(seen.dataset.classes), leaning)
    count = len(layer.bias) - len(patterns.bias)
    used = cached(lean.useful_patterns)(seen, layer, count, balance)
    return layer.take([*range(count), *(count + latent for latent in used)]), leaning, used


def _controls(
    study: Study, labeller: Source, concepts: list[Concept], layer: Layer, keep: Tensor | None
) -> dict[str, Layer]:
    seen, seed, controls = study.features.seen, study.settings.seed, {}
    words = sum(not concept.is_pattern for concept in concepts)
    wanted = words and not study.settings.random_words
    if random := labeller.random_words([concept.region for concept in concepts] * bool(wanted)):
        detectors = study.cached(learn_detectors)(seen, random, keep)
        controls["random_words"] = replace(detectors, costs=None, softness=None)
        # A name decides which classes may cite its detector.
        order = [*learning.derangement(words, seed).tolist(), *range(words, len(concepts))]
        controls["shuffled_names"] = replace(layer, costs=layer.take(order).costs)
    train = seen.pooled[seen.dataset.train]
    return controls | {"random_projection": learning.random_projection(train, len(concepts), seed)}
