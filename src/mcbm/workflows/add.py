"""Learning a concept that a user adds, from a phrase or from example photos."""

from dataclasses import replace
from pathlib import Path

import torch

from mcbm import maths, progress
from mcbm.annotators.registry import parse
from mcbm.concepts.concept_set import ConceptSet
from mcbm.concepts.corrections import corrected
from mcbm.concepts.detectors import Labelled, learn_detectors
from mcbm.concepts.graded import Graded, scored_photos
from mcbm.concepts.labels import Labels
from mcbm.concepts.names import Candidate
from mcbm.config import SIGLIP, Compute, Settings
from mcbm.data.crops import without_patient_data
from mcbm.data.dataset import Dataset
from mcbm.data.photos import Photos, check_photos
from mcbm.errors import counted
from mcbm.features.feature_set import FeatureSet
from mcbm.features.place import PHOTO, WINDOWS
from mcbm.grounding import admit
from mcbm.grounding.costs import costs_of
from mcbm.grounding.learn import learn_names, named_concept
from mcbm.grounding.score import in_best_region, score_answers, score_phrases
from mcbm.grounding.scorer import PhraseScorer
from mcbm.model.concept import Concept
from mcbm.recipe import RECIPE
from mcbm.runtime.errors import McbmError
from mcbm.store.files import atomic
from mcbm.store.run import Folder
from mcbm.store.stages import Stages, stage
from mcbm.words.clip import Clip
from mcbm.words.embedder import Embedder
from mcbm.words.vocabulary import Phrase, Vocabulary, load_vocabulary
from mcbm.workflows.saved import Fitted, read_fitted, read_saved

EXAMPLES = "examples"
_COUNTER_EXAMPLES = 2000
_NO_EXAMPLES = "All its examples are test photos or are excluded. Give training photos, or others."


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


class NoExamplesError(McbmError):
    """None of a concept's example photos may be learned from."""


def _barred(dataset: Dataset) -> set[str]:
    return {*dataset.photos.digests[dataset.test], *dataset.hidden}


def keep_examples(run: Folder, paths: list[Path]) -> tuple[list[str], int]:
    """Copy photos into the run. Return their names there, and how many are left out."""
    if not paths:
        return [], 0
    saved = read_saved(run)
    dataset = corrected(read_fitted(run, saved).dataset, saved.corrections)
    photos, barred = dataset.photos, _barred(dataset)
    digests = check_photos(paths, reading=photos.reading)
    kept = {path: digest for path, digest in digests.items() if photos.find(path) not in barred}
    if not kept:
        raise NoExamplesError(_NO_EXAMPLES)
    if left_out := len(digests) - len(kept):
        progress.say(
            f"{counted(left_out, 'example')} left out: test photos and excluded photos must not "
            "shape the model."
        )
    for path, digest in kept.items():
        with atomic(run.path / EXAMPLES / digest) as copy:
            copy.write_bytes(without_patient_data(path, photos.reading))
    return sorted(set(kept.values())), left_out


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
        barred = _barred(features.dataset)
        if not (files := [run.path / EXAMPLES / file for file in examples if file not in barred]):
            raise NoExamplesError(_NO_EXAMPLES)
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
    embedder = Embedder(clip, dataset, vocabulary)
    if features.regions:
        return _grounded_phrase(name, PhraseScorer(embedder, features.seen, region_names))
    scorer = embedder.scorer([name])
    layer = learn_detectors(features.seen, scored_photos(Graded(embedder, scorer)), rectify=rectify)
    return ConceptSet(
        [Concept(name)], layer, "", Labels.of_test_photos(scorer, clip, dataset), scorer
    )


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
    if scored.reads == [WINDOWS] and not seen.pool.windows:
        scored = in_best_region(seen, scored)
    layer = replace(learn_names(seen, [scored]), softness=None)
    concept = replace(named_concept(scored, scorer.region_names), name=name, admitted=admitted)
    return ConceptSet([concept], layer, "", Labels.of([], 1))


@stage("added", version=2)
def _from_examples(seen: FeatureSet, name: str, photos: Photos, rectify: bool) -> ConceptSet:
    """Learn a concept that is present in the examples, and absent in random training photos."""
    present, digests = seen.extractor()(photos), seen.dataset.photos.digests
    if seen.regions:
        present = torch.cat([present, seen.extractor()(photos, seen.regions).flatten(1)], dim=1)
    rows = maths.sample_rows(seen.dataset.n_train, _COUNTER_EXAMPLES)
    others = [r for r in rows[seen.dataset.used[rows]].tolist() if digests[r] not in photos.digests]
    both = seen.of_vectors(torch.cat([present, seen.vectors[others]]))
    every = torch.arange(len(both.vectors))
    known = Labels.of([(0, every, (every < len(present)).float())], 1)
    ridge = RECIPE.paper.for_answers * len(every) / (2 * len(present))  # Stronger with fewer.
    labelled, concept = Labelled([PHOTO], known, ridge), Concept(name)
    if seen.regions:
        (scored,) = score_answers(both, [Candidate(Phrase(name), [], given=True)], known)
        labelled = Labelled(scored.reads, known, scored.ridge)
        (admitted,) = admit.learnable(both, [scored])
        concept = Concept(name, region=scored.reads[0].region, admitted=admitted)
    layer = learn_detectors(both, labelled, rectify=rectify).standardised(seen.learned)
    costs = costs_of(layer, seen) if seen.regions else None
    return ConceptSet([concept], replace(layer, costs=costs), "", Labels.of([], 1))
