"""M-CBM with grounded concepts: detectors of what their names say, and patterns for the rest."""

from collections import Counter
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from mcbm import progress
from mcbm.annotators.annotator import Annotator
from mcbm.annotators.naming import has_words
from mcbm.annotators.registry import describe
from mcbm.annotators.respondent import Unasked
from mcbm.annotators.task import Task
from mcbm.concepts.concept_set import ConceptSet
from mcbm.concepts.latents import find_latents
from mcbm.concepts.names import Candidate
from mcbm.config import Settings
from mcbm.discovery.tuning import Trial
from mcbm.evaluation.fidelity import as_followed
from mcbm.features.feature_set import FeatureSet
from mcbm.features.place import Place
from mcbm.grounding import exemplars, lean, patterns, regions
from mcbm.grounding.gate import learn_gate
from mcbm.grounding.learn import learn_names, learn_words, named_concept
from mcbm.methods.controls import derangement, random_projection, with_random_words
from mcbm.methods.estimating import dry_run
from mcbm.methods.pinned import Pinned
from mcbm.methods.study import Study
from mcbm.model.concept import Concept
from mcbm.model.layer import Layer
from mcbm.recipe import RECIPE
from mcbm.store.stages import Stages
from mcbm.words.vocabulary import Phrase


class Found(NamedTuple):
    """The looks in a study's photos."""

    features: FeatureSet
    """With regions and windows."""
    gated: Place
    every_pattern: Layer
    patterns: patterns.Patterns
    """The most telling, if the user has limited their number."""


def learn(study: Study) -> tuple[FeatureSet, ConceptSet]:
    settings, cached, (namer, labeller, judge, _) = study.settings, study.cached, study.roles

    # 1. Find looks: regions, and patterns in the windows that matter to the black box.
    places = _regions(study.asked)
    shown = find_looks(study.asked, places)
    found = find_looks(study, places) if study.as_paid_for else shown
    task, seen = study.asked.task(shown.features, shown.patterns, places.names), found.features.seen

    # 2. Propose names for them.
    proposed = namer.propose(task)

    # 3. Check the names: score each on photos, and admit those that earn it.
    scores = labeller.score(task, proposed.candidates)

    # 4. Learn a detector for each, keep one for each look that matters, and have it judged.
    learn_from = cached(learn_words)
    stay, words = learn_from(study.learning(shown.features.seen), scores.placed, shown.gated)
    names = [scores.placed[k] for k in stay]
    concepts = [named_concept(name, places.names) for name in names]
    if settings.random_words:
        concepts = [concept.unchecked() for concept in concepts]
    elif words and judge:
        checks = judge.judge(task, words, [name.candidate for name in names])
        concepts = list(map(Concept.judged, concepts, checks))
    if study.as_paid_for:
        _, words = learn_from(study.learning(seen), scores.placed, found.gated, stay)

    # 5. Set what the head pays for words and for patterns, and keep the patterns that it needs.
    discovery, overall = find_latents(
        study.features.seen, study.black_box, _focused(settings), cached
    )
    whole = patterns.overall_looks(discovery.sae, overall.features.learned)
    kinds = lean.Kinds(words, found.patterns.layer, whole)
    given = any(name.candidate.given for name in names)
    layer, leaning, used = _priced(study, found, kinds, discovery.chosen, given)
    concepts += map(found.patterns.concept, range(kinds.counts[1]))
    concepts += [patterns.overall_concept(discovery.sae, j) for j in range(kinds.counts[2])]
    concepts = [replace(concepts[k], column=column) for column, k in enumerate(used)]

    tops, unnamed = cached(exemplars.top_photos)(seen, layer), slice(len(names), None)
    patches = cached(exemplars.cut_patches)(seen, layer.take(unnamed), tops[unnamed])
    taken, lost = {c.name for c in concepts}, (places, proposed, scores)
    return found.features, ConceptSet(
        concepts,
        layer,
        describe(settings.annotator),
        scores.held_out.take(stay),
        exemplars=tops,
        discovery=discovery,
        saliency=overall.saliency,
        controls=_controls(study, task, seen, concepts, layer) if settings.controls else {},
        unanswered=dict(sum((Counter(step.unanswered) for step in lost), Counter[str]())),
        regions=places.regions,
        region_names=places.names,
        region_examples=cached(regions.typical_of_regions)(seen),
        learned=scores.learned,
        vocabulary_fits=bool(names) and proposed.knows_the_field,
        refused=[text for text in proposed.offered if settings.vocabulary and text not in taken],
        lean=leaning,
        patches={c.id: urls for c, urls in zip(concepts[unnamed], patches, strict=True)},
        window_patterns=shown.every_pattern,
        subject_clusters=places.on_subject,
    )


estimate = partial(dry_run, learn)


def find_regions(
    seen: FeatureSet, namer: Annotator | None, seed: int, cached: Stages, pinned: Pinned
) -> regions.NamedRegions:
    if pinned.regions:
        return pinned.regions
    able = namer if namer and cached(has_words)(seen, namer) else None
    clusters = pinned.clusters or cached(regions.cluster_cells)(seen, seed)
    return cached(regions.name_regions)(seen, clusters, able)


def _regions(study: Study) -> regions.NamedRegions:
    seen, how = study.features.seen, (study.settings.seed, study.cached, study.pinned)
    try:
        return find_regions(seen, study.roles.namer, *how)
    except Unasked as unasked:
        study.skipped.append(unasked.cost)
        return find_regions(seen, None, *how)


def find_looks(study: Study, places: regions.NamedRegions) -> Found:
    settings, cached = study.settings, study.cached
    features = study.features.with_regions(places.regions)
    gated = cached(learn_gate)(seen := features.seen, study.black_box)
    learn_anew = partial(cached(patterns.learn_patterns), seen, gated, settings.sae.width)
    every = study.pinned.patterns or learn_anew(settings.seed)
    best = every.take(slice(settings.max_concepts))
    homes = cached(patterns.find_homes)(seen, best, places.names)
    return Found(
        features, gated, every, patterns.Patterns(seen, settings.seed, best, homes, places.names)
    )


def _focused(settings: Settings) -> Settings:
    focus = RECIPE.overall.focus if settings.sae.focus is None else settings.sae.focus
    return replace(settings, sae=replace(settings.sae, focus=focus))


def _priced(
    study: Study, found: Found, kinds: lean.Kinds, chosen: Trial, given: bool
) -> tuple[Layer, float, list[int]]:
    """Return the layer of all kinds, the lean, and which of the kinds' concepts it has.

    Names that were `given`, by a table or as random words, stand alone unless a lean is too.
    """
    seen, settings, cached = found.features.seen, study.settings, study.cached
    wanted = 0 if given and (settings.lean is None or settings.random_words) else settings.lean
    if kinds.words is None:
        if wanted == 0:
            progress.warn("--lean 0 asks for words only, but there are none, so patterns decide.")
        wanted = wanted or RECIPE.prices.without_words
    sae = replace(settings.sae, width=chosen.width, penalty=chosen.penalty, focus=chosen.focus)
    leaning, head = lean.Leaning(0, 0), (settings.head, settings.ncc)
    how = lean.Learning(found.gated, sae, settings.sae.width, settings.seed, *head)
    if settings.follow == "black-box":
        seen = as_followed(study.black_box, seen)
    if wanted != 0:
        leaning = cached(lean.choose_leaning)(seen, kinds.words, how, wanted)
    if kinds.words and not leaning.lean:
        return kinds.words, 0, list(range(len(kinds.words.bias)))
    used = cached(lean.useful_patterns)(seen, kinds, found.gated, leaning, *head)
    return kinds.layer(leaning, len(seen.dataset.classes)).take(used), leaning.lean, used


def _controls(
    study: Study, task: Task, seen: FeatureSet, concepts: list[Concept], layer: Layer
) -> dict[str, Layer]:
    labeller, seed, controls = study.roles.labeller, study.settings.seed, {}
    words = sum(not concept.is_pattern for concept in concepts)
    if words and labeller.embedder and not study.settings.random_words:
        places = [Candidate(Phrase(c.name), [Place.of(c.region)], given=True) for c in concepts]
        random = labeller.score(with_random_words(task), places).placed
        detectors = study.cached(learn_names)(study.learning(seen), random)
        controls["random_words"] = replace(detectors, costs=None, softness=None)
        # A name decides which classes may cite its detector.
        order = [*derangement(words, seed).tolist(), *range(words, len(concepts))]
        controls["shuffled_names"] = replace(layer, costs=layer.take(order).costs)
    return controls | {
        "random_projection": random_projection(seen.learned_pooled, len(concepts), seed)
    }
