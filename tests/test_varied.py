"""Photos in which a concept is not a class, so that a class detector cannot pass for a concept."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from sklearn.metrics import roc_auc_score

import mcbm
from tests.support import varied

SETTINGS = {"controls": False}
"""For every fit here, on top of `quick`."""

FOLLOWS = 0.7
"""The within-class ROC-AUC from which a concept counts as following its colour."""


@pytest.fixture(scope="session")
def pairs(quick, tmp_path_factory):
    """Return a function that fits the pairs of colours, and predicts their test photos."""
    folder = tmp_path_factory.mktemp("varied")
    photos = varied.draw_pairs(folder / "photos")

    def predictions(**settings):
        model = mcbm.fit(photos, out=folder / "run", **quick | SETTINGS | settings)
        return model.predict(photos / "test")

    return predictions


def classes_of(predictions):
    return np.array([Path(p.image).parent.name for p in predictions])


def has(colour, predictions):
    return np.array([colour in varied.colours_of(p.image) for p in predictions])


def within_class_auc(truth, values, classes):
    groups = (classes == name for name in set(classes))
    return np.mean([roc_auc_score(truth[g], values[g]) for g in groups if len(set(truth[g])) > 1])


def name_truth(predictions):
    """Each concept's within-class ROC-AUC for the colour that its name starts with."""
    return {
        name: within_class_auc(
            has(name.split()[0], predictions),
            np.array([p.concepts[name] for p in predictions]),
            classes_of(predictions),
        )
        for name in predictions[0].concepts
        if not name.startswith("pattern")
    }


def accuracy(predictions):
    return np.mean(classes_of(predictions) == [p.label for p in predictions])


def test_concepts_follow_their_colour_within_a_class(pairs):
    predictions = pairs()
    truth = name_truth(predictions)
    assert len({name.split()[0] for name in truth}) >= 3
    assert min(truth.values()) > FOLLOWS, truth
    assert accuracy(predictions) > 0.8


@pytest.mark.parametrize("colour", ["red", "blue", "yellow"])
def test_a_class_detector_passes_across_classes_but_fails_within_them(colour, tmp_path):
    paths = sorted(varied.draw_pairs(tmp_path, train=0, test=40).rglob("*.png"))
    classes = np.array([path.parent.name for path in paths])
    truth = np.array([colour in varied.colours_of(path) for path in paths])
    share_in_class = np.array([truth[classes == name].mean() for name in classes])
    detector = share_in_class + np.random.default_rng(0).normal(0, 0.01, len(paths))
    assert roc_auc_score(truth, detector) > 0.9
    assert within_class_auc(truth, detector, classes) < FOLLOWS


def test_lean_trades_true_names_for_accuracy(pairs):
    names_first, accuracy_first = pairs(lean=0), pairs(lean=1)
    truest, loosest = (np.mean([*name_truth(p).values()]) for p in (names_first, accuracy_first))
    assert truest > 0.9 and truest > loosest + 0.05
    assert accuracy(accuracy_first) > accuracy(names_first)


@pytest.mark.slow
def test_erasing_takes_a_mark_out_of_the_other_concepts_and_dropping_does_not(quick, cli, tmp_path):
    photos, run = varied.draw_marked(tmp_path / "photos"), tmp_path / "dropped"
    mcbm.fit(photos, out=run, **quick | SETTINGS)
    examples = sorted((photos / "train").rglob("*-marked.png"))
    mcbm.Run(run).add("a bar", examples)
    clean = [Image.open(path) for path in sorted((photos / "test").rglob("*.png"))]

    def effect_of_the_mark(run, *flags):
        """How far it moves the remaining concepts, and how many decisions it changes."""
        assert cli("concepts", "drop", run, "a bar", *flags)[0] == 0
        model = mcbm.load(run)
        assert "a bar" not in model.concepts and model.metrics["accuracy"] > 0.8
        both = model.predict(clean), model.predict(map(varied.with_mark, clean))
        before, after = (
            np.array([[*p.concepts.values()] for p in predictions]) for predictions in both
        )
        changed = sum(a.label != b.label for a, b in zip(*both, strict=True))
        return np.abs((after - before).mean(0)).mean(), changed

    erased = effect_of_the_mark(shutil.copytree(run, tmp_path / "erased"), "--erase")
    dropped = effect_of_the_mark(run)
    assert dropped[0] > 0.4  # in standard deviations: there is something to erase
    assert erased[0] < 0.7 * dropped[0] and erased[1] < dropped[1]
