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
from mcbm.features.place import Place
from mcbm.features.regions import WINDOW_COUNT
from mcbm.grounding import exemplars, lean, patterns, regions
from mcbm.grounding.gate import learn_gate
from mcbm.grounding.learn import learn_detectors, named_concept
from mcbm.grounding.sifting import sift_names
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

    # 1. Latents of the whole photo, the photos' regions, and patterns in the windows that matter
    discovery, overall = find_latents(features.seen, black_box, _focused(settings), cached)
    places = find_regions(features.seen, roles, settings, cached)
    features = features.with_regions(places.regions)
    seen = features.seen
    gated = cached(learn_gate)(seen, black_box)
    found = cached(patterns.learn_patterns)(seen, gated, settings.sae.width, settings.seed)
    placed = found.take(slice(settings.max_concepts))
    homes = cached(patterns.find_homes)(seen, placed, places.names)
    latents = patterns.WindowLatents(seen, settings.seed, placed, homes, places.names)
    study = Study(features, places.names, latents, annotators, settings, cached)
    namer, labeller, judge = study.sources()

    # 2. Propose names, 3. score them, and 4. admit those that earn it
    candidates, unnamed = namer.propose()
    scores = labeller.score(candidates)
    passed = labeller.admit(scores.names)
    kept = [k for k, name in enumerate(scores.names) if passed[k] or name.candidate.given]
    names = [scores.names[k] for k in kept]

    # 5. Learn a detector for each name, keep one for each look that matters, and have it judged
    words = cached(learn_detectors)(seen, names, keep) if names else None
    if words:
        stay, words = cached(sift_names)(seen, words, names, gated)
        kept, names = [kept[k] for k in stay], [names[k] for k in stay]
    real = not settings.random_words
    concepts = [named_concept(scores.names[k], passed[k] and real, places.names) for k in kept]
    if words and judge and real:
        checks = zip(concepts, judge.judge(words, names), strict=True)
        concepts = [replace(concept, evidence=evidence) for concept, evidence in checks]

    # 6. Patterns, where words run out. A table's names, or random ones, stand alone.
    prescribed = any(name.candidate.given for name in names)
    wanted = 0 if prescribed and (settings.lean is None or not real) else settings.lean
    kinds = lean.Kinds(words, placed, patterns.overall_looks(discovery.sae, overall.features.train))
    layer, leaning, used = _with_patterns(study, kinds, gated, discovery.chosen, wanted)
    concepts += map(latents.concept, range(len(placed.bias)))
    concepts += [patterns.overall_concept(discovery.sae, j) for j in range(len(discovery.sae.bias))]
    concepts = [replace(concepts[k], column=column) for column, k in enumerate(used)]
    shown, unnamed_ones = cached(exemplars.top_photos)(seen, layer), slice(len(names), None)
    pictures = cached(exemplars.cut_patches)(seen, layer.take(unnamed_ones), shown[unnamed_ones])

    lost = Counter(places.unanswered) + Counter(unnamed) + Counter(scores.unanswered)
    return features, ConceptSet(
        concepts,
        layer,
        describe(settings.annotator),
        scores.held_out.take(kept),
        exemplars=shown,
        discovery=discovery,
        saliency=overall.saliency,
        controls=_controls(study, labeller, concepts, layer, keep) if settings.controls else {},
        unanswered=dict(lost),
        regions=features.regions,
        region_names=places.names,
        region_examples=cached(regions.typical_of_regions)(seen),
        learned=scores.learned,
        vocabulary_fits=bool(names) and namer.knows_the_field(),
        refused=_refused(study, concepts) if settings.vocabulary else [],
        lean=leaning,
        patches={c.id: urls for c, urls in zip(concepts[unnamed_ones], pictures, strict=True)},
        window_patterns=found,
        subject_clusters=cached(regions.cluster_cells)(overall.features, settings.seed).on_subject,
    )


def find_regions(
    seen: FeatureSet, roles: Roles, settings: Settings, cached: Stages
) -> regions.NamedRegions:
    if roles.checker:
        roles.checker.clip.extract.keep_cells()
    fits = cached(has_words)(seen, roles.namer)
    clusters = cached(regions.cluster_cells)(seen, settings.seed)
    places = cached(regions.name_regions)(seen, clusters, roles.namer if fits else None)
    return replace(places, regions=replace(places.regions, windows=WINDOW_COUNT))


def estimate(
    features: FeatureSet,
    black_box: BlackBox,
    annotators: Annotators,
    settings: Settings,
    cached: Stages,
) -> tuple[int, Cost]:
    return dry_run(learn, features, black_box, annotators, settings, cached)


def _refused(study: Study, concepts: list[Concept]) -> list[str]:
    """Return the phrases of a user's vocabulary that are no concept, if names came from it."""
    names, chose = {concept.name for concept in concepts}, study.roles.namer is study.roles.checker
    return [text for text in study.annotators.vocabulary.texts if chose and text not in names]


def _focused(settings: Settings) -> Settings:
    """Whole-photo patterns are for accuracy, so they must be what the black box decides by.

    Left to itself, the autoencoder spends most latents on what the black box's head ignores.
    """
    focus = _FOCUS if settings.sae.focus is None else settings.sae.focus
    return replace(settings, sae=replace(settings.sae, focus=focus))


def _with_patterns(
    study: Study, kinds: lean.Kinds, gated: Place, chosen: Trial, wanted: float | None
) -> tuple[Layer, float, list[int]]:
    """Return the layer of all kinds, the lean, and which of the kinds' concepts it has."""
    seen, settings, cached = study.features.seen, study.settings, study.cached
    if kinds.words is None:
        if wanted == 0:
            progress.warn("--lean 0 asks for words only, but there are none, so patterns decide.")
        wanted = wanted or lean.WITHOUT_WORDS
    sae = replace(settings.sae, width=chosen.width, penalty=chosen.penalty, focus=chosen.focus)
    how = lean.Learning(gated, sae, settings.sae.width, settings.seed)
    leaning, balance = lean.Leaning(0, 0), settings.head.balance
    if wanted != 0:
        leaning = cached(lean.choose_leaning)(seen, kinds.words, how, wanted, balance)
    if kinds.words and not leaning.lean:
        return kinds.words, 0, list(range(len(kinds.words.bias)))
    used = cached(lean.useful_patterns)(seen, kinds, gated, leaning, balance)
    return kinds.layer(leaning, len(seen.dataset.classes)).take(used), leaning.lean, used


def _controls(
    study: Study, labeller: Source, concepts: list[Concept], layer: Layer, keep: Tensor | None
) -> dict[str, Layer]:
    seen, seed, controls = study.features.seen, study.settings.seed, {}
    words = sum(not concept.is_pattern for concept in concepts)
    wanted = words and not study.settings.random_words
    places = [Place.of(concept.region) for concept in concepts] * bool(wanted)
    if random := labeller.random_words(places):
        detectors = study.cached(learn_detectors)(seen, random, keep)
        controls["random_words"] = replace(detectors, costs=None, softness=None)
        # A name decides which classes may cite its detector.
        order = [*learning.derangement(words, seed).tolist(), *range(words, len(concepts))]
        controls["shuffled_names"] = replace(layer, costs=layer.take(order).costs)
    train = seen.pooled[seen.dataset.train]
    return controls | {"random_projection": learning.random_projection(train, len(concepts), seed)}
