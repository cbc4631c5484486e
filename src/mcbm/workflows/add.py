"""Learning a concept that a user adds, from a phrase or from example photos."""

from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from mcbm import maths, progress
from mcbm.annotators.embedding.annotator import EmbeddingAnnotator
from mcbm.annotators.embedding.clip import Clip
from mcbm.annotators.embedding.vocabulary import Phrase, Vocabulary, load_vocabulary
from mcbm.annotators.registry import parse
from mcbm.concepts import labels, probes
from mcbm.concepts.concept_set import ConceptSet
from mcbm.concepts.labels import Labels
from mcbm.config import SIGLIP, Compute, Settings
from mcbm.data.crops import without_patient_data
from mcbm.data.photos import Photos, check_photos
from mcbm.features.feature_set import FeatureSet
from mcbm.grounding import admit
from mcbm.grounding.costs import costs_of
from mcbm.grounding.learn import learn_detectors, named_concept
from mcbm.grounding.propose import Candidate
from mcbm.grounding.score import score_answers, score_phrases
from mcbm.grounding.scorer import PhraseScorer
from mcbm.model.concept import Concept
from mcbm.model.layer import Targets, calibrated, described, fit_logits
from mcbm.store.files import atomic
from mcbm.store.run import Folder
from mcbm.store.stages import Stages, stage
from mcbm.workflows.saved import Fitted, read_fitted, read_saved

EXAMPLES = "examples"
_COUNTER_EXAMPLES = 2000


def image_text_model(settings: Settings) -> str:
    """Return the run's own image-text model, or the default one: an edit never pays for labels."""
    kind, model = parse(settings.annotator)
    return model if kind == "siglip" else SIGLIP


def vocabulary_of(fitted: Fitted) -> Vocabulary:
    """Return the fit's vocabulary. If it stored none, load the one that its settings name."""
    file = Path(fitted.settings["vocabulary"] or "")
    return fitted.vocabulary or load_vocabulary(
        fitted.settings["domain"], file if file.is_file() else None
    )


def keep_examples(run: Folder, paths: list[Path]) -> list[str]:
    """Copy photos into the run, and return their names there."""
    if not paths:
        return []
    reading = read_fitted(run, read_saved(run)).dataset.photos.reading
    digests = check_photos(paths, reading=reading)
    for path, digest in digests.items():
        with atomic(run.path / EXAMPLES / digest) as copy:
            copy.write_bytes(without_patient_data(path, reading))
    return sorted(set(digests.values()))


def learn_added(
    run: Folder,
    fitted: Fitted,
    features: FeatureSet,
    settings: Settings,
    cached: Stages,
    name: str,
    examples: list[str],
    region_names: list[str | None],
) -> ConceptSet:
    rectify = fitted.draft.layer.floor is not None
    if examples:
        files = [run.path / EXAMPLES / file for file in examples]
        photos = Photos.of(files, features.dataset.photos.reading)
        return cached(_from_examples)(features.seen, name, photos, rectify)
    model, precision = image_text_model(settings), Compute(precision=settings.precision)
    vocabulary, learn = vocabulary_of(fitted), cached(_from_phrase)
    return learn(features, name, model, precision, fitted.int8, vocabulary, rectify, region_names)


@stage("added", version=4)
def _from_phrase(
    features: FeatureSet,
    name: str,
    model: str,
    compute: Compute,
    int8: bool,
    vocabulary: Vocabulary,
    rectify: bool,
    region_names: list[str | None],
) -> ConceptSet:
    dataset, clip = features.dataset, Clip(model, replace(compute, device=str(features.device)))
    if int8:
        clip.use_int8()
    annotator = EmbeddingAnnotator(clip, dataset, vocabulary)
    if features.regions:
        return _grounded_phrase(name, PhraseScorer(annotator, features.seen, region_names))
    scorer, embeddings = annotator.scorer([name]), annotator.embeddings
    ternary = labels.ternary_targets(scorer, embeddings)
    graded = labels.graded_targets(scorer, embeddings, dataset.n_train)
    added = _learn(name, features, features.train, graded, ternary, labels.GRADED_RIDGE, rectify)
    return replace(added, held_out=Labels.of_test_photos(scorer, clip, dataset), scorer=scorer)


def _grounded_phrase(name: str, scorer: PhraseScorer) -> ConceptSet:
    """Score and admit the phrase as a fit would, but learn it even if it is not admitted."""
    seen, phrase = scorer.seen, scorer.embedder.vocabulary.phrase_for(name)
    (scored,) = score_phrases(scorer, [Candidate(phrase, [scorer.place(phrase)], given=True)])
    (admitted,) = admit.admit_phrases(scorer, [scored])
    if not admitted:
        progress.warn(
            f"{name!r} was not clearly seen in the photos, so it does not count as a word. "
            "Teach it, or undo it."
        )
    if scored.in_windows is not None and not seen.pool.windows:  # The model has only regions.
        places, _ = probes.best_places(seen, scored.rows, scored.chances[:, None])
        scored = replace(scored, reads=places, in_windows=None)
    layer = replace(learn_detectors(seen, [scored], None), softness=None)
    concept = replace(named_concept(scored, admitted, scorer.region_names), name=name)
    return ConceptSet([concept], layer, "", Labels.of([], 1))


@stage("added", version=2)
def _from_examples(seen: FeatureSet, name: str, photos: Photos, rectify: bool) -> ConceptSet:
    """Learn a concept that is present in the examples, and absent in random training photos."""
    present, digests = seen.extractor()(photos), seen.dataset.photos.digests
    if seen.regions:
        present = torch.cat([present, seen.extractor()(photos, seen.regions).flatten(1)], dim=1)
    rows = maths.sample_rows(seen.dataset.n_train, _COUNTER_EXAMPLES).tolist()
    x = torch.cat([present, seen.vectors[[r for r in rows if digests[r] not in photos.digests]]])
    flags = (torch.arange(len(x)) < len(present)).float()[:, None]
    if seen.regions:
        both = replace(seen, vectors=x, dataset=replace(seen.dataset, n_train=len(x)))
        known = Labels.of([(0, torch.arange(len(x)), flags[:, 0])], 1)
        (scored,) = score_answers(both, [Candidate(Phrase(name), [], given=True)], known)
        place, y = scored.reads[0], scored.chances[:, None]
        fit = probes.regress(both.read(scored.rows, place), y, scored.ridge)
        layer = probes.layer_of(both, place, fit.weight.T).standardised(seen.train)
        layer = described(layer, x, known)
        (admitted,) = admit.learnable(both, [scored])
        concept = Concept(name, region=place.region, admitted=admitted)
        layer = replace(layer, costs=costs_of(layer, seen))
        return ConceptSet([concept], layer, "", Labels.of([], 1))
    ridge = labels.HARD_RIDGE * len(x) / (2 * len(present))  # Fewer examples, a stronger penalty.
    return _learn(name, seen, x, flags.__getitem__, flags.__getitem__, ridge, rectify)


def _learn(
    name: str,
    features: FeatureSet,
    x: Tensor,
    targets: Targets,
    known: Targets,
    ridge: float,
    rectify: bool,
) -> ConceptSet:
    whitener = maths.Whitener(x, torch.device("cpu"))
    weight, bias = fit_logits(x, targets, whitener, ridge, Settings.layer_passes)
    layer = calibrated(weight, bias, x, known, rectify).standardised(features.train)
    return ConceptSet([Concept(name)], layer, "", Labels.of([], 1))
