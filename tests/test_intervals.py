"""The intervals of accuracy, against SciPy and by simulation."""

import numpy as np
import pytest
import torch
from scipy.stats import binomtest

from mcbm.evaluation.metrics import accuracies


def figures(hits, totals):
    truth = torch.arange(len(totals)).repeat_interleave(torch.as_tensor(totals))
    right = np.concatenate([np.arange(n) < k for k, n in zip(hits, totals, strict=True)])
    return vars(accuracies(torch.where(torch.from_numpy(right), truth, -1), truth))


@pytest.mark.parametrize(
    ("hits", "totals"), [([1] * 33 + [0] * 166, [1] * 199), ([6] * 4, [6] * 4), ([0, 0], [9, 9])]
)
def test_with_no_spread_within_equal_classes_both_intervals_are_wilsons(hits, totals):
    expected = binomtest(sum(hits), sum(totals)).proportion_ci(method="wilson")
    for name in ("accuracy_interval", "balanced_accuracy_interval"):
        assert figures(hits, totals)[name] == pytest.approx(list(expected))


@pytest.mark.parametrize(
    ("totals", "recalls"),
    [
        ([1] * 60, [0.17] * 60),
        ([6] * 4, [0.95] * 4),
        ([2] * 30, np.linspace(0.3, 1, 30)),
        ([500, 10], [0.99, 0.6]),
        ([300, 300, 2], [0.97, 0.97, 0.5]),
        ([171, 909, 93, 43, 217, 44, 35], [0.6, 0.9, 0.7, 0.5, 0.65, 0.55, 0.8]),
    ],
)
def test_the_balanced_interval_covers_the_truth_and_is_not_needlessly_wide(totals, recalls):
    draws = np.random.default_rng(0).binomial(totals, recalls, (600, len(totals)))
    low, high = np.array([figures(draw, totals)["balanced_accuracy_interval"] for draw in draws]).T
    recalls = np.array(recalls)
    spread = np.sqrt((recalls * (1 - recalls) / totals).sum()) / len(totals)
    assert ((low <= recalls.mean()) & (recalls.mean() <= high)).mean() > 0.925
    assert (high - low).min() > 0 and (high - low).mean() < 1.5 * 2 * 1.96 * spread
