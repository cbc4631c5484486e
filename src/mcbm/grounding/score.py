"""Labels for a name alone: on some training photos, the chance that it is true."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from mcbm import maths
from mcbm.annotators.embedding.vocabulary import RANDOM_WORDS, Phrase, random_words
from mcbm.concepts import probes
from mcbm.concepts.labels import Labels, labelled_test_rows
from mcbm.features.feature_set import FeatureSet
from mcbm.features.place import WINDOWS, Place
from mcbm.grounding.propose import Candidate
from mcbm.grounding.scorer import PhraseScorer
from mcbm.store.stages import stage

PRESENT = 1 / 3
"""The chance above which a photo counts as having a look. Looks compete, so few reach a half."""
CLEARLY, _CLEARLY_NOT = 0.4, 0.25
_MOST_ROWS, _MOST_IN_WINDOWS = 8192, 1500
_GRADED_RIDGE, _HARD_RIDGE = 1.0, 0.5


@dataclass(frozen=True)
class Scored:
    candidate: Candidate
    reads: list[Place]
    rows: Tensor
    chances: Tensor
    ridge: float
    """The strength of the penalty that suits these labels."""
    everywhere: bool
    """Whether the rows are a fair sample of every class."""
    classes: Tensor | None = None
    """Flags those that it may be cited for, if not all."""
    in_windows: Tensor | None = None
    """If it reads the windows: its chance in each, for the first of the rows."""


@dataclass(frozen=True)
class Scores:
    names: list[Scored]
    held_out: Labels
    """The same names' labels on test photos. Only evaluation reads them."""
    unanswered: dict[str, int] = field(default_factory=dict)
    learned: dict[str, float] = field(default_factory=dict)


def sharing_inputs(
    seen: FeatureSet, names: Sequence[Scored]
) -> Iterator[tuple[list[int], Scored, Tensor, Tensor]]:
    """Yield the names that one regression on regions serves: their places, the first, x and y."""
    groups: dict[object, list[int]] = {}
    for k, name in enumerate(names):
        if name.in_windows is None:
            groups.setdefault((*name.reads, name.ridge, name.rows.numpy().tobytes()), []).append(k)
    for members in groups.values():
        first = names[members[0]]
        x = torch.cat([seen.read(first.rows, place) for place in first.reads], dim=1)
        yield members, first, x, torch.stack([names[k].chances for k in members], dim=1)


def in_windows(names: Sequence[Scored]) -> list[int]:
    return [k for k, name in enumerate(names) if name.in_windows is not None]


@stage("scores", version=3)
def score_phrases(scorer: PhraseScorer, candidates: list[Candidate]) -> list[Scored]:
    phrases, rows = [candidate.phrase for candidate in candidates], scorer.rows
    scored = [
        Scored(
            candidate, [scorer.place(p)], rows, chances, _GRADED_RIDGE, True, scorer.classes_for(p)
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
            scored[k] = replace(scored[k], in_windows=by_window.contiguous())
    return scored


@stage("test-labels", version=5)
def label_test_photos(
    features: FeatureSet, scorer: PhraseScorer, candidates: list[Candidate]
) -> Labels:
    rows = labelled_test_rows(features.dataset)
    chances = scorer.chances([candidate.phrase for candidate in candidates], (features, rows))
    unsure = (chances > _CLEARLY_NOT) & (chances < CLEARLY)
    return Labels.of_rows(rows, (chances > PRESENT).float().masked_fill(unsure, torch.nan))


@stage("scores", version=3)
def score_random_words(scorer: PhraseScorer, places: list[Place], seed: int) -> list[Scored]:
    """The paper's control: a random word in each of these places."""
    seen, rows, count = scorer.seen, scorer.rows, min(len(places), RANDOM_WORDS)
    scores = {place: scorer.random(count, seed, place) for place in dict.fromkeys(places)}
    visible, scored = seen.visibility(rows, places), []
    for k, (word, place) in enumerate(zip(random_words(len(places), seed), places, strict=True)):
        chances = visible[:, k] * (scores[place][:, k % count] - 1).sigmoid()
        candidate = Candidate(Phrase(word), [place], given=True)
        scored.append(Scored(candidate, [place], rows, chances, _GRADED_RIDGE, False))
    return scored


@stage("scores", version=1)
def score_answers(seen: FeatureSet, candidates: list[Candidate], known: Labels) -> list[Scored]:
    """Turn answers into scores. A name without a region reads the one that predicts them best."""
    answers = [(rows, present) for _, rows, present in known.answers()]
    place_of: dict[int, Place] = {}
    scored = []
    for k, (candidate, (rows, present)) in enumerate(zip(candidates, answers, strict=True)):
        if not candidate.places and k not in place_of:
            # A table labels many concepts on the same photos, and they share the work.
            alike = [j for j in range(k, len(answers)) if torch.equal(answers[j][0], rows)]
            y = torch.stack([answers[j][1] for j in alike], dim=1)
            some = maths.sample_rows(len(rows), probes.MOST_COMPARED)
            best, _ = probes.best_places(seen, rows[some], y[some])
            place_of |= dict(zip(alike, best, strict=True))
        some, reads = maths.sample_rows(len(rows), _MOST_ROWS), candidate.places or [place_of[k]]
        scored.append(Scored(candidate, reads, rows[some], present[some], _HARD_RIDGE, False))
    return scored
