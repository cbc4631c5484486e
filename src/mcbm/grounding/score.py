"""Labels for a name alone: on some training photos, the chance that it is true."""

from collections.abc import Sequence
from dataclasses import replace

import torch

from mcbm import maths
from mcbm.concepts.detectors import MOST_COMPARED, best_places
from mcbm.concepts.labels import Labels, labelled_test_rows
from mcbm.concepts.names import Candidate, Scored
from mcbm.features.feature_set import FeatureSet
from mcbm.features.place import WINDOWS, Place
from mcbm.grounding.scorer import PhraseScorer
from mcbm.recipe import RECIPE
from mcbm.store.stages import stage
from mcbm.words.vocabulary import RANDOM_WORDS, Phrase, random_words

_MOST_ROWS, _MOST_IN_WINDOWS = 8192, 1500


def alike(names: Sequence[Scored]) -> list[list[int]]:
    """Group the names that one regression serves, since they have the same inputs."""
    groups: dict[object, list[int]] = {}
    for k, name in enumerate(names):
        groups.setdefault((*name.reads, name.ridge, name.rows.numpy().tobytes()), []).append(k)
    return list(groups.values())


@stage("scores")
def score_phrases(scorer: PhraseScorer, candidates: list[Candidate]) -> list[Scored]:
    phrases, rows = [candidate.phrase for candidate in candidates], scorer.rows
    scored = [
        Scored(
            candidate,
            [scorer.place(p)],
            rows,
            chances,
            RECIPE.detectors.for_scores,
            True,
            scorer.classes_for(p),
        )
        for candidate, p, chances in zip(
            candidates, phrases, scorer.chances(phrases).T, strict=True
        )
    ]
    if loose := [k for k, name in enumerate(scored) if name.reads == [WINDOWS]]:
        wanted = [phrases[k] for k in loose]
        batches = scorer.windows.in_windows(wanted, scorer.seen, rows[:_MOST_IN_WINDOWS])
        for k, by_window in zip(
            loose, torch.cat([x.half() for x in batches]).unbind(2), strict=True
        ):
            scored[k] = replace(
                scored[k], ridge=RECIPE.detectors.for_windows, in_windows=by_window.contiguous()
            )
    return scored


@stage("test-labels")
def label_test_photos(
    features: FeatureSet, scorer: PhraseScorer, candidates: list[Candidate]
) -> Labels:
    rows = labelled_test_rows(features.dataset)
    chances = scorer.chances([candidate.phrase for candidate in candidates], (features, rows))
    unsure = (chances > RECIPE.scoring.clearly_not) & (chances < RECIPE.scoring.clearly)
    return Labels.of_rows(
        rows, (chances > RECIPE.scoring.present).float().masked_fill(unsure, torch.nan)
    )


@stage("scores")
def score_random_words(scorer: PhraseScorer, places: list[Place], seed: int) -> list[Scored]:
    """The paper's control: a random word in each of these places."""
    seen, rows, count = scorer.seen, scorer.rows, min(len(places), RANDOM_WORDS)
    scores = {place: scorer.random(count, seed, place) for place in dict.fromkeys(places)}
    visible, scored = seen.visibility(rows, places), []
    for k, (word, place) in enumerate(zip(random_words(len(places), seed), places, strict=True)):
        chances = visible[:, k] * (scores[place][:, k % count] - 1).sigmoid()
        candidate = Candidate(Phrase(word), [place], given=True)
        scored.append(Scored(candidate, [place], rows, chances, RECIPE.detectors.for_scores, False))
    return scored


@stage("scores")
def score_answers(seen: FeatureSet, candidates: list[Candidate], known: Labels) -> list[Scored]:
    """Turn answers into scores. A name without a region reads the one that predicts them best."""
    answers = [(rows, present) for _, rows, present in known.answers()]
    place_of: dict[int, Place] = {}
    scored = []
    for k, (candidate, (rows, present)) in enumerate(zip(candidates, answers, strict=True)):
        if not candidate.places and k not in place_of:
            # A table labels many concepts on the same photos, and they share the work.
            same = [j for j in range(k, len(answers)) if torch.equal(answers[j][0], rows)]
            y = torch.stack([answers[j][1] for j in same], dim=1)
            some = maths.sample_rows(len(rows), MOST_COMPARED)
            best, _ = best_places(seen, rows[some], y[some])
            place_of |= dict(zip(same, best, strict=True))
        some, reads = maths.sample_rows(len(rows), _MOST_ROWS), candidate.places or [place_of[k]]
        scored.append(
            Scored(candidate, reads, rows[some], present[some], RECIPE.detectors.for_answers, False)
        )
    return scored


def in_best_region(seen: FeatureSet, name: Scored) -> Scored:
    """Move a name that was scored in windows to a region, for a model that has no windows."""
    places, _ = best_places(seen, name.rows, name.chances[:, None])
    return replace(name, reads=places, ridge=RECIPE.detectors.for_scores, in_windows=None)
