"""Two grounded runs. One has taught answers, a rule, a region's name and a checked table; the other
has findings, a removed shortcut and corrected labels.

Never make these fixtures again: they stand for the runs that users have stored.
"""

import json
import shutil
from pathlib import Path

import pytest

import mcbm

FIXTURE = Path(__file__).parent / "fixtures" / "format-2"


@pytest.fixture
def stored(tmp_path):
    return shutil.copytree(FIXTURE / "run", tmp_path / "run")


def test_it_opens_whole_and_explains_the_same(stored, tmp_path):
    model, run = mcbm.load(stored), mcbm.Run(stored)
    for expected in json.loads((FIXTURE / "recorded.json").read_text()):
        photo = FIXTURE / "photos" / expected["image"]
        (found,) = model.predict(photo)
        assert found.label == expected["label"]
        assert found.concepts == pytest.approx(expected["concepts"], abs=2e-3)
        peak = model.explain(photo).contributions[0].peak
        assert peak == pytest.approx(expected["peaks"][0], abs=0.02)
    taught = run.concepts()[-1]
    assert (taught["name"], taught["rules"]) == ("some red", {"charlie": "against"})
    assert taught["by_people"] and "the core" in [region["name"] for region in run.regions()]
    assert run.answers(tmp_path / "answers.csv").read_text().count("some red") > 15


def test_a_refit_keeps_its_answers_and_rules(stored, by_default):
    model = mcbm.fit(FIXTURE / "photos", out=stored, **by_default, controls=False)
    taught = mcbm.Run(stored).concepts()[-1]
    assert model.metrics["grounded"] and taught["name"] == "some red"
    assert taught["rules"] == {"charlie": "against"} and taught["classes"].get("charlie", 0) <= 0


def test_an_inspected_run_opens_whole_and_a_refit_keeps_its_edits(by_default, tmp_path):
    fixture = FIXTURE.with_name("format-2-inspected")
    stored = shutil.copytree(fixture / "run", tmp_path / "run")
    model = mcbm.load(stored)
    for expected in json.loads((fixture / "recorded.json").read_text()):
        (found,) = model.predict(fixture / "photos" / expected["image"])
        assert (found.label, found.unfamiliar) == (expected["label"], expected["unfamiliar"])
        assert found.probability == pytest.approx(expected["probability"], abs=2e-3)
    first = mcbm.Run(stored).findings(pictures=True)["shortcuts"][0]
    assert (first["label"], first["removed"]) == ("alfa", True)
    settings = by_default | {"preprocess": {"size": 96}, "controls": False}
    again = mcbm.fit(fixture / "photos", out=stored, **settings).metrics
    assert (again["edits"], again["photos"]) == (model.metrics["edits"], 11)
    skipped = [warning for warning in again["warnings"] if "is not applied" in warning]
    assert all("`rename" in warning for warning in skipped)  # Names differ by machine.
