"""M-CBM, as in the paper's figure 1: discover, name, annotate, and learn the concept layer."""

from collections import Counter
from dataclasses import replace
from functools import partial

from mcbm import progress
from mcbm.annotators.naming import has_words
from mcbm.annotators.registry import describe
from mcbm.annotators.task import Task
from mcbm.concepts.concept_set import ConceptSet
from mcbm.concepts.detectors import learn_detectors
from mcbm.concepts.latents import find_exemplars, find_latents
from mcbm.concepts.names import Candidate, Scores
from mcbm.errors import some
from mcbm.features.feature_set import FeatureSet
from mcbm.methods.controls import derangement, random_projection, with_random_words
from mcbm.methods.estimating import dry_run
from mcbm.methods.study import Study
from mcbm.model.concept import Concept, Evidence
from mcbm.model.layer import Layer
from mcbm.runtime.errors import McbmError


def learn(study: Study) -> tuple[FeatureSet, ConceptSet]:
    asked, settings, (namer, labeller, judge, _) = study.asked, study.settings, study.roles
    seen = asked.features.seen

    # 1. Concept extraction
    discovery, latents = find_latents(
        seen, asked.black_box, settings, asked.cached, asked.pinned.discovery
    )
    task = asked.task(asked.features, latents, [])

    # 2. Concept naming
    proposed = namer.propose(task)
    if not (proposed.candidates or labeller.concepts):
        raise McbmError(
            f"No latent got a name ({some(proposed.unanswered) or 'nothing fits'}). Try another "
            "--namer; if replies are cut off, raise --llm.max-tokens."
        )

    # 3. Data set annotation, and 4. the concept layer
    scores = labeller.score(task, proposed.candidates)
    layer, named = _layer(study, scores), scores.candidates

    # The evidence for the names, and example photos
    concepts = [Concept(c.name, c.latents, column=k) for k, c in enumerate(named)]
    if judge and not settings.random_words:
        concepts = list(map(_judged, concepts, judge.judge(task, layer, named)))
    return study.features, ConceptSet(
        concepts,
        layer,
        describe(settings.annotator),
        scores.held_out,
        scores.scorer,
        exemplars=study.cached(find_exemplars)(latents, [c.latents for c in named]),
        discovery=discovery,
        saliency=latents.saliency,
        controls=_controls(study, task, named) if settings.controls else {},
        unanswered=dict(Counter(proposed.unanswered) + Counter(scores.unanswered)),
        learned=scores.learned,
        vocabulary_fits=bool(labeller.concepts) or study.cached(has_words)(seen, namer),
    )


estimate = partial(dry_run, learn)


def _layer(study: Study, scores: Scores) -> Layer:
    assert scores.whole is not None
    progress.say("Fitting a concept layer.")
    seen = study.learning(study.features.seen)
    return study.cached(learn_detectors)(seen, scores.whole, study.settings.layer_passes)


def _judged(concept: Concept, evidence: Evidence | None) -> Concept:
    enough = evidence is not None and evidence.auc is not None and not evidence.too_few
    return replace(concept, admitted=enough).judged(evidence)


def _controls(study: Study, task: Task, named: list[Candidate]) -> dict[str, Layer]:
    labeller, seed, controls = study.roles.labeller, study.settings.seed, {}
    if labeller.embedder and not study.settings.random_words:
        others = zip(named, derangement(len(named), seed).tolist(), strict=True)
        shuffled = [replace(candidate, phrase=named[k].phrase) for candidate, k in others]
        controls["random_words"] = _layer(study, labeller.score(with_random_words(task), named))
        controls["shuffled_names"] = _layer(study, labeller.score(task, shuffled))
    train = study.features.seen.learned
    return controls | {"random_projection": random_projection(train, len(named), seed)}
