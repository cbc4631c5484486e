"""Learning a detector of windows from clicks, by linear discriminant analysis.

How windows vary is known from all training photos, so a few clicks need only give a mean.
"""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn import functional

from mcbm.concepts import detectors
from mcbm.concepts.calibration import at_least_as_common, calibrated
from mcbm.concepts.concept_set import Answers, Aucs, Rounds
from mcbm.concepts.evidence import by_people
from mcbm.concepts.learner import Learned, Learner, quality_of
from mcbm.concepts.spots import Spot, located
from mcbm.concepts.verdict import Verdict
from mcbm.features.place import WINDOWS, best_windows
from mcbm.features.regions import window_centres

_SPREAD = 0.06  # of the crop: how far from a click a window's middle still shows the thing
_REACH = 0.15  # a click that is further from every window lies outside the crop
_SLOPE = 1.0  # of a window's log-odds, per deviation of its score
_Z = 3.0  # standard errors; answers that predict each other double the variance of luck


def learn_from_points(
    learner: Learner, answers: Answers, rounds: Rounds, spots: Sequence[Spot]
) -> Learned | None:
    """Return None if the backbone has no windows, or sees none of the points."""
    seen, (rows, present) = learner.seen, learner.known(answers)
    if not (seen.regions and seen.regions.windows):
        return None
    clicked, points = located(spots, seen, learner.view())
    apart = (points[:, None] - window_centres()).norm(dim=2)
    near = (-((apart / _SPREAD) ** 2) / 2).softmax(1) * (apart.amin(1, keepdim=True) < _REACH)
    digests = seen.dataset.photos.digests
    given = {digests[row]: n for n, row in enumerate(rows.tolist())}
    shares = torch.zeros(len(rows), near.shape[1])
    for row, weights in zip(clicked.tolist(), near, strict=True):
        if row >= 0 and digests[row] in given:
            shares[given[digests[row]]] = weights
    if not shares.any():
        return None
    mean, root = learner.window_spread
    x = (seen.read(rows, WINDOWS)[..., 1:] - mean) @ root
    thing, has_point, absent = torch.einsum("nw,nwf->nf", shares, x), shares.any(1), present == 0

    def directions(known: Tensor) -> Tensor:
        """From the clicks and the photos without it, among the answers that each row knows."""
        yes, no = (functional.normalize((known & k).float(), p=1) for k in (has_point, absent))
        return functional.normalize(yes @ thing - no @ x.mean(1))

    turns = torch.tensor([rounds.get(digests[row], 0) for row in rows.tolist()])
    others = ~torch.eye(len(rows), dtype=torch.bool)
    earlier = others & (turns[:, None] >= turns)
    foreseen, left_out = (torch.einsum("nwf,nf->nw", x, directions(k)) for k in (earlier, others))
    tops = best_windows(left_out[..., None])[:, 0]
    sides = [tops[side].median() for side in (~absent, absent) if side.any()]
    threshold = torch.stack(sides).mean() if len(sides) > 1 else sides[0] / 2

    def pooled(scores: Tensor) -> Tensor:
        return best_windows((_SLOPE * (scores - threshold)).sigmoid()[..., None])[:, 0]

    slopes = _SLOPE * root @ directions(torch.ones(1, len(rows), dtype=torch.bool))[0]
    weight = torch.cat([(-_SLOPE * threshold - slopes @ mean)[None], slopes])
    layer = detectors.layer_of(seen, WINDOWS, weight[None])
    pool = seen.vectors[learner.pool]
    layer = at_least_as_common(calibrated(layer, pooled(left_out), present, pool), present, pool)
    blind = ~(earlier & has_point).any(1)
    scored = pooled(foreseen), present.masked_fill(blind, torch.nan), seen.dataset.labels[rows]
    aucs = Aucs.of(*scored, _Z)
    confirmed = (aucs.auc_interval or [0])[0] > 0.5
    found = Verdict(aucs, replace(by_people(*scored, False, _Z), confirmed=confirmed))
    quality = quality_of(found, present, settled=False, could_point=False)
    return layer.standardised(seen.learned), None, quality, found.evidence
