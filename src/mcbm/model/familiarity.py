"""Telling photos that are unlike all training photos."""

import math
from dataclasses import dataclass

from torch import Tensor, nn
from torch.nn import functional

from mcbm import maths
from mcbm.features.feature_set import FeatureSet
from mcbm.store.stages import stage

_MOST_KEPT = 2048
_MOST_NEIGHBOURS, _PER_NEIGHBOUR = 10, 3  # kept photos of a class
_FALSE_ALARMS = 0.045


@dataclass(frozen=True)
class Familiarity:
    typical: Tensor
    """(at most 2,048, D): training photos' features, of unit length."""
    threshold: float
    """A photo whose mean cosine to the nearest of those is lower is unfamiliar."""
    neighbours: int = 1


class Unfamiliar(nn.Module):
    """Maps pooled features (N, D) to flags (N,)."""

    typical: Tensor

    def __init__(self, known: Familiarity) -> None:
        super().__init__()
        self.register_buffer("typical", known.typical.float())
        self.threshold, self.neighbours = known.threshold, known.neighbours

    def cosines(self, features: Tensor) -> Tensor:
        return functional.normalize(features.to(self.typical.dtype)) @ self.typical.T

    def nearness(self, cosines: Tensor) -> Tensor:
        return cosines.topk(self.neighbours).values.mean(1)

    def forward(self, features: Tensor) -> Tensor:
        return self.nearness(self.cosines(features)) < self.threshold


@stage("familiarity")
def learn_familiarity(seen: FeatureSet, rows: Tensor, validation: Tensor) -> Familiarity:
    """Keep the first of the training `rows`, and set the threshold among those.

    Near copies among them would set it too high. So it is lowered if clearly too many of the
    `validation` rows would be flagged.
    """
    kept = seen.pooled[rows[:_MOST_KEPT]]
    typical, each = functional.normalize(kept).half(), len(kept) // len(seen.dataset.classes)
    neighbours = min(max(each // _PER_NEIGHBOUR, 1), _MOST_NEIGHBOURS)
    module = Unfamiliar(Familiarity(typical, 0, neighbours))
    held = module.cosines(seen.pooled[validation[maths.sample_rows(len(validation), maths.CHUNK)]])
    slack = 2 * math.sqrt(_FALSE_ALARMS / len(held))
    among = module.nearness(module.cosines(kept).fill_diagonal_(-1)).quantile(_FALSE_ALARMS)
    threshold = min(among, module.nearness(held).quantile(_FALSE_ALARMS + slack))
    return Familiarity(typical, float(threshold), neighbours)


def unfamiliar_share(known: Familiarity | None, pooled: Tensor) -> float | None:
    if known is None:
        return None
    module = Unfamiliar(known)
    return sum(int(module(pooled[rows]).sum()) for rows in maths.chunks(len(pooled))) / len(pooled)
