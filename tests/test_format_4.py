"""A run with patterns of both kinds, an added phrase, and edits of its patterns.

Its photos are those of format 3. Never make this fixture again: it stands for stored runs.
"""

import json
import shutil
from pathlib import Path

import pytest

import mcbm
from mcbm.store.run import Folder
from mcbm.workflows.locate import locate_photos

FIXTURE = Path(__file__).parent / "fixtures" / "format-4"
PHOTOS = FIXTURE.with_name("format-3") / "photos"


def test_it_opens_whole_explains_the_same_and_can_be_edited(tmp_path):
    stored = shutil.copytree(FIXTURE / "run", tmp_path / "run")
    model, recorded = mcbm.load(stored), json.loads((FIXTURE / "recorded.json").read_text())
    for expected in recorded["photos"]:
        (prediction,) = model.predict(photo := PHOTOS / expected["image"])
        assert prediction.label == expected["label"]
        assert prediction.concepts == pytest.approx(expected["concepts"], abs=2e-3)
        for reason in model.explain(photo).contributions:
            peak = expected["peaks"][reason.concept]
            assert reason.peak == (peak and pytest.approx(peak, abs=0.02))
    run = mcbm.Run(stored)
    for now, then in zip(run.concepts(), recorded["concepts"], strict=True):
        assert {name: now[name] for name in then} == then
    locate_photos(Folder(stored), PHOTOS)
    assert run.rename("mine", "yours")["after"]["edits"][:-1] == model.metrics["edits"]
