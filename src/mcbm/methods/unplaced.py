"""M-CBM on a backbone without a feature map: the paper's names, and whole-photo patterns."""

import math
from dataclasses import replace
from functools import partial

from mcbm.annotators.naming import has_words
from mcbm.annotators.registry import describe
from mcbm.concepts.concept_set import ConceptSet
from mcbm.concepts.labels import Labels
from mcbm.concepts.latents import find_latents
from mcbm.features.feature_set import FeatureSet
from mcbm.grounding import exemplars, lean, patterns
from mcbm.methods import paper
from mcbm.methods.estimating import dry_run
from mcbm.methods.study import Study
from mcbm.recipe import RECIPE


def learn(study: Study) -> tuple[FeatureSet, ConceptSet]:
    """Run the paper's method, and keep latents with no name, or a weak one, as patterns."""
    features = study.features
    settings = study.settings
    cached = study.cached
    seen = study.features.seen
    if study.roles.labeller.concepts or settings.random_words:  # These names stand alone.
        return paper.learn(study)
    discovery = find_latents(seen, study.black_box, settings, cached, study.pinned.discovery)[0]
    overall = patterns.overall_looks(discovery.sae, seen.learned)
    if cached(has_words)(seen, study.roles.namer):
        named = paper.learn(study)[1]
        named = named.take([k for k, concept in enumerate(named.concepts) if not concept.weak])
    else:
        by, none = describe(settings.annotator), Labels.of([], 0)
        named = ConceptSet([], overall, by, none, discovery=discovery, vocabulary_fits=False)
    taken = {latent for concept in named.concepts for latent in concept.latents}
    other_sae = study.as_paid_for is not None
    rest = [latent for latent in range(len(overall.bias)) if other_sae or latent not in taken]
    if not rest:
        return features, named
    words = named.layer.with_softness(math.nan) if named.concepts else None
    kinds = lean.Kinds(words, None, overall.take(rest))
    leaning = lean.Leaning(RECIPE.prices.without_words, 1)
    unnamed = [patterns.overall_concept(discovery.sae, latent) for latent in rest]
    shown = cached(exemplars.top_photos)(seen, overall.take(rest))
    pictures = cached(exemplars.cut_patches)(seen, overall.take(rest), shown)
    return features, replace(
        named,
        concepts=[*named.concepts, *unnamed],
        layer=kinds.layer(leaning, len(seen.dataset.classes)),
        patches={concept.id: urls for concept, urls in zip(unnamed, pictures, strict=True)},
    )


estimate = partial(dry_run, learn)
