"""Every verdict passes noise at most one time in twenty, and passes a real signal."""

import numpy as np
import pytest
import torch
from scipy.stats import mannwhitneyu

import mcbm
from mcbm import maths
from mcbm.concepts.evidence import against_random_words, by_people
from mcbm.concepts.learner import Learner
from mcbm.editing.asking import choose_photos
from mcbm.inspection.experiment import CANDIDATES, Effect
from mcbm.inspection.labels import doubtful_labels
from mcbm.store.run import Folder
from mcbm.workflows.saved import read_saved
from tests.support import varied


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize(("ones", "zeros", "groups"), [(5, 25, 1), (30, 30, 1), (40, 60, 10)])
@pytest.mark.parametrize("shift", [0.0, 1.0, 2.5])
def test_the_interval_of_an_auc_covers_the_true_one(shift, ones, zeros, groups):
    true, covered = float(torch.tensor(shift / 2).erf() + 1) / 2, 0
    present, classes = (
        (torch.arange(ones + zeros) < ones).float(),
        torch.arange(ones + zeros) % groups,
    )
    for _ in range(200):
        values = torch.randn(len(present)) + shift * present + classes
        auc = maths.auc_within(values, present, classes)
        low, high = maths.auc_interval(auc, present, classes)
        covered += low <= true <= high
        if groups == 1 and abs(low - 0.5) > 0.002:
            sides = values[:ones], values[ones:]
            chance = mannwhitneyu(*sides, False, "greater", method="asymptotic").pvalue
            assert (low > 0.5) == (chance < 0.025)
    assert covered >= 185 and high - low < 0.55


@pytest.mark.parametrize("photos", [8, 30, 200])
def test_a_name_passes_on_peoples_answers_only_beyond_chance(photos):
    def verdicts(shift):
        answers = [(torch.rand(photos) < 0.5).float() for _ in range(200)]
        classes = torch.arange(photos) % 4
        return [
            by_people(torch.randn(photos) + shift * present, present, classes, True)
            for present in answers
        ]

    noise = verdicts(0)
    assert sum(verdict.passed for verdict in noise) <= 10
    if photos == 8:
        assert sum(verdict.too_few for verdict in noise) > 100
    if photos > 8:
        assert sum(verdict.passed for verdict in verdicts(3)) > 180
    if photos == 200:
        assert sum(verdict.weak for verdict in noise) > 180


def test_a_class_detector_is_scored_within_classes():
    classes = torch.arange(400) % 4
    present = (torch.rand(400) < torch.where(classes == 0, 0.9, 0.1)).float()
    evidence = by_people((classes == 0) + 0.1 * torch.randn(400), present, classes, False)
    assert evidence.within_class and evidence.weak and evidence.score < 0.1


def test_a_name_score_beats_chance_only_if_the_judge_follows_the_concept():
    classes, values = torch.arange(60) % 5, torch.randn(60, 200)
    for share, counts in ((0, range(11)), (1.5, range(190, 201))):
        said = share * values + torch.randn(60, 200) + 3 * classes[:, None].sqrt()
        verdicts = against_random_words(values, said, torch.randn(60, 200), classes, False)
        assert sum(verdict.passed for verdict in verdicts) in counts


@pytest.fixture(scope="module")
def learner(grounded):
    return Learner(mcbm.Run(grounded)._features(read_saved(Folder(grounded)))[1])


def taught_in_rounds(learner, pages, answer):
    """Answer the pages that `ask` would choose, and return the quality and the evidence."""
    answers, rounds, digests = {}, {}, learner.seen.dataset.photos.digests
    for page in range(pages):
        for row in choose_photos(learner, answers, None, None, 15, *[lambda _: None] * 2):
            answers[digests[row]], rounds[digests[row]] = answer(row), page
    return learner.learn(answers, rounds, None, None)[2:]


def test_coin_flips_on_the_photos_that_are_asked_about_teach_nothing(learner):
    noise = [taught_in_rounds(learner, 4, lambda _: bool(torch.rand(()) < 0.5)) for _ in range(100)]
    assert np.mean([quality.auc for quality, _ in noise]) < 0.53
    assert sum(quality.auc_interval[0] > 0.5 for quality, _ in noise) <= 5
    assert sum(found.confirmed or found.passed or quality.enough for quality, found in noise) <= 5


def test_true_answers_are_soon_enough(learner):
    photos = learner.seen.dataset.photos

    def red(row):
        return "red" in varied.colours_of(photos.paths[row])

    quality, evidence = taught_in_rounds(learner, 4, red)
    assert evidence.confirmed and evidence.passed and quality.enough and not evidence.independent
    assert quality.auc_interval[0] <= quality.auc <= quality.auc_interval[1]
    few = {photos.digests[row]: red(row) for row in torch.randperm(len(photos))[:3].tolist()}
    assert learner.learn(few, {}, None, None)[2].too_few


@pytest.mark.parametrize("grounding", ["on", "off"])
def test_a_table_of_coin_flips_gives_no_names(grounding, pair_photos, by_default, tmp_path):
    paths, names = sorted(pair_photos.rglob("*.png")), [f"coin {n}" for n in range(40)]
    flips = (torch.rand(len(paths), 40) < 0.5).tolist()
    rows = [[path, "red" in path.name, *coins] for path, coins in zip(paths, flips, strict=True)]
    lines = [",".join(map(str, row)) for row in (["image", "ruddy", *names], *rows)]
    (tmp_path / "table.csv").write_text("\n".join(lines))
    table = {"annotator": f"table:{tmp_path / 'table.csv'}", "grounding": grounding}
    mcbm.fit(pair_photos, out=tmp_path / "run", **by_default | table, controls=False)
    concepts = mcbm.Run(tmp_path / "run").concepts()
    passed = {c["name"] for c in concepts if c["named"] or (c["checked"] and not c["weak"])}
    assert "ruddy" in passed and len(passed) - 1 <= 0.05 * len(names)


def test_an_inspection_of_patterns_without_effect_finds_no_shortcut():
    def effect(shift):
        return Effect.of(shift + 0.2 * torch.randn(20), 0.2 * torch.randn(10)).significant

    assert sum(any(effect(0) for _ in range(CANDIDATES)) for _ in range(100)) <= 5
    assert sum(effect(0.3) for _ in range(100)) > 95


@pytest.mark.parametrize("classes", [2, 10])
def test_features_that_tell_nothing_cast_no_doubt_on_labels(classes):
    labels, rows = torch.arange(200) % classes, torch.arange(200)
    assert sum(bool(doubtful_labels(torch.randn(200, 30), labels, rows)) for _ in range(40)) <= 2
