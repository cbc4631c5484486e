"""A name earns its place on evidence that a wrong word would not get, whoever gave the scores."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from mcbm import maths
from mcbm.concepts.detectors import MOST_COMPARED, best_places, regress
from mcbm.concepts.names import Scored
from mcbm.features.feature_set import FeatureSet
from mcbm.features.place import PHOTO, WINDOWS
from mcbm.grounding.score import alike
from mcbm.grounding.scorer import PhraseScorer
from mcbm.recipe import RECIPE
from mcbm.store.stages import stage


def beats_shuffled(predict: Callable[[Tensor], Tensor], labels: Tensor) -> Tensor:
    """Flag the columns of labels (N, K) that enough photos have, and that a detector follows."""
    return _common(labels) & _followed(predict, labels)


def _common(labels: Tensor) -> Tensor:
    return (labels > RECIPE.scoring.clearly).sum(0).minimum(
        (labels <= RECIPE.scoring.clearly).sum(0)
    ) >= _needed(len(labels))


def _followed(predict: Callable[[Tensor], Tensor], labels: Tensor) -> Tensor:
    """Flag the names whose labels are predicted better than nearly all shuffled ones.

    `predict` learns detectors for any columns, and returns each row as the others predict it.
    """
    random, (photos, count) = maths.generator(0), labels.shape
    orders = torch.rand(photos, RECIPE.naming.shuffles, generator=random).argsort(0)
    both = torch.cat([labels, labels[orders, torch.arange(RECIPE.naming.shuffles) % count]], dim=1)
    skill = (maths.standardise(predict(both)) * maths.standardise(both)).mean(0)
    return skill[:count] > skill[count:].quantile(RECIPE.naming.lucky).clamp_min(0)


def beats_decoys(scores: Tensor) -> bool:
    """Say whether the first column of scores (N, 1 + decoys) stands out more than any other.

    What a photo gives to every phrase, and what a phrase gets on every photo, are taken out first.
    Only rows that match the phrases as a whole count, since those show the noun that they share.
    A wrong word is as likely as any decoy to come first, so one in 1 + decoys passes.
    """
    leads = maths.standardise(scores.T).T
    rows = scores.mean(1).topk(len(scores) // 4 + 1).indices
    peaks = (
        (leads - leads.mean(0))[rows].topk(min(_needed(len(scores)), len(rows)), dim=0).values[-1]
    )
    return bool(peaks[0] > peaks[1:].max())


def _needed(photos: int) -> int:
    return min(
        max(int(RECIPE.naming.needed_share * photos), RECIPE.naming.fewest),
        RECIPE.naming.most_needed,
    )


@stage("admitted")
def learnable(seen: FeatureSet, names: list[Scored]) -> list[bool]:
    """Test that a detector can learn each name that reads regions or the whole photo.

    If the labels chose the name's region, the shuffled labels may choose theirs too.
    """

    def in_place(name: Scored, y: Tensor) -> Tensor:
        x = torch.cat([seen.read(name.rows, place) for place in name.reads], dim=1)
        return regress(x, y, name.ridge, len(name.reads)).left_out

    def anywhere(rows: Tensor, y: Tensor) -> Tensor:
        return best_places(seen, rows, y)[1]

    passed = torch.zeros(len(names), dtype=torch.bool)
    names = [name if name.candidate.places else replace(name, reads=[PHOTO]) for name in names]
    for members in alike(names):
        first, y = names[members[0]], torch.stack([names[k].chances for k in members], dim=1)
        if not all(names[k].candidate.places for k in members):
            some = maths.sample_rows(len(y), MOST_COMPARED)
            passed[members] = beats_shuffled(partial(anywhere, first.rows[some]), y[some])
        elif first.reads != [WINDOWS]:
            passed[members] = beats_shuffled(partial(in_place, first), y)
    return passed.tolist()


@stage("admitted")
def admit_phrases(scorer: PhraseScorer, names: list[Scored]) -> list[bool]:
    """Window scores come from a regression, so test on the squares that were embedded."""
    passed, windows = torch.tensor(learnable(scorer.seen, names), dtype=torch.bool), scorer.windows
    if loose := [k for k, name in enumerate(names) if name.reads == [WINDOWS]]:
        labels = windows.on_squares([names[k].candidate.phrase for k in loose])
        common = _common(torch.stack([names[k].chances for k in loose], dim=1))
        passed[loose] = common & _followed(lambda y: windows.regress(y).left_out, labels)
    for k in loose:
        if passed[k] and (scores := windows.beside_decoys(names[k].candidate.phrase)) is not None:
            passed[k] = beats_decoys(scores)
    return passed.tolist()
