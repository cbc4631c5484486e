"""One `ask` with its `teach`, at 1,000 and 10,000 photos of synthetic region features."""

from statistics import median

import torch

from benchmarks.timing import timed
from mcbm.concepts.learner import Learner
from mcbm.data.dataset import Dataset
from mcbm.data.photos import Photos
from mcbm.editing.asking import choose_photos
from mcbm.features.extract import FeatureIds
from mcbm.features.feature_set import FeatureSet
from mcbm.features.regions import Regions

REGIONS, WIDTH, PAGES = 50, 384, 4


def seconds_a_page(count):
    torch.manual_seed(0)
    tokens = torch.zeros(REGIONS, WIDTH)
    regions = Regions(tokens[0], torch.eye(WIDTH), tokens, torch.eye(REGIONS), tokens)
    inside = torch.randn(count, *regions.shape) / WIDTH**0.5
    inside[..., 0] = 1
    names = list(map(str, range(count)))
    dataset = Dataset(Photos(names, names), torch.arange(count) % 5, list("abcde"), count, 0)
    vectors = torch.cat([torch.randn(count, WIDTH), inside.flatten(1)], dim=1)
    ids = FeatureIds("", "", count, WIDTH)
    learner, answers = Learner(FeatureSet(dataset, vectors, ids, "cpu", None, regions)), {}

    def page():
        rows = choose_photos(learner, answers, None, None, 15, lambda _: None, lambda _: None)
        answers.update({str(row): bool(inside[row, 3, 1] > 0) for row in rows})
        learner.learn(answers, {}, None, None)

    return median(timed(page)[0] for _ in range(PAGES))


def run(_cub, _work):
    small, large = seconds_a_page(1000), seconds_a_page(10_000)
    return {"seconds_at_1000": small, "seconds_at_10000": large, "ratio": large / small}
