"""Labels that a probe doubts, when it was fitted without them."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from mcbm import maths
from mcbm.model.heads import fit_temperature

_RIDGES = (0.03, 0.1, 0.3, 1.0, 3.0, 10.0)  # of the features' mean variance
_AT_ONCE = 20_000  # photos; more are dealt into blocks, each with its own classifier
_ODDS = 3.0  # of another class against the label


@dataclass(frozen=True)
class Doubt:
    row: int
    suggested: int
    probability: float
    """Of the suggested class."""


def left_out_scores(features: Tensor, labels: Tensor, ridge: float) -> Tensor:
    """Return a ridge classifier's scores for each row, as if it were fitted without that one.

    Its squared loss is little moved by wrong labels.
    """
    x = features - features.mean(0)
    penalty = torch.full((x.shape[1] + 1,), ridge * float(x.square().sum(0).mean()) + 1e-12)
    penalty[0] = 1e-6  # the intercept's
    inputs = functional.pad(x, (1, 0), value=1)
    return maths.ridge(inputs, functional.one_hot(labels).float(), penalty).left_out


def doubtful_labels(features: Tensor, labels: Tensor, rows: Tensor) -> list[Doubt]:
    """Return those of `rows` that score clearly higher for another class, the likeliest first."""
    blocks, doubts, ridge = math.ceil(len(rows) / _AT_ONCE), [], None
    by_class = rows[labels[rows].argsort(stable=True)]
    for part in (by_class[block::blocks] for block in range(blocks)):
        # A root tames the few large features of a ReLU network.
        x = functional.normalize(features[part].sign() * features[part].abs().sqrt())
        y = labels[part]
        ridge = ridge or max(
            _RIDGES, key=lambda r: int((left_out_scores(x, y, r).argmax(1) == y).sum())
        )
        logits = (scores := left_out_scores(x, y, ridge)) / fit_temperature(scores, y)
        chances, suggested = logits.softmax(1).max(1)
        gaps = logits.amax(1) - logits.gather(1, y[:, None])[:, 0]
        for k in (gaps > math.log(_ODDS)).nonzero()[:, 0].tolist():
            doubts.append(Doubt(int(part[k]), int(suggested[k]), float(chances[k])))
    return sorted(doubts, key=lambda doubt: -doubt.probability)
