"""Telling photos that are unlike all training photos."""

from dataclasses import dataclass

from torch import Tensor, nn
from torch.nn import functional

from mcbm import maths
from mcbm.features.feature_set import FeatureSet
from mcbm.store.stages import stage

_MOST_KEPT = 2048
_FALSE_ALARMS = 0.02


@dataclass(frozen=True)
class Familiarity:
    typical: Tensor
    """(at most 2,048, D): training photos' features, of unit length."""
    threshold: float
    """A photo whose cosine to the nearest of those is lower is unfamiliar."""


class Unfamiliar(nn.Module):
    """Maps pooled features (N, D) to flags (N,)."""

    typical: Tensor

    def __init__(self, known: Familiarity) -> None:
        super().__init__()
        self.register_buffer("typical", known.typical.float())
        self.threshold = known.threshold

    def cosines(self, features: Tensor) -> Tensor:
        return functional.normalize(features.to(self.typical.dtype)) @ self.typical.T

    def forward(self, features: Tensor) -> Tensor:
        return self.cosines(features).amax(1) < self.threshold


@stage("familiarity", version=1)
def learn_familiarity(seen: FeatureSet, rows: Tensor, validation: Tensor) -> Familiarity:
    """Keep the first of the training `rows`, and set the threshold on the `validation` rows.

    A few validation photos give a noisy threshold, so it is never above the one that the kept
    photos give among themselves.
    """
    kept = seen.pooled[rows[:_MOST_KEPT]]
    typical = functional.normalize(kept).half()
    module = Unfamiliar(Familiarity(typical, 0))
    held = module.cosines(seen.pooled[validation[maths.sample_rows(len(validation), maths.CHUNK)]])
    among = module.cosines(kept).fill_diagonal_(-1)
    threshold = min(float(x.amax(1).quantile(_FALSE_ALARMS)) for x in (held, among))
    return Familiarity(typical, threshold)


def unfamiliar_share(known: Familiarity | None, pooled: Tensor) -> float | None:
    if known is None:
        return None
    module = Unfamiliar(known)
    return sum(int(module(pooled[rows]).sum()) for rows in maths.chunks(len(pooled))) / len(pooled)
