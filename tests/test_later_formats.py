"""Runs of formats 4 to 7, with patterns and edits.

Format 6 has a review, points and a check, and format 7 a normal class and a target.

Their photos are those of format 3. Never make these fixtures again: they stand for stored runs.
"""

import json
import re
import shutil
from pathlib import Path

import pytest
import torch

import mcbm
from mcbm.data.photos import Photos
from mcbm.features.extract import FeatureIds
from mcbm.store import migrate, records
from mcbm.store.cache import VectorCache
from mcbm.store.run import Folder
from mcbm.workflows.locate import locate_photos

FIXTURES = Path(__file__).parent / "fixtures"
PHOTOS = FIXTURES / "format-3" / "photos"


@pytest.mark.parametrize("name", ["format-4", "format-5", "format-6", "format-7"])
def test_it_opens_whole_explains_the_same_and_can_be_edited(name, tmp_path):
    fixture = FIXTURES / name
    stored = shutil.copytree(fixture / "run", tmp_path / "run")
    model, recorded = mcbm.load(stored), json.loads((fixture / "recorded.json").read_text())
    for expected in recorded["photos"]:
        (prediction,) = model.predict(photo := PHOTOS / expected["image"])
        assert prediction.label == expected["label"]
        assert prediction.concepts == pytest.approx(expected["concepts"], abs=2e-3)
        why = model.explain(photo)
        assert why.shift == pytest.approx(expected.get("shift", 0), abs=1e-4)
        assert why.why_unsure == expected.get("why_unsure", why.why_unsure)
        for reason in why.contributions:
            peak = expected["peaks"][reason.concept]
            assert reason.peak == (peak and pytest.approx(peak, abs=0.02))
    run = mcbm.Run(stored)
    for now, then in zip(run.concepts(), recorded["concepts"], strict=True):
        assert {field: now[field] for field in then} == then
    locate_photos(Folder(stored), PHOTOS)
    edits = [re.sub(r"exclude \S+png", "exclude 1 photo", text) for text in model.metrics["edits"]]
    assert run.rename("mine", "yours")["after"]["edits"][:-1] == edits
    kept = [(c["id"], c.get("review"), c["rules"]) for c in recorded["concepts"]]
    assert [(c["id"], c["review"], c["rules"]) for c in run.concepts()] == kept


def test_an_old_lesson_reads_the_region_that_its_name_holds(tmp_path):
    entries = [
        {"work": {"action": "name-region", "new": "Nucleus"}},
        {"work": {"action": "teach", "concept": {"name": "lobed nucleus"}}},
        {"work": {"action": "teach", "concept": {"name": "nucleuslike"}}},
        {"work": {"action": "teach", "concept": {"name": "pale nucleus", "regions": []}}},
    ]
    lessons = migrate.entries(tmp_path, entries)[1:]
    assert [entry["work"]["concept"]["regions"] for entry in lessons] == [["nucleus"], [], []]


def test_features_of_two_precisions_are_still_found_in_the_cache():
    (file,) = (FIXTURES / "format-4" / "run").glob("fitted-*")
    stored, photos = records.load_plain(file), Photos(["a", "b", "c"], ["a", "b", "c"])
    stored["features"] = {"first": "rough", "rest": "exact", "border": 2, "width": 1}
    for encoder, value in (("rough", 1.0), ("exact", 2.0)):
        VectorCache(encoder, "features").add(photos.ids, torch.full((3, 1), value))
    assert FeatureIds(**migrate.fit(stored)["features"]).read(photos)[:, 0].tolist() == [1, 1, 2]
