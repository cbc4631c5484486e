"""What a person did to photos and classes holds, whatever happens to the files and the run."""

import json
import os
import shutil
import sys
from pathlib import Path
from random import Random

import pytest
from PIL import Image
from PIL.PngImagePlugin import PngInfo

import mcbm
from mcbm.cli import main
from mcbm.data.photos import digest_of
from mcbm.store import records
from tests.support import tiny


def retag(path, text="a keyword"):
    """Change a PNG's or a JPEG's bytes as a photo manager does, and none of its pixels."""
    if path.suffix == ".jpg":
        data, comment = path.read_bytes(), text.encode()
        size = (len(comment) + 2).to_bytes(2)
        path.write_bytes(data[:2] + b"\xff\xfe" + size + comment + data[2:])
    else:
        (info := PngInfo()).add_text("Keywords", text)
        Image.open(path).copy().save(path, pnginfo=info)


def rename_classes(photos, names):
    for split in photos.iterdir():
        for old in names:
            (split / old).rename(split / f"{old}.")
        for old, new in names.items():
            (split / f"{old}.").rename(split / new)


def by_name(run, column="label"):
    return {Path(row["image"]).name: row[column] for row in mcbm.Run(run).table()}


@pytest.fixture
def fit(own_photos, quick, tmp_path):
    def call(data=own_photos, **settings):
        return mcbm.fit(data, out=tmp_path / "run", **quick | {"controls": False} | settings)

    return call


@pytest.fixture
def own(fit, tmp_path):
    fit()
    return tmp_path / "run"


def test_the_table_has_every_photo_as_the_model_sees_it(fitted, photos):
    rows, model = mcbm.Run(fitted).table(), mcbm.load(fitted)
    assert sorted(row["image"] for row in rows) == sorted(map(str, photos.rglob("*.png")))
    for row, said in zip(rows, model.predict([row["image"] for row in rows]), strict=True):
        assert (row["predicted"], row["unsure"]) == (said.label, said.unsure)
        assert row["concepts"] == pytest.approx(said.concepts, abs=1e-3)
        assert row["label"] == Path(row["image"]).parent.name
        assert (row["split"] == "test") == ("-test" in Path(row["image"]).name)
    tested = [row["black_box"] == row["label"] for row in rows if row["split"] == "test"]
    assert sum(tested) / len(tested) == pytest.approx(model.metrics["black_box"]["accuracy"])


@pytest.mark.parametrize("suffix", [".png", ".jpg"])
def test_corrections_and_answers_outlast_a_new_tag(suffix, own_photos, fit, tmp_path):
    files = sorted(own_photos.glob("train/alfa/*"))[:3]
    for path in files if suffix == ".jpg" else ():
        Image.open(path).save(path.with_suffix(suffix)), path.unlink()
    gone, wrong, answered = files = [path.with_suffix(suffix) for path in files]
    fit()
    with (run := mcbm.Run(tmp_path / "run")).batch():
        run.exclude(gone), run.relabel({wrong: "bravo"})
        run.teach("warm", answered, sorted(own_photos.glob("train/delta/*"))[:2])
    for path in files:
        digest = digest_of(path)
        retag(path)
        assert digest_of(path) != digest
    assert "warm" in fit().concepts
    labels = by_name(tmp_path / "run")
    assert gone.name not in labels and labels[wrong.name] == "bravo"
    assert f"{answered},warm,1" in run.answers(tmp_path / "a.csv").read_text()


def test_an_exclusion_holds_for_copies_until_it_is_taken_back(own_photos, fit, tmp_path, cli):
    photo, out = own_photos / "train" / "alfa" / "alfa-train0.png", tmp_path / "run"
    copies = {photo.name, shutil.copy(photo, photo.with_name("a copy.png")).name}
    fit()
    (run := mcbm.Run(out)).exclude(photo)
    run.relabel({photo: "bravo"}), run.confirm(photo)
    assert copies.isdisjoint(by_name(out))
    photo.unlink(), fit()
    assert copies.isdisjoint(by_name(out))
    assert cli("inspect", out, "--include", photo.with_name("a copy.png"))[0] == 0
    assert by_name(out)["a copy.png"] == "bravo"


def test_an_excluded_photo_is_in_no_picture_and_no_shown_text(grounded_run, pair_photos):
    (file,) = grounded_run.glob("fitted-*")
    patches = records.load_plain(file)["draft"]["patches"]
    digest, patch = next(item for shown in patches.values() for item in shown.items())
    (photo,) = (path for path in pair_photos.rglob("*.png") if digest_of(path) == digest)
    mcbm.Run(grounded_run).exclude(photo)
    for file in filter(Path.is_file, grounded_run.rglob("*")):
        assert patch.encode() not in file.read_bytes(), file
    for name in ("report.html", "metrics.json"):
        assert f"{photo.parent.name}/{photo.name}" not in (grounded_run / name).read_text("utf-8")


@pytest.mark.parametrize("names", [{"alfa": "zulu"}, {"alfa": "bravo", "bravo": "alfa"}])
def test_rules_and_relabels_follow_a_class_by_its_photos(names, own, own_photos, fit):
    concept, wrong = mcbm.load(own).concepts[0], own_photos / "train/delta/delta-train0.png"
    with (run := mcbm.Run(own)).batch():
        run.rule(concept, "alfa", "never"), run.relabel({wrong: "alfa"})
    rename_classes(own_photos, names), fit()
    assert [c["rules"] for c in run.concepts() if c["rules"]] == [{names["alfa"]: "never"}]
    assert by_name(own)[wrong.name] == names["alfa"]


def test_photos_keep_their_splits_when_others_are_added(own_photos, fit, tmp_path):
    data, out = own_photos / "train", tmp_path / "run"
    later = [data / "delta", *sorted(data.glob("alfa/*"))[:9]]
    for path in later:
        path.rename(tmp_path / path.name)
    fit(data)
    before = by_name(out, "split")
    for path in later:
        (tmp_path / path.name).rename(path)
    changes = fit(data, seed=1).metrics["changes"]
    after = by_name(out, "split")
    assert before.items() < after.items() and "split" in changes["pinned"][0]
    assert {split for name, split in after.items() if "delta" in name} == {"train", "val", "test"}
    assert changes["photos"] == list(before.values()).count("test")


def test_a_dry_run_writes_nothing_to_the_run(own, own_photos, quick, server, tmp_path):
    def contents():
        return {file: file.read_bytes() for file in own.rglob("*") if file.is_file()}

    before, paid = contents(), quick | {"annotator": "openai:model", "base_url": server.url}
    for out in (own, tmp_path / "new"):
        assert mcbm.estimate(own_photos, out=out, **paid)["calls"] > 0
    assert contents() == before and not (tmp_path / "new").exists()


def test_an_older_log_loses_no_edit(run, tmp_path):
    opened, (first, second, third, *_) = mcbm.Run(run), mcbm.load(run).concepts
    opened.rename(first, "one"), opened.rename(third, "taken back")
    shutil.copy(run / "log.sqlite", tmp_path / "old")
    opened.undo(), opened.rename(second, "two")
    shutil.copy(tmp_path / "old", run / "log.sqlite")
    mcbm.Run(run).rename(third, "three")
    assert mcbm.load(run).concepts[:3] == ["one", "two", "three"]
    mcbm.Run(run).undo(), mcbm.Run(run).undo()
    assert mcbm.load(run).concepts[:3] == ["one", second, third]


def test_an_edit_that_is_interrupted_after_it_is_published_stays(run, cli, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    first, second, *_ = mcbm.load(run).concepts
    with monkeypatch.context() as patch:
        patch.setattr("mcbm.workflows.batch.close_edits", interrupt)
        status, _, err = cli("concepts", "rename", run, first, "one")
    assert status == 130 and "Made: rename" in err
    mcbm.Run(run).rename(second, "two")
    assert mcbm.load(run).concepts[:2] == ["one", "two"]


def test_a_lesson_that_fails_is_not_made_later(run, photos, cli, monkeypatch):
    def full(_):
        raise OSError("No space left on device")

    yes, no = (next(photos.glob(f"train/{name}/*")) for name in ("alfa", "bravo"))
    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", full)
        status, _, err = cli("concepts", "teach", run, "warm", present=yes, absent=no)
    assert status == 1 and "Not made: teach" in err
    mcbm.Run(run).rename(mcbm.load(run).concepts[0], "one")
    assert "warm" not in mcbm.load(run).concepts


def test_an_undo_that_could_not_be_printed_counts_once_when_repeated(run, capsys, monkeypatch):
    first, second, *_ = mcbm.load(run).concepts
    mcbm.Run(run).rename(first, "one"), mcbm.Run(run).rename(second, "two")
    reader, writer = os.pipe()
    os.close(reader)
    with os.fdopen(writer, "w") as closed, monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", closed)
        assert main(["concepts", "undo", str(run)]) == 141
    assert "Made: undo" in capsys.readouterr().err
    assert main(["concepts", "undo", str(run)]) == 0
    assert mcbm.load(run).concepts[:2] == ["one", second]
    mcbm.Run(run).undo()
    assert mcbm.load(run).concepts[0] == first


def test_a_check_is_an_edit_and_says_how_often_a_cited_name_is_right(
    grounded_run, pair_photos, tmp_path, cli
):
    run, name, random = mcbm.Run(grounded_run), "red paint", Random(0)
    labels = {p: "red" in p.name and random.random() < 0.7 for p in pair_photos.rglob("*.png")}
    rows = [f"{path},{label}" for path, label in labels.items()]
    (table := tmp_path / "people.csv").write_text("\n".join([f"image,{name}", *rows]))
    before = run.concepts()
    assert "nobody has checked" in cli("concepts", "list", grounded_run)[1]
    run.check(table)
    model, tested = mcbm.load(grounded_run), sorted(pair_photos.glob("test/*/*"))
    cited = [
        labels[path]
        for path in tested
        for reason in model.explain(path).contributions
        if reason.concept == name and reason.value > 0 and reason.contribution > 0
    ]
    (truth,) = (c["right_when_cited"] for c in run.concepts() if c["name"] == name)
    assert (truth["photos"], truth["share"]) == (len(cited), pytest.approx(sum(cited) / len(cited)))
    assert truth["interval"][0] < 0.7 < truth["interval"][1]
    assert model.metrics["names_right"] == truth
    assert "people.csv" in run.undo()["edit"] and run.concepts() == before


def test_a_fit_that_would_lose_kept_concepts_is_refused(own, own_photos, fit):
    mcbm.Run(own).keep(*mcbm.load(own).concepts[:4])
    before = (own / "model.safetensors").read_bytes()
    with pytest.raises(mcbm.McbmError, match="cannot keep your edit `keep"):
        fit(backbone=tiny.network(), preprocess={"size": 48}, max_concepts=2)
    assert (own / "model.safetensors").read_bytes() == before
    assert mcbm.load(own).predict(own_photos / "test")


def test_a_name_keeps_its_check_through_a_capital_and_a_way_back(grounded_run):
    def standing():
        return {**run.concepts()[k], "name": None, "edited": None}

    run, k = mcbm.Run(grounded_run), mcbm.load(grounded_run).concepts.index("red paint")
    before = standing()
    run.rename("red paint", "Red paint")
    assert before["checked"] and standing() == before
    change = run.rename("Red paint", "rust")
    assert not standing()["checked"]
    assert change["after"]["named_share"] < change["before"]["named_share"]
    run.rename("rust", "red paint")
    assert standing() == before


@pytest.mark.slow
def test_grounding_off_and_then_on_gives_the_model_of_a_fresh_fit(
    grounded, pair_photos, by_default, tmp_path
):
    settings = by_default | {"lean": mcbm.load(grounded).metrics["lean"], "controls": False}
    mcbm.fit(pair_photos, out=tmp_path / "run", **settings, grounding="off")
    mcbm.fit(pair_photos, out=tmp_path / "run", **settings, grounding="auto")
    assert mcbm.Run(tmp_path / "run").table() == mcbm.Run(grounded).table()


def test_a_bare_fit_rebuilds_a_damaged_model(own, own_photos, cli):
    mcbm.Run(own).rename(mcbm.load(own).concepts[0], "one")
    before = mcbm.Run(own).table()
    (own / "model.safetensors").write_bytes(b"junk")
    assert cli("fit", own_photos, out=own)[0] == 0 and mcbm.Run(own).table() == before


@pytest.mark.slow
def test_clearing_the_cache_loses_nothing(own_photos, by_default, tmp_path, empty_cache):
    mcbm.fit(own_photos, out=tmp_path / "run", **by_default, controls=False)
    yes, no = (sorted(own_photos.glob(f"train/{name}/*"))[:5] for name in ("alfa", "bravo"))
    with (run := mcbm.Run(tmp_path / "run")).batch():
        run.teach("warm", yes, no), run.add("cool", no), run.add("blue")
    before = run.table()
    for again in (lambda: None, lambda: mcbm.fit(own_photos, out=tmp_path / "run")):
        shutil.rmtree(empty_cache), again()
        after = mcbm.Run(tmp_path / "run").table()
        assert json.dumps(after) == json.dumps(before)
