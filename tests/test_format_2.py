"""Two grounded runs. One has taught answers, a rule, a region's name and a checked table; the other
has findings, a removed shortcut and corrected labels.

Never make these fixtures again: they stand for the runs that users have stored.
"""

import json
import re
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest
from sklearn.metrics import roc_auc_score

import mcbm
from mcbm.data.photos import digest_of
from mcbm.store.run import Folder
from mcbm.workflows.locate import locate_photos
from tests.support import tiny

FIXTURE = Path(__file__).parent / "fixtures" / "format-2"


@pytest.fixture
def stored(tmp_path):
    return shutil.copytree(FIXTURE / "run", tmp_path / "run")


def test_it_opens_whole_and_explains_the_same(stored, tmp_path):
    model, run = mcbm.load(stored), mcbm.Run(stored)
    for expected in json.loads((FIXTURE / "recorded.json").read_text()):
        photo = FIXTURE / "photos" / expected["image"]
        (prediction,) = model.predict(photo)
        assert prediction.label == expected["label"]
        assert prediction.concepts == pytest.approx(expected["concepts"], abs=2e-3)
        for reason, peak in zip(
            model.explain(photo).contributions, expected["peaks"], strict=False
        ):
            present = reason.probability > 0.5
            assert reason.peak == (pytest.approx(peak, abs=0.02) if present else None)
    taught = run.concepts()[-1]
    assert (taught["name"], taught["rules"]) == ("some red", {"charlie": "against"})
    assert taught["by_people"] and "the core" in [region["name"] for region in run.regions()]
    assert run.answers(tmp_path / "answers.csv").read_text().count("some red") > 15


def values(run, name):
    return [
        prediction.concepts[name]
        for prediction in mcbm.load(run).predict(FIXTURE / "photos" / "test")
    ]


def test_its_variants_are_not_named_and_an_edit_leaves_their_values(stored):
    run = mcbm.Run(stored)
    first, second, *_ = variants = [c for c in run.concepts() if c["kind"] == "variant"]
    assert not any(concept["named"] for concept in variants)
    before = values(stored, second["name"])
    locate_photos(Folder(stored), FIXTURE / "photos")
    assert 0 <= run.drop(first["name"])["after"]["named_share"] < 1
    assert values(stored, second["name"]) == pytest.approx(before, abs=2e-3)
    assert second["id"] in [concept["id"] for concept in run.concepts()]
    assert json.loads((stored / "run.json").read_text())["format"] == 7


def test_a_refit_keeps_a_renamed_and_a_ruled_variant_as_they_are(stored, by_default):
    run = mcbm.Run(stored)
    renamed, ruled = [c["name"] for c in run.concepts() if c["name"] in tiny.PHRASES][:2]
    locate_photos(Folder(stored), FIXTURE / "photos")
    with run.batch():
        run.rename(renamed, "mine"), run.rule(ruled, "alfa", "never")
    before = {name: values(stored, name) for name in ("mine", ruled)}
    (backbone,) = FIXTURE.glob("run/backbone-*")
    settings = by_default | {"backbone": str(backbone), "controls": False}
    for seed in (0, 1):
        model = mcbm.fit(FIXTURE / "photos", out=stored, **settings, seed=seed)
        now = {concept["name"]: concept for concept in run.concepts()}
        assert len(now) == len(model.concepts) and now[ruled]["rules"] == {"alfa": "never"}
        assert [name for name, concept in now.items() if concept["kind"] == "variant"] == [*before]
        assert any(c["kind"] == "named" and renamed.split()[0] in n for n, c in now.items())
        for name, expected in before.items():
            assert values(stored, name) == pytest.approx(expected, abs=2e-3)
            assert not now[name]["named"]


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
        (prediction,) = model.predict(fixture / "photos" / expected["image"])
        assert (prediction.label, prediction.unfamiliar) == (
            expected["label"],
            expected["unfamiliar"],
        )
        assert prediction.probability == pytest.approx(expected["probability"], abs=2e-3)
    first = mcbm.Run(stored).findings(pictures=True)["shortcuts"][0]
    assert (first["label"], first["removed"]) == ("alfa", True)
    settings = by_default | {"preprocess": {"size": 96}, "controls": False}
    again = mcbm.fit(fixture / "photos", out=stored, **settings).metrics
    edits = [text.replace("test/charlie/0.png", "1 photo") for text in model.metrics["edits"]]
    texts = [re.sub(r", \d+% across and \d+% down", "", text) for text in again["edits"]]
    assert (texts, again["photos"]) == (edits, 11) and texts != again["edits"]
    assert not [warning for warning in again["warnings"] if "is not applied" in warning]


def test_its_answers_and_queued_edits_move_into_the_log(stored):
    """The rows that are added here have the form that format 2 gave them."""
    run, photos = mcbm.Run(stored), sorted((FIXTURE / "photos" / "train").rglob("*.png"))
    variant, edits = run.concepts()[0]["name"], run.evaluate()["edits"]
    with closing(sqlite3.connect(stored / "taught.sqlite")) as database, database:
        for id, undone in (("waiting", 0), ("undone", 1)):
            answers = {digest_of(photos[0]): True, digest_of(photos[-1]): False}
            row = [*map(json.dumps, (id, id, answers, {})), undone]
            database.execute("INSERT INTO lessons VALUES (?, ?, ?, ?, ?)", row)
    with closing(sqlite3.connect(stored / "jobs.sqlite")) as database, database:
        database.execute("CREATE TABLE jobs (id INTEGER PRIMARY KEY, work TEXT, result TEXT)")
        orders = [
            {"action": "drop", "names": ["some red"]},
            {"action": "rename", "names": [variant], "new": "mine"},
            {"action": "name_region", "region": 2, "new": "the rim"},
            {"action": "exclude", "photo": 1, "digest": digest_of(photos[1])},
        ]
        rows = zip(map(json.dumps, orders), ["{}", None, None, None], strict=True)
        database.executemany("INSERT INTO jobs (work, result) VALUES (?, ?)", rows)
    locate_photos(Folder(stored), FIXTURE / "photos")
    after = run.rename("some red", "ruddy")["after"]
    assert [path.name for path in stored.glob("*.sqlite")] == ["log.sqlite"]
    assert after["edits"][:3] == edits and len(after["edits"]) == 8
    assert {"waiting", "mine", "ruddy"} <= set(names := mcbm.load(stored).concepts)
    assert "undone" not in names and run.regions()[1]["name"] == "the rim"
    assert not any("set aside" in warning for warning in after["warnings"])
    with run.batch():
        for _ in after["edits"]:
            run.undo()
    assert run.evaluate()["edits"] == [] and run.redo()["edit"] == edits[0]


def test_a_phrase_is_added_although_it_has_no_windows(stored, quick, monkeypatch):
    monkeypatch.chdir(Path(quick["backbone"]).parent)
    monkeypatch.setattr("mcbm.workflows.add.image_text_model", lambda _: "clip")
    locate_photos(Folder(stored), FIXTURE / "photos")
    mcbm.Run(stored).add("blue")
    predictions = mcbm.load(stored).predict(FIXTURE / "photos" / "train")
    blue = ["blue" in Path(p.image).name for p in predictions]
    assert roc_auc_score(blue, [p.concepts["blue"] for p in predictions]) > 0.9
