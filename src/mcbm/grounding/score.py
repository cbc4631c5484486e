"""Labels for a name alone: on some training photos, the chance that it is true."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from mcbm import maths
from mcbm.annotators.embedding.vocabulary import RANDOM_WORDS, Phrase, random_words
from mcbm.concepts import probes
from mcbm.concepts.labels import Labels, labelled_test_rows
from mcbm.features.feature_set import FeatureSet
from mcbm.grounding.looks import LookScorer
from mcbm.grounding.propose import Candidate
from mcbm.store.stages import stage

PRESENT = 1 / 3
"""The chance above which a photo counts as having a look. Looks compete, so few reach a half."""
CLEARLY, _CLEARLY_NOT = 0.4, 0.25
_MOST_REGIONS = 6
_MOST_ROWS = 8192
_GRADED_RIDGE, _HARD_RIDGE = 3.0, 0.5


@dataclass(frozen=True)
class Scored:
    candidate: Candidate
    reads: list[int | None]
    """The regions that its detector reads."""
    rows: Tensor
    chances: Tensor
    ridge: float
    """The strength of the penalty that suits these labels."""
    everywhere: bool
    """Whether the rows are a fair sample of every class."""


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
    """Yield the names that one regression serves: their places, the first, its x and their y."""
    groups: dict[object, list[int]] = {}
    for k, own in enumerate(names):
        groups.setdefault((*own.reads, own.ridge, own.rows.numpy().tobytes()), []).append(k)
    for members in groups.values():
        first = names[members[0]]
        x = torch.cat([probes.inputs(seen, first.rows, region) for region in first.reads], dim=1)
        yield members, first, x, torch.stack([names[k].chances for k in members], dim=1)


@stage("scores", version=1)
def score_looks(scorer: LookScorer, candidates: list[Candidate]) -> list[Scored]:
    """A name that could be true of many regions reads those in which it mostly is."""
    scored = []
    chances = scorer.anywhere([(own.phrase, own.regions) for own in candidates])
    for own, chance in zip(candidates, chances.T, strict=True):
        reads = own.regions
        if len(reads) > _MOST_REGIONS:
            each = scorer.anywhere([(own.phrase, [region]) for region in reads])
            best = (each > PRESENT).sum(0) + each.mean(0)
            reads = [reads[k] for k in best.topk(_MOST_REGIONS).indices.sort().values.tolist()]
        scored.append(Scored(own, reads, scorer.rows, chance, _GRADED_RIDGE, True))
    return scored


@stage("test-labels", version=3)
def label_test_photos(
    features: FeatureSet, scorer: LookScorer, candidates: list[Candidate]
) -> Labels:
    rows = labelled_test_rows(features.dataset)
    places = [(own.phrase, own.regions) for own in candidates]
    chances = scorer.anywhere(places, scorer.view(features, rows))
    unsure = (chances > _CLEARLY_NOT) & (chances < CLEARLY)
    return Labels.of_rows(rows, (chances > PRESENT).float().masked_fill(unsure, torch.nan))


@stage("scores", version=1)
def score_random_words(scorer: LookScorer, regions: list[int | None], seed: int) -> list[Scored]:
    """The paper's control: a random word in each of these regions."""
    seen, rows, count = scorer.features, scorer.rows, min(len(regions), RANDOM_WORDS)
    scores = {region: scorer.random(count, seed, region) for region in dict.fromkeys(regions)}
    visible, scored = seen.visibility(rows, regions), []
    for k, (word, region) in enumerate(zip(random_words(len(regions), seed), regions, strict=True)):
        chances = visible[:, k] * (scores[region][:, k % count] - 1).sigmoid()
        candidate = Candidate(Phrase(word), [region], given=True)
        scored.append(Scored(candidate, [region], rows, chances, _GRADED_RIDGE, False))
    return scored


@stage("scores", version=1)
def score_answers(seen: FeatureSet, candidates: list[Candidate], known: Labels) -> list[Scored]:
    """A name without a region reads the one that predicts its labels best."""
    answers = [(rows, present) for _, rows, present in known.answers()]
    found: dict[int, int | None] = {}
    scored = []
    for k, (own, (rows, present)) in enumerate(zip(candidates, answers, strict=True)):
        if not own.regions and k not in found:
            # A table labels many concepts on the same photos, and they share the work.
            alike = [j for j in range(k, len(answers)) if torch.equal(answers[j][0], rows)]
            y = torch.stack([answers[j][1] for j in alike], dim=1)
            some = maths.sample_rows(len(rows), probes.MOST_COMPARED)
            best, _ = probes.best_regions(seen, rows[some], y[some])
            found |= dict(zip(alike, best, strict=True))
        some, reads = maths.sample_rows(len(rows), _MOST_ROWS), own.regions or [found[k]]
        scored.append(Scored(own, reads, rows[some], present[some], _HARD_RIDGE, False))
    return scored
