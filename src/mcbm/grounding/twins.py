"""One look is one reason: concepts that fire together in the same place become one."""

from torch import Tensor

from mcbm.grounding.survey import Survey

_TOGETHER = 0.85  # the correlation of their values
_NEAR, _OFTEN = 0.15, 0.5  # of the crop; of the photos that have both
_WITHIN = 0.75  # of the photos that have the one


def distinct(values: Tensor, survey: Survey, settled: int = 0) -> list[int]:
    """Return the concepts that repeat no earlier one that stays. The first `settled` all stay.

    `values` is (N, K).
    """
    together = values.T.corrcoef().reshape(values.shape[1], -1) > _TOGETHER
    stay = set(range(settled))
    for k in range(settled, values.shape[1]):
        earlier = stay.intersection(together[k].nonzero()[:, 0].tolist())
        if not any(_same_place(survey, j, k) for j in earlier):
            stay.add(k)
    return sorted(stay)


def lies_within(survey: Survey) -> list[tuple[int, int]]:
    """Return the pairs whose second is nearly always there when the first is, in the same place."""
    present = survey.present.float()
    pairs = (present.T @ present > _WITHIN * present.sum(0)[:, None]).nonzero().tolist()
    return [(j, k) for j, k in pairs if j != k and _same_place(survey, j, k)]


def _same_place(survey: Survey, j: int, k: int) -> bool:
    """A concept of the whole photo, which has no peak, is in the same place as any other."""
    both = survey.present[:, j] & survey.present[:, k]
    apart = (survey.peaks[both, j] - survey.peaks[both, k]).abs().amax(1) > _NEAR
    return int(apart.sum()) <= (1 - _OFTEN) * len(apart)
