"""M-CBM with grounded concepts, each of which reads one region of the photo."""

from collections import Counter
from dataclasses import replace

import torch
from torch import Tensor

from mcbm.annotators.embedding.vocabulary import random_words
from mcbm.annotators.registry import Annotators, Roles, describe
from mcbm.annotators.roles import Cost
from mcbm.backbones.black_box import BlackBox
from mcbm.concepts import evidence, learning, regions, variants
from mcbm.concepts.class_names import ClassNames
from mcbm.concepts.concept_set import ConceptSet
from mcbm.concepts.exemplars import top_photos
from mcbm.concepts.labels import Labels, labelled_test_rows
from mcbm.concepts.latents import Groups, Latents, Places, discover, fit_saliency
from mcbm.concepts.looks import Look, LookScorer
from mcbm.concepts.naming import name_latents
from mcbm.concepts.variants import Variant
from mcbm.config import Settings
from mcbm.features.feature_set import FeatureSet, kept_rows
from mcbm.methods import mcbm
from mcbm.store.stages import Stages, stage


def learn(
    features: FeatureSet,
    black_box: BlackBox,
    annotators: Annotators,
    settings: Settings,
    cached: Stages,
    replicate: int | None,
) -> tuple[FeatureSet, ConceptSet]:
    roles, keep = annotators.roles(settings), kept_rows(features.dataset.n_train, replicate)
    class_names = ClassNames(features.dataset.classes, annotators.vocabulary.texts)

    # 1. The black box's latents
    discovery = cached(discover)(features.seen, black_box, settings.sae, settings.seed)
    discovery = discovery.first(settings.max_concepts)
    saliency = cached(fit_saliency)(features.seen)
    latents = Latents(discovery.sae, features.seen, saliency, settings.seed)

    # 2. Where: regions and their names
    if roles.checker:
        roles.checker.clip.extract.keep_cells()
    fits = mcbm.vocabulary_fits(features.seen, roles, cached)
    clusters = cached(regions.cluster_cells)(features.seen, settings.seed)
    named = cached(regions.name_regions)(features.seen, clusters, roles.namer if fits else None)
    features = features.with_regions(named.regions)
    places = Places(
        named.regions, named.names, cached(variants.place_latents)(latents, features.seen)
    )

    # 3. What: a name for each latent, and 4. its labels and the concept layer
    groups, lost = {}, Counter(named.unanswered)
    found = [Variant([j], region, None) for j, region in enumerate(places.of_latents)]
    scorer = LookScorer(roles.checker, features.seen, named.names) if roles.checker else None
    if not roles.namer.embedder:
        shown = replace(latents, places=places)
        names = cached(name_latents)(shown, roles.namer, roles.checker, class_names)
        groups, lost = names.groups, lost + Counter(names.unanswered)
        found = variants.variants_of(groups, places.of_latents, scorer) if scorer else []
    elif scorer and fits:
        found = cached(variants.name_variants)(latents, scorer, class_names)
        groups = _first_names(found)
    if roles.labeller.embedder or not (groups or roles.labeller.concepts):
        found = variants.merged(found, discovery.sae, black_box, settings.lean)
        scorer = scorer if any(variant.phrase for variant in found) else None
        result = _from_scores(
            features, latents, found, scorer, named, roles, settings, cached, keep
        )
    else:
        groups = mcbm.concepts_to_label(groups, roles.labeller, class_names, settings)
        result = mcbm.from_answers(
            features, latents, groups, annotators, settings, cached, keep, places
        )
        result = mcbm.with_evidence(result, features.seen, latents, roles, settings, cached)
    if settings.controls:
        count, train = len(result.concepts), features.pooled[features.dataset.train]
        result.controls["random_projection"] = learning.random_projection(
            train, count, settings.seed
        )
    return features, replace(
        result,
        discovery=discovery,
        lens=saliency,
        regions=named.regions,
        region_names=named.names,
        region_examples=named.examples,
        exemplars=cached(top_photos)(features.seen, result.layer, saliency),
        unanswered=dict(lost + Counter(result.unanswered)),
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
    clusters, groups = cached(regions.cluster_cells)(seen, settings.seed), None
    cost = roles.namer.region_naming_cost(regions.region_examples(seen, clusters))
    if not cost.calls:
        fits = mcbm.vocabulary_fits(seen, roles, cached)
        named = cached(regions.name_regions)(seen, clusters, roles.namer if fits else None)
        placed = features.with_regions(named.regions).seen
        places = Places(named.regions, named.names, cached(variants.place_latents)(latents, placed))
        naming = (replace(latents, places=places), roles.namer, roles.checker, class_names)
        if embedder := roles.namer.embedder:
            scorer = LookScorer(embedder, placed, named.names)
            found = cached(variants.name_variants)(latents, scorer, class_names) if fits else []
            groups = _first_names(found)
        elif not roles.namer.generative or cached.stored(name_latents, *naming) is not None:
            groups = cached(name_latents)(*naming).groups
    count, rest = mcbm.asking_cost(features, latents, groups, annotators, settings)
    if roles.labeller.embedder and roles.namer.embedder and groups is not None:
        count = len(found) or len(sae.bias)
        rest = mcbm.judging_cost(count, roles, seen)
    return count, cost + rest


def _first_names(found: list[Variant]) -> Groups:
    """Merge the latents that have the same best name, for a labeller that is paid per concept."""
    best = {v.latents[0]: v.phrase.text for v in reversed(found) if v.phrase}
    groups: Groups = {}
    for latent, name in sorted(best.items()):
        groups.setdefault(name, []).append(latent)
    return groups


def _from_scores(
    features: FeatureSet,
    latents: Latents,
    found: list[Variant],
    scorer: LookScorer | None,
    named: regions.NamedRegions,
    roles: Roles,
    settings: Settings,
    cached: Stages,
    keep: Tensor | None,
) -> ConceptSet:
    seen, fit, by = features.seen, cached(variants.learn_variants), describe(settings.annotator)
    everything = fit(latents, seen, found, scorer, settings.lean, None)
    useful = cached(variants.useful_variants)(seen, found, everything, settings.head.balance)
    found = [found[k] for k in useful]
    layer = (
        everything.take(useful)
        if keep is None
        else fit(latents, seen, found, scorer, settings.lean, keep)
    )
    result = ConceptSet(
        variants.concepts_of(found, named.names), layer, by, Labels.of([], len(found))
    )
    if scorer is None:
        return result
    if settings.controls or settings.random_words:
        where = [variant.region for variant in found]
        random = cached(variants.learn_random_words)(scorer, where, settings.seed, keep)
    if settings.random_words:
        words = zip(result.concepts, random_words(len(found), settings.seed), strict=True)
        concepts = [replace(c, name=word, look=None, unnamed=False) for c, word in words]
        return replace(result, concepts=concepts, layer=random)
    if settings.controls:
        others = variants.shuffled(found, settings.seed)
        result.controls["random_words"] = random
        result.controls["shuffled_names"] = fit(latents, seen, others, scorer, settings.lean, keep)
    looks = {k: variant.look for k, variant in enumerate(found) if variant.phrase}
    own = layer.take(list(looks))
    if roles.judge and roles.judge.embedder:
        judge = (
            scorer
            if roles.judge is roles.checker
            else replace(scorer, embedder=roles.judge.embedder)
        )
        checks = cached(evidence.score_looks)(judge, own, list(looks.values()), roles.independent)
    else:
        names = [phrase.text for phrase, _ in looks.values()]
        checks = cached(evidence.ask_judge)(seen, own, names, roles.judge, roles.independent)
    checked = dict(zip(looks, checks, strict=True))
    concepts = [replace(c, evidence=checked.get(k)) for k, c in enumerate(result.concepts)]
    held_out = cached(_label_test_photos)(features, scorer, list(looks.items()), len(found))
    return replace(result, concepts=concepts, held_out=held_out)


@stage("test-labels", version=2)
def _label_test_photos(
    features: FeatureSet, scorer: LookScorer, looks: list[tuple[int, Look]], concepts: int
) -> Labels:
    rows = labelled_test_rows(features.dataset)
    chances = scorer.chances([look for _, look in looks], scorer.view(features, rows))
    chances *= features.visibility(rows, [region for _, (_, region) in looks])
    chances = chances.masked_fill((chances > 0.25) & (chances < 0.5), torch.nan)
    return Labels.of(
        ((k, rows, own) for (k, _), own in zip(looks, chances.T, strict=True)), concepts
    )
