"""The adaptive mode's choice of photos, its allowance and its stopping."""

import math

import pytest
import torch

from mcbm import maths
from mcbm.annotators import adaptive
from mcbm.annotators.respondent import Question
from mcbm.data.dataset import Dataset
from mcbm.features.extract import FeatureIds
from mcbm.features.feature_set import FeatureSet

NONE = torch.zeros(0, dtype=torch.long)


@pytest.mark.parametrize("seed", range(5))
def test_each_chosen_photo_is_the_best_by_brute_force(seed):
    random = maths.generator(seed)
    axes = torch.linalg.qr(torch.randn(30, 6, generator=random, dtype=torch.float64))[0]
    points = axes * torch.arange(2, 8)
    doubt = torch.rand(30, generator=random, dtype=torch.float64) / 4
    root = torch.randn(6, 6, generator=random, dtype=torch.float64)
    precision, left = root @ root.T + torch.eye(6), set(range(30))
    for chosen in adaptive.most_telling(points, doubt, precision, 12).tolist():
        after = {i: precision + doubt[i] * points[i].outer(points[i]) for i in left}
        variance = {i: (points @ p.inverse() @ points.T).trace() for i, p in after.items()}
        assert chosen == min(left, key=variance.get)
        precision = after[chosen]
        left.remove(chosen)


@pytest.mark.parametrize("batch", [1, 9, 25])
def test_at_most_half_the_calls_are_allotted(batch):
    train = [Question("a", torch.arange(n), NONE) for n in (150, 333, 800)]
    test = [Question("a", torch.arange(n), NONE) for n in (40, 200, 200)]
    most, tested = adaptive.allot(train, test, batch)
    calls = [math.ceil(len(q.rows) / batch) for q in tested] + [most / batch] * 3
    fixed = sum(math.ceil(len(q.rows) / batch) for q in train + test)
    assert fixed / 2 - 4 < sum(calls) <= fixed / 2 and all(len(q.rows) for q in tested)


def test_a_concept_stops_once_it_is_learned_and_no_photo_is_asked_twice():
    random = maths.generator(0)
    features = torch.randn(2000, 8, generator=random)
    truth = {"plain": features[:, 0] > 0, "noise": torch.rand(2000, generator=random) > 0.5}

    class Oracle:
        def answer(self, questions):
            return [truth[q.concept][q.rows].float() for q in questions]

    planned = [Question(name, torch.arange(800), NONE) for name in truth]
    dataset = Dataset(None, torch.zeros(2000, dtype=torch.long), ["a"], 2000, 0)
    seen = FeatureSet(dataset, features, FeatureIds("", 8), torch.device("cpu"), None)
    answers = adaptive.ask_adaptively(Oracle(), planned, 500, seen, 25, 100)
    plain, noise = (torch.cat([rows for k, rows, _ in answers if k == j]) for j in (0, 1))
    assert len(plain) <= 300 and len(noise) == len(noise.unique()) == 500
