"""A run that the first release made, with edits and paid answers, keeps working.

`fixtures/format-1-paid` holds the run, its photos, its backbone, and `recorded.json`: the fit's
settings and what that release predicted. The answers came from `support/server.py`. The run has no
`stages/`, so only `answers.sqlite` can spare the calls. Never make this fixture again with newer
code: it stands for the runs that users already have.

An answer is stored under the exact photos that were shown, so a refit must rank photos as that
release did. The autoencoder's settings were chosen so that rounding on another CPU reorders none.
"""

import json
import shutil
from pathlib import Path

import pytest

import mcbm

FIXTURE = Path(__file__).parent / "fixtures" / "format-1-paid"
RECORDED = json.loads((FIXTURE / "recorded.json").read_text())
CONCEPTS = list(RECORDED["predictions"][0]["concepts"])


@pytest.fixture(autouse=True)
def moved(tmp_path, monkeypatch, empty_cache):
    """Work in a copy, as on another machine: the photos have moved, and nothing is cached."""
    monkeypatch.chdir(shutil.copytree(FIXTURE, tmp_path / "moved"))


@pytest.fixture
def same_fit(server):
    return RECORDED["settings"] | {"out": "run", "backbone": "backbone", "base_url": server.url}


def assert_predicts_as_recorded(tolerance):
    predictions = mcbm.load("run").predict(
        [expected["image"] for expected in RECORDED["predictions"]]
    )
    for prediction, expected in zip(predictions, RECORDED["predictions"], strict=True):
        assert prediction.label == expected["label"]
        assert prediction.probability == pytest.approx(expected["probability"], abs=tolerance)
        assert prediction.concepts == pytest.approx(expected["concepts"], abs=tolerance)


def test_it_opens_and_predicts_the_same_without_its_training_photos():
    shutil.rmtree("photos/train"), shutil.rmtree("backbone")
    assert_predicts_as_recorded(1e-4)
    run, first = mcbm.Run("run"), RECORDED["predictions"][0]
    assert [concept["name"] for concept in run.concepts()] == CONCEPTS
    assert run.evaluate()["edits"] == RECORDED["edits"]
    why = mcbm.load("run").explain(first["image"])
    assert why.label == first["label"]
    assert why.probability == pytest.approx(first["probability"], abs=1e-4)
    assert why._repr_png_().startswith(b"\x89PNG")


def test_the_same_fit_keeps_the_edits_and_pays_nothing(same_fit, server):
    metrics = mcbm.fit("photos", **same_fit).metrics
    assert not server.calls
    assert {key: metrics["usage"][key] for key in RECORDED["usage"]} == pytest.approx(
        RECORDED["usage"]
    )
    assert metrics["edits"] == RECORDED["edits"]
    assert_predicts_as_recorded(0.05)


def test_without_its_answers_the_same_fit_would_pay(same_fit, server):
    Path("run/answers.sqlite").unlink()
    assert mcbm.fit("photos", **same_fit).metrics["usage"]["calls"] == RECORDED["usage"]["calls"]
    assert len(server.calls) == RECORDED["usage"]["calls"] - 1  # One call embeds the names.


def test_it_can_be_edited_and_its_old_edits_undone(same_fit, server):
    mcbm.fit("photos", **same_fit)  # Tells the run where its photos are now.
    run = mcbm.Run("run")
    assert run.drop("sunny")["after"]["edits"] == [*RECORDED["edits"], "drop 'sunny'"]
    assert set(mcbm.load("run").concepts) == set(CONCEPTS) - {"sunny"}
    run.undo()
    assert_predicts_as_recorded(0.05)
    left = [run.undo()["after"]["edits"] for _ in RECORDED["edits"]]
    assert left == [RECORDED["edits"][:count] for count in reversed(range(len(left)))]
    assert set(mcbm.load("run").concepts) == {
        f"{colour} paint" for colour in ("red", "green", "blue", "yellow")
    }
    assert not server.calls


def test_its_stored_fit_is_read_as_it_is():
    """A refit replaces the stored fit, so this is the test that reads the released one."""
    metrics = mcbm.Run("run").evaluate("photos/test")
    stored = json.loads(Path("run/metrics.json").read_text())
    assert metrics["accuracy"] == stored["accuracy"]
    assert metrics["black_box"]["accuracy"] == stored["black_box"]["accuracy"]
    assert metrics["concept_auc"]["macro"] == pytest.approx(stored["concept_auc"]["macro"])
    with pytest.raises(mcbm.McbmError, match="/srv/example/photos"):
        mcbm.Run("run").undo()
    assert_predicts_as_recorded(1e-4)
