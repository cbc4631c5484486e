"""One look is one reason: concepts that fire together in the same place become one."""

from torch import Tensor

from mcbm.grounding.survey import Survey
from mcbm.recipe import RECIPE


def distinct(values: Tensor, survey: Survey, settled: int = 0) -> list[int]:
    """Return the concepts that repeat no earlier one that stays. The first `settled` all stay.

    `values` is (N, K).
    """
    together = values.T.corrcoef().reshape(values.shape[1], -1) > RECIPE.twins.together
    stay = set(range(settled))
    for k in range(settled, values.shape[1]):
        earlier = stay.intersection(together[k].nonzero()[:, 0].tolist())
        if not any(_same_place(survey, j, k) for j in earlier):
            stay.add(k)
    return sorted(stay)


def lies_within(survey: Survey) -> list[tuple[int, int]]:
    """Return the pairs whose second is nearly always there when the first is, in the same place."""
    present = survey.present.float()
    pairs = (present.T @ present > RECIPE.twins.within * present.sum(0)[:, None]).nonzero().tolist()
    return [(j, k) for j, k in pairs if j != k and _same_place(survey, j, k)]


def _same_place(survey: Survey, j: int, k: int) -> bool:
    """Say whether two peaks are mostly near. A concept without a peak is near any other."""
    both = survey.present[:, j] & survey.present[:, k]
    apart = (survey.peaks[both, j] - survey.peaks[both, k]).abs().amax(1) > RECIPE.twins.near
    return int(apart.sum()) <= (1 - RECIPE.twins.often) * len(apart)
