"""A name earns its place on evidence that a wrong word would not get, whoever gave the scores."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from mcbm import maths
from mcbm.concepts import probes
from mcbm.features.feature_set import FeatureSet
from mcbm.features.place import PHOTO
from mcbm.grounding.score import CLEARLY, Scored, in_windows, sharing_inputs
from mcbm.grounding.scorer import PhraseScorer
from mcbm.store.stages import stage

_SHUFFLES, _LUCKY = 200, 0.98
_FEWEST, _MOST_NEEDED, _NEEDED_SHARE = 3, 12, 0.02  # photos


def beats_shuffled(predict: Callable[[Tensor], Tensor], labels: Tensor) -> Tensor:
    """Flag the columns of labels (N, K) that enough photos have, and that a detector follows."""
    return _common(labels) & _followed(predict, labels)


def _common(labels: Tensor) -> Tensor:
    return (labels > CLEARLY).sum(0).minimum((labels <= CLEARLY).sum(0)) >= _needed(len(labels))


def _followed(predict: Callable[[Tensor], Tensor], labels: Tensor) -> Tensor:
    """Flag the names whose labels are predicted better than nearly all shuffled ones.

    `predict` learns detectors for any columns, and returns each row as the others predict it.
    """
    random, (photos, count) = maths.generator(0), labels.shape
    orders = torch.rand(photos, _SHUFFLES, generator=random).argsort(0)
    both = torch.cat([labels, labels[orders, torch.arange(_SHUFFLES) % count]], dim=1)
    skill = (maths.standardise(predict(both)) * maths.standardise(both)).mean(0)
    return skill[:count] > skill[count:].quantile(_LUCKY).clamp_min(0)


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
    return min(max(int(_NEEDED_SHARE * photos), _FEWEST), _MOST_NEEDED)


@stage("admitted", version=2)
def learnable(seen: FeatureSet, names: list[Scored]) -> list[bool]:
    """Test that a detector can learn each name.

    If the labels chose the name's region, the shuffled labels may choose theirs too.
    """

    def left_out(x: Tensor, first: Scored, y: Tensor) -> Tensor:
        return probes.regress(x, y, first.ridge, len(first.reads)).left_out

    def anywhere(rows: Tensor, y: Tensor) -> Tensor:
        return probes.best_places(seen, rows, y)[1]

    passed = torch.zeros(len(names), dtype=torch.bool)
    alike = [name if name.candidate.places else replace(name, reads=[PHOTO]) for name in names]
    for members, first, x, y in sharing_inputs(seen, alike):
        if all(names[k].candidate.places for k in members):
            passed[members] = beats_shuffled(partial(left_out, x, first), y)
        else:
            some = maths.sample_rows(len(y), probes.MOST_COMPARED)
            passed[members] = beats_shuffled(partial(anywhere, first.rows[some]), y[some])
    return passed.tolist()


@stage("admitted", version=3)
def admit_phrases(scorer: PhraseScorer, names: list[Scored]) -> list[bool]:
    """Windows' chances are predictions themselves, so their detectors answer to the squares."""
    passed, windows = torch.tensor(learnable(scorer.seen, names), dtype=torch.bool), scorer.windows
    if loose := in_windows(names):
        labels = windows.on_squares([names[k].candidate.phrase for k in loose])
        common = _common(torch.stack([names[k].chances for k in loose], dim=1))
        passed[loose] = common & _followed(lambda y: windows.regress(y).left_out, labels)
    for k in loose:
        if passed[k] and (scores := windows.beside_decoys(names[k].candidate.phrase)) is not None:
            passed[k] = beats_decoys(scores)
    return passed.tolist()
