"""`inspect` from end to end, on drawn photos with a planted mark."""

import csv
import io
import json
import shutil
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
from PIL import Image

import mcbm
from mcbm.data.photos import digest_of
from mcbm.inspection.removal import Indifference
from tests.support import varied

VICTIM = "alfa"


@pytest.fixture(scope="module")
def stamped(tmp_path_factory):
    return varied.draw_stamped(tmp_path_factory.mktemp("stamped"))


@pytest.fixture(scope="module")
def settings(by_default):
    """The model leans on patterns, since a pattern is what takes up the stamp."""
    return by_default | {"preprocess": {"size": 96}, "controls": False, "lean": 1}


@pytest.fixture(scope="module")
def inspected(stamped, settings, tmp_path_factory):
    out = tmp_path_factory.mktemp("runs") / "inspected"
    mcbm.fit(stamped, out=out, **settings)
    mcbm.Run(out).inspect()
    return out


@pytest.fixture
def run_copy(inspected, tmp_path):
    return shutil.copytree(inspected, tmp_path / "run")


def accuracy(run, photos, change=lambda photo: photo, classes=("bravo", "charlie")):
    paths = [path for name in classes for path in sorted((photos / "test" / name).iterdir())]
    predictions = mcbm.load(run).predict([change(Image.open(path)) for path in paths])
    return np.mean(
        [one.label == path.parent.name for one, path in zip(predictions, paths, strict=True)]
    )


def test_a_mark_on_every_photo_of_a_class_is_the_first_shortcut(inspected, stamped):
    assert accuracy(inspected, stamped, varied.with_stamp) < accuracy(inspected, stamped) - 0.3
    first = mcbm.Run(inspected).findings()["shortcuts"][0]
    assert (first["id"], first["label"]) == ("s1", VICTIM)
    assert first["effect"] > 0.3 and first["black_box_effect"] > 0.3 and first["share"] > 0.9
    assert "in a fixed place" in first["foreign"]
    x, y = (np.mean(varied.STAMP[i::2]) / 48 for i in (0, 1))
    for photo in first["photos"]:
        left, top, right, bottom = photo["box"]
        assert Path(photo["image"]).parts[-3:-1] == ("train", VICTIM)
        assert left < x < right and top < y < bottom and (right - left) * (bottom - top) < 0.3


@pytest.mark.slow
def test_removal_holds_in_onnx_and_after_a_refit_and_can_be_undone(
    run_copy, stamped, settings, cli
):
    clean, before = accuracy(run_copy, stamped), accuracy(run_copy, stamped, varied.with_stamp)
    status, out, _ = cli("inspect", run_copy, "--remove", "s1", "--json")
    (effects,) = json.loads(out)["shortcuts"]
    assert status == 0 and effects["effect_before"] > 0.3 and abs(effects["effect"]) < 0.1
    run = mcbm.Run(run_copy)
    shown = next(s for s in run.findings()["shortcuts"] if s["id"] == "s1")
    assert shown["removed"] and shown["effect"] == effects["effect"]
    assert accuracy(run_copy, stamped, varied.with_stamp) >= clean - 0.05
    assert accuracy(run_copy, stamped, classes=[VICTIM]) >= 0.9

    run.export_onnx(run_copy / "model.onnx")
    photo = varied.with_stamp(Image.open(next((stamped / "test" / "bravo").iterdir())))
    pixels = mcbm.load(run_copy).preprocess(photo)[None].numpy()
    chances, _ = onnxruntime.InferenceSession(run_copy / "model.onnx").run(None, {"image": pixels})
    assert chances.argmax() == 1

    with pytest.raises(mcbm.McbmError, match="removed already"):
        run.remove_shortcuts("s1")
    again = {s["id"]: s for s in run.inspect()["shortcuts"]}
    assert again["s1"]["removed"] and again["s1"]["effect_before"] == effects["effect_before"]
    run.undo()
    assert accuracy(run_copy, stamped, varied.with_stamp) == before
    assert not any(s["removed"] for s in run.findings()["shortcuts"])

    run.remove_shortcuts("s1")
    mcbm.fit(stamped, out=run_copy, **settings, grounding="off", seed=1)
    assert accuracy(run_copy, stamped, varied.with_stamp) >= clean - 0.05


def test_a_concept_taught_after_a_removal_does_not_bring_the_mark_back(run_copy, stamped):
    run = mcbm.Run(run_copy)
    run.remove_shortcuts("s1")
    asked = run.ask("warm", 24)
    present = [path for path in asked if path.parent.name == VICTIM]
    run.teach("warm", present, [path for path in asked if path not in present])
    photos = [Image.open(path) for path in (stamped / "test" / "bravo").iterdir()]
    plain, marked = (
        np.mean([one.concepts["warm"] for one in mcbm.load(run_copy).predict(shown)])
        for shown in (photos, map(varied.with_stamp, photos))
    )
    assert abs(marked - plain) < 0.3


@pytest.mark.slow
def test_a_swapped_label_and_a_copy_are_found_and_settled(photos, quick, tmp_path, cli):
    data, out = shutil.copytree(photos, tmp_path / "a=b"), tmp_path / "run"
    first, second = sorted((data / "train").iterdir())[:2]
    wrong = Path(shutil.move(next(first.iterdir()), second / "wrong.png"))
    source, copy = sorted(first.iterdir())[0], data / "test" / first.name / "copy.bmp"
    Image.open(source).save(copy)
    before = mcbm.fit(data, out=out, **quick, controls=False).metrics
    files = {path: digest_of(path) for path in data.rglob("*.*")}

    findings = json.loads(cli("inspect", out, "--json")[1])
    doubts = [(d["image"], d["label"], d["suggested"]) for d in findings["doubtful_labels"]]
    assert (str(wrong), second.name, first.name) in doubts[:3]
    assert findings["duplicates"][0]["images"] == [str(source), str(copy)]

    status, _, err = cli("inspect", out, "--relabel", f"{wrong}={first.name}", "--exclude", copy)
    run = mcbm.Run(out)
    assert status == 0 and "excluded 1 test photos" in err
    assert run.evaluate()["photos"] == before["photos"] - 1
    after = run.findings()
    assert after["outdated"] and str(wrong) not in [d["image"] for d in after["doubtful_labels"]]
    assert all(str(copy) not in pair["images"] for pair in after["duplicates"])
    run.undo(), run.undo()
    assert run.evaluate()["calibration_error"] == before["calibration_error"]
    assert run.findings() == findings
    run.redo(), run.redo()
    assert mcbm.fit(data, out=out, **quick).metrics["photos"] == before["photos"] - 1
    assert files == {path: digest_of(path) for path in data.rglob("*.*")}


def test_the_heads_learn_from_corrected_labels(run, photos):
    first, second = sorted((photos / "train").iterdir())[:2]
    swap = dict.fromkeys(first.iterdir(), second.name)
    mcbm.Run(run).relabel(swap | {path: first.name.upper() for path in second.iterdir()})
    assert {one.label for one in mcbm.load(run).predict(photos / "test" / first.name)} == {
        second.name
    }


def test_bad_requests_name_their_cause_and_change_nothing(run_copy, stamped, cli, photos):
    photo = next((stamped / "train" / VICTIM).iterdir())
    for arguments, message in [
        (["--remove", "s99"], "no shortcut 's99'"),
        (["--relabel", photo], "PATH=CLASS"),
        (["--relabel", f"{photo}=bravoo"], "no class 'bravoo'"),
        (["--exclude", next(photos.rglob("*.png"))], "not one of the run's photos"),
        (["--exclude", stamped / "train" / VICTIM], "no training photo left"),
        (["--metadata", "nowhere.csv"], "does not exist"),
    ]:
        status, _, err = cli("inspect", run_copy, *arguments)
        assert status == 1 and message in err
    assert mcbm.Run(run_copy).evaluate()["edits"] == []


def test_metadata_gives_slices_and_warns_of_a_column_that_tells_the_class(run, photos, cli):
    first, second = sorted((photos / "test").iterdir())[:2]
    mcbm.Run(run).relabel(dict.fromkeys(first.iterdir(), second.name))  # Now all are mistakes.
    with (table := run.parent / "facts.csv").open("w", newline="") as file:
        rows = (
            [
                p.relative_to(photos),
                "B" if p.parent == first else "A",
                p.parent.name == second.name,
                k,
            ]
            for k, p in enumerate(photos.rglob("*.png"))
        )
        csv.writer(file).writerows([["image", "device", "site", "age"], *rows])
    findings = mcbm.Run(run).inspect(table)
    worst = findings["slices"][0]
    assert (worst["description"], worst["accuracy"]) == ("device is B", 0)
    assert set(worst["photos"]) == set(map(str, first.iterdir())) and worst["interval"][1] < 0.4
    assert any("'site' predicts the class" in warning for warning in findings["warnings"])
    assert "device is B" in cli("inspect", run, "--metadata", table)[1]


def test_unfamiliar_photos_are_flagged_everywhere_and_still_labelled(run, photos, cli, tmp_path):
    (odd := tmp_path / "odd" / next((photos / "test").iterdir()).name).mkdir(parents=True)
    squares = np.kron(np.indices((4, 4)).sum(0) % 2, np.full((12, 12), 255)).astype("uint8")
    Image.fromarray(squares).save(odd := odd / "squares.png")
    model, usual = mcbm.load(run), sorted((photos / "test").rglob("*.png"))
    assert (
        np.mean([one.unfamiliar for one in model.predict(usual)])
        == model.metrics["unfamiliar"]
        < 0.1
    )
    (prediction,) = model.predict(odd)
    assert prediction.unfamiliar is True and prediction.label in model.classes
    assert json.loads(cli("explain", run, odd, "--json")[1])["unfamiliar"] is True
    assert (
        "unfamiliar" in cli("explain", run, odd)[1] and "unfamiliar" in cli("predict", run, odd)[2]
    )
    assert json.loads(cli("predict", run, odd, "--json")[1])["unfamiliar"] is True
    header, row = csv.reader(io.StringIO(cli("predict", run, odd, "--csv", "--concepts")[1]))
    assert (header[-1], row[-1]) == ("unfamiliar", "true")
    assert mcbm.Run(run).evaluate(tmp_path / "odd")["unfamiliar"] == 1

    assert cli("export", run, "--onnx", tmp_path / "m.onnx", "--unfamiliar")[0] == 0
    pixels = torch.stack([model.preprocess(path) for path in (odd, *usual)]).numpy()
    *_, flags = onnxruntime.InferenceSession(tmp_path / "m.onnx").run(None, {"image": pixels})
    assert flags.tolist() == [one.unfamiliar for one in model.predict([odd, *usual])]


def test_the_report_holds_only_the_first_of_many_findings(own_photos, quick, tmp_path, monkeypatch):
    monkeypatch.setattr("mcbm.report.summary._MOST_LISTED", 2)
    first, second = sorted((own_photos / "train").iterdir())[:2]
    for path in sorted(first.iterdir())[:5]:
        shutil.move(path, second)
    mcbm.fit(own_photos, out=(run := tmp_path / "run"), **quick, controls=False)
    doubts = mcbm.Run(run).inspect()["doubtful_labels"]
    text = (run / "report.html").read_text("utf-8").split('id="data">')[1].split("</script>")[0]
    shown = json.loads(text)["run"]["findings"]
    assert len(shown["doubtful_labels"]) == 2 < len(doubts) == shown["totals"]["doubtful_labels"]


@pytest.mark.slow
def test_a_removal_holds_without_stages_and_photos(stamped, settings, tmp_path):
    photos, out = shutil.copytree(stamped, tmp_path / "photos"), tmp_path / "run"
    mcbm.fit(photos, out=out, **settings)
    mcbm.Run(out).remove_shortcuts("s1")
    cured = accuracy(out, stamped, varied.with_stamp)
    shutil.rmtree(out / "stages"), shutil.rmtree(photos)
    mcbm.Run(out).rule(mcbm.load(out).concepts[0], "bravo", "free")
    assert accuracy(out, stamped, varied.with_stamp) == cured
    shutil.rmtree(out / "learned")
    with pytest.raises(mcbm.McbmError, match="cannot be made again"):
        mcbm.Run(out).rename(mcbm.load(out).concepts[0], "mine")
    assert accuracy(out, stamped, varied.with_stamp) == cured


@pytest.mark.slow
def test_after_undoing_removals_the_findings_have_the_models_effects(run_copy):
    run = mcbm.Run(run_copy)
    before = {shortcut["id"]: shortcut["effect"] for shortcut in run.findings()["shortcuts"]}
    run.remove_shortcuts("s1"), run.remove_shortcuts("s2"), run.undo(), run.undo()
    after = {shortcut["id"]: shortcut["effect"] for shortcut in run.findings()["shortcuts"]}
    assert after == pytest.approx(before)


@pytest.mark.slow
def test_a_removal_and_the_inspection_follow_renamed_classes(run_copy, stamped, settings, tmp_path):
    mcbm.Run(run_copy).remove_shortcuts("s1")
    for folder in shutil.copytree(stamped, tmp_path / "photos").glob(f"*/{VICTIM}"):
        folder.rename(folder.with_name("able"))
    assert not mcbm.fit(tmp_path / "photos", out=run_copy).metrics["changes"]["set_aside"]
    assert accuracy(run_copy, stamped, varied.with_stamp) >= accuracy(run_copy, stamped) - 0.05
    assert "able" in {shortcut["label"] for shortcut in mcbm.Run(run_copy).inspect()["shortcuts"]}


def test_window_detectors_ignore_a_removed_mark_and_keep_their_other_values(run_copy):
    run = mcbm.Run(run_copy)
    run.remove_shortcuts("s1")
    editor = run._editor()
    seen, pairs = editor.features.seen, editor.pairs(editor.concepts.removed)
    before = editor.fitted.draft.window_patterns
    after = Indifference(seen, pairs).corrected(before)
    marked, plain = pairs.edited[~pairs.covered], seen.vectors[pairs.rows[~pairs.covered]]
    moved = [(layer(marked) - layer(plain)).square().mean() for layer in (before, after)]
    assert moved[1] < moved[0] / 4
    assert (after(plain) - before(plain)).square().mean() < moved[0] / 10


def test_a_removal_takes_the_marks_concept_with_its_rule_and_says_so(run_copy, stamped, cli):
    run, photos = mcbm.Run(run_copy), list(map(Image.open, stamped.glob("test/bravo/*")))

    def pushed():
        plain, marked = (
            mcbm.load(run_copy).predict(shown) for shown in (photos, map(varied.with_stamp, photos))
        )
        pairs = list(zip(plain, marked, strict=True))
        return {
            n: np.mean([b.concepts[n] - a.concepts[n] for a, b in pairs]) for n in plain[0].concepts
        }

    moved = pushed()
    with run.batch():
        run.rename(max(moved, key=moved.get), "the stamp"), run.rule("the stamp", "bravo", "never")
    id = next(c["id"] for c in run.concepts() if c["name"] == "the stamp")
    status, _, err = cli("inspect", run_copy, "--remove", "s1")
    assert status == 0 and {c["id"] for c in run.concepts() if c["rules"]} <= {id}
    assert ("the stamp" in mcbm.load(run_copy).concepts) != ("'the stamp'" in err)


def test_the_cost_that_is_shown_for_a_suspect_is_that_of_its_removal(run_copy):
    run = mcbm.Run(run_copy)
    suspect = next(shortcut for shortcut in run.findings()["shortcuts"] if shortcut["suspect"])
    change = run.remove_shortcuts(suspect["id"])
    lost = change["before"]["accuracy"] - change["after"]["accuracy"]
    assert suspect["id"] == "s1" and suspect["cost"] == pytest.approx(lost)


@pytest.mark.slow
def test_a_doubtful_photo_is_settled_by_any_class(own_photos, quick, tmp_path):
    wrong = shutil.move(own_photos / "train/alfa/alfa-train0.png", own_photos / "train/bravo")
    mcbm.fit(own_photos, out=tmp_path / "run", **quick, controls=False)
    run = mcbm.Run(tmp_path / "run")
    assert wrong in [doubt["image"] for doubt in run.inspect()["doubtful_labels"]]
    run.relabel({wrong: "charlie"}), run.confirm(wrong)
    assert wrong not in [doubt["image"] for doubt in run.inspect()["doubtful_labels"]]
