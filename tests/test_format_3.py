"""A run with detectors of windows, and a log with most kinds of edit and an undo.

Never make this fixture again: it stands for the runs that users have stored.
"""

import json
import shutil
from pathlib import Path

import pytest
import torch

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


def test_its_patterns_lose_only_their_peaks_and_its_state_dict_loads(stored):
    model, cited = mcbm.load(stored), set()
    for photo in FIXTURE.glob("photos/test/*/*"):
        for reason in model.explain(photo).contributions:
            cited.add(placed := reason.value > 0 and reason.kind != "pattern")
            assert (reason.peak is not None) == placed
    listed = mcbm.Run(stored).concepts()
    share = sum(concept["support"] for concept in listed if concept["kind"] != "pattern")
    assert cited == {True, False} and model.metrics["located_share"] == pytest.approx(share)
    then = dict.fromkeys(("_layer.probes.region", "_directions", "_centre"), torch.zeros(1))
    assert not model.load_state_dict(model.state_dict() | then).unexpected_keys


def test_it_can_be_edited_and_a_refit_keeps_its_edits_and_their_patterns(stored, by_default):
    def values():
        found = mcbm.load(stored).predict(FIXTURE / "photos" / "test")
        return [one.concepts[name] for one in found for name in ("mine", ruled, "both")]

    run = mcbm.Run(stored)
    renamed, ruled, *merged = [c["name"] for c in run.concepts() if c["kind"] == "pattern"][:4]
    locate_photos(Folder(stored), FIXTURE / "photos")
    assert run.redo()["edit"] == "drop 'yellow paint'"
    assert run.drop("green paint")["after"]["accuracy"] > 0.6
    with run.batch():
        run.undo(), run.undo()
        run.rename(renamed, "mine"), run.rule(ruled, "alfa", "never")
        run.merge(*merged, name="both")
    before, edits, (backbone,) = values(), run.evaluate()["edits"], FIXTURE.glob("run/backbone-*")
    settings = by_default | {"backbone": str(backbone), "controls": False}
    metrics = mcbm.fit(FIXTURE / "photos", out=stored, **settings).metrics
    assert metrics["edits"] == edits and len(edits) == 10 and not metrics["changes"]["set_aside"]
    now = {concept["name"]: concept for concept in run.concepts()}
    assert now["some red"]["rules"] == {"charlie": "against"} and now["some red"]["by_people"]
    assert values() == pytest.approx(before, abs=2e-3)
    assert not any(now[name]["located"] for name in ("mine", ruled, "both"))
