"""A run with detectors of windows, and a log with most kinds of edit and an undo.

Never make this fixture again: it stands for the runs that users have stored.
"""

import json
import shutil
from pathlib import Path

import pytest

import mcbm
from mcbm.store.run import Folder
from mcbm.workflows.locate import locate_photos

FIXTURE = Path(__file__).parent / "fixtures" / "format-3"


@pytest.fixture
def stored(tmp_path):
    return shutil.copytree(FIXTURE / "run", tmp_path / "run")


def test_it_opens_whole_and_explains_the_same(stored):
    model, recorded = mcbm.load(stored), json.loads((FIXTURE / "recorded.json").read_text())
    for expected in recorded["photos"]:
        (prediction,) = model.predict(photo := FIXTURE / "photos" / expected["image"])
        assert prediction.label == expected["label"]
        assert prediction.concepts == pytest.approx(expected["concepts"], abs=2e-3)
        assert model.explain(photo).named_share == pytest.approx(expected["named_share"], abs=2e-3)
    for now, then in zip(mcbm.Run(stored).concepts(), recorded["concepts"], strict=True):
        assert {name: now[name] for name in then} == then


def test_it_can_be_edited_and_a_refit_keeps_its_edits(stored, by_default):
    run, edits = mcbm.Run(stored), mcbm.load(stored).metrics["edits"]
    locate_photos(Folder(stored), FIXTURE / "photos")
    assert run.redo()["edit"] == "drop 'yellow paint'"
    assert run.drop("green paint")["after"]["accuracy"] > 0.6
    run.undo(), run.undo()
    (backbone,) = FIXTURE.glob("run/backbone-*")
    settings = by_default | {"backbone": str(backbone), "controls": False}
    metrics = mcbm.fit(FIXTURE / "photos", out=stored, **settings).metrics
    assert metrics["edits"] == edits and not any("not applied" in w for w in metrics["warnings"])
    taught = next(concept for concept in run.concepts() if concept["name"] == "some red")
    assert taught["rules"] == {"charlie": "against"} and taught["by_people"]
