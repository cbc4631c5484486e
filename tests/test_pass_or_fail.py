"""A normal class, targets, results by group, comparing runs, monitoring, and the audit's record."""

import copy
import csv
import datetime
import json
import shutil
from dataclasses import replace
from pathlib import Path
from random import Random

import pytest
from PIL import ImageEnhance
from playwright.sync_api import expect

import mcbm
from mcbm import runtime
from mcbm.store.run import Folder
from mcbm.workflows import target
from mcbm.workflows.saved import read_saved
from tests.support import varied
from tests.support.browser import PHONE, assert_fits, serving, visit
from tests.test_leaks import report_data
from tests.test_workbench_page import done


@pytest.fixture(scope="module")
def parts(tmp_path_factory):
    return varied.draw_parts(tmp_path_factory.mktemp("parts"))


@pytest.fixture(scope="module")
def checker(parts, by_default, tmp_path_factory):
    out = tmp_path_factory.mktemp("runs") / "checker"
    mcbm.fit(parts, out=out, **by_default, normal="Good", controls=False, lean=1)
    return out


@pytest.fixture
def line(checker, tmp_path):
    return shutil.copytree(checker, tmp_path / "line")


def rows_tested(run):
    return [row for row in mcbm.Run(run).table() if row["split"] == "test"]


def test_a_normal_photo_is_explained_by_what_was_not_found(line, parts):
    run, model = mcbm.Run(line), mcbm.load(line)
    assert model.metrics["normal"] == "good" and model.metrics["accuracy"] > 0.85
    assert model.metrics["ncc"] <= 5.05
    for concept in run.concepts():
        assert all((w < 0) == (label == "good") for label, w in concept["classes"].items())
        assert not concept["classes"] or "good" in concept["classes"]
    why = model.explain(parts / "test" / "good" / "good-test-0.png")
    top = why.contributions[0]
    assert (why.label, why.unsure, top.title, top.peak) == (
        "good",
        False,
        f"no {top.concept}",
        None,
    )
    assert why.bias + why.rest + sum(c.contribution for c in why.contributions) == pytest.approx(
        why.logit
    )
    run.keep(*(card["name"] for card in run.review(3)))
    good = [row for row in rows_tested(line) if row["predicted"] == "good"]
    assert len(good) > 50 and {row["why_unsure"] for row in good} <= {None, "unfamiliar"}
    with pytest.raises(mcbm.McbmError, match="is the normal class"):
        run.rule(top.concept, "good", "for")


def test_an_unknown_normal_class_is_refused_and_a_likely_one_suggested(
    parts, checker, quick, cli, tmp_path
):
    with pytest.raises(mcbm.McbmError, match="Did you mean 'good'"):
        mcbm.fit(parts, out=tmp_path / "run", **quick, normal="god")
    assert "fit with --normal good" in cli("fit", parts, out=tmp_path / "run", **quick)[1]
    assert "--normal" not in cli("fit", parts, out=tmp_path / "run", normal="good")[1]
    assert all(c["classes"].get("good", 0) <= 0 for c in mcbm.Run(tmp_path / "run").concepts())


def test_everything_follows_a_target_and_it_outlasts_edits_and_fits(line, parts, cli, tmp_path):
    run, before = mcbm.Run(line), mcbm.load(line)
    status, printed, _ = cli("target", line, "--recall", "Rust=0.85", "--accuracy", "0.98")
    after, rows = run.evaluate(), rows_tested(line)
    assert status == 0 and "Recall of rust" in printed and cli("target", line)[1] == printed
    assert after["per_class_recall"]["rust"] >= 0.85 > before.metrics["per_class_recall"]["rust"]
    assert (
        after["without_target"]["accuracy"] == before.metrics["accuracy"] and not after["at_chance"]
    )
    assert after["unsure"] == sum(row["unsure"] for row in rows) / len(rows)
    assert "too close" in {row["why_unsure"] for row in rows}
    run.export_onnx(file := tmp_path / "model.onnx")
    model, shipped, paths = mcbm.load(line), runtime.load(file), [row["image"] for row in rows]
    for results in (model.predict(paths), shipped.predict(paths)):
        said = [(result.label, result.unsure, result.why_unsure) for result in results]
        assert said == [(row["predicted"], row["unsure"], row["why_unsure"]) for row in rows]
    photo = next(row["image"] for row in rows if row["probabilities"]["rust"] > 0.99)
    why, old = model.explain(photo), before.explain(photo)
    assert why.shift == after["target"]["shift"]["rust"] > 0 == old.shift
    assert why.bias == pytest.approx(old.bias + why.shift, abs=1e-4) == shipped.explain(photo).bias
    with pytest.raises(mcbm.McbmError, match="only for its own NCC"):
        model.predict(photo, ncc=10)

    today = datetime.date.today().isoformat()
    assert shipped.record == report_data(line)["run"]["record"]
    (edit,) = shipped.record["edits"]
    assert (
        edit["edit"] == "target recall 0.85 for 'rust' and accuracy 0.98" and edit["date"] <= today
    )
    assert tmp_path.parent.name.encode() not in file.read_bytes()
    dropped = run.drop(run.review()[-1]["name"])["after"]
    assert dropped["target"]["shift"] != after["target"]["shift"]
    again = mcbm.fit(parts, out=line).metrics
    assert again["target"] == dropped["target"] and again["per_class_recall"]["rust"] >= 0.85
    assert run.target(clear=True)["after"]["target"] is None


def test_a_target_is_chosen_on_photos_that_patterns_and_lessons_have_not_seen(line, monkeypatch):
    run, folds = mcbm.Run(line), []
    train = [row["image"] for row in run.table() if row["split"] == "train"]
    run.teach(
        "red specks",
        [p for p in train if "rust-" in p][:12],
        [p for p in train if "good-" in p][:12],
    )

    def spy(editor, fold, rest, cached, real=target._layer_without):
        """Other labels and answers for the fold must change nothing that is learned without it."""
        layer, vectors, data = (
            real(editor, fold, rest, cached),
            editor.features.vectors,
            rest.dataset,
        )
        labels, hidden = data.labels.clone(), data.photos.take(fold).digests
        labels[fold] = (labels[fold] + 1) % 3
        other, ((id, lesson),) = copy.copy(editor), editor.concepts.taught.items()
        other.learning = replace(editor.learning, dataset=replace(data, labels=labels, excluded=()))
        answers = {digest: yes != (digest in hidden) for digest, yes in lesson.answers.items()}
        other.concepts = replace(editor.concepts, taught={id: replace(lesson, answers=answers)})
        again = real(other, fold, rest, lambda function: function)
        folds.append(
            (fold, layer(vectors), again(vectors), read_saved(Folder(line)).parts.layer(vectors))
        )
        return layer

    monkeypatch.setattr(target, "_layer_without", spy)
    run.target(accuracy=0.9)
    rows = {row for fold, *_ in folds for row in fold.tolist()}
    assert rows == set(range(len(train)))
    for _, values, same, own in folds:
        assert values.equal(same) and (values - own).abs().amax(0)[[0, -1]].min() > 1e-3


def test_a_target_that_the_data_cannot_support_is_refused_or_makes_all_unsure(line):
    run = mcbm.Run(line)
    for wrong, message in (
        ({"recall": {"rust": 0.99}}, "at least 299 held-out photos of 'rust'"),
        ({"accuracy": 0.999}, "do not show an accuracy of 0.999"),
        ({"recall": {"rust": 95}}, "between 0 and 1"),
        ({"recall": {"rest": 0.9}}, "Did you mean 'rust'"),
        ({}, "Give a recall"),
    ):
        with pytest.raises(mcbm.McbmError, match=message):
            run.target(**wrong)
    assert run.evaluate()["edits"] == []
    run.target({"rust": 0.9})
    rust = [
        row["image"] for row in run.table() if (row["split"], row["label"]) == ("train", "rust")
    ]
    after = run.exclude(rust[:40])["after"]
    assert after["unsure"] == 1 and any("cannot be met" in text for text in after["warnings"])


def test_no_recall_is_promised_for_a_class_without_a_concept(line):
    run = mcbm.Run(line)
    while speaking := [c["name"] for c in run.concepts() if "rust" in c["classes"]]:
        run.drop(*speaking)
    with pytest.raises(mcbm.McbmError, match="No concept speaks for 'rust'"):
        run.target({"rust": 0.85})
    assert run.evaluate()["target"] is None


def test_the_table_the_groups_and_another_run(line, checker, parts, cli, tmp_path):
    rows = rows_tested(line)
    sites = {row["image"]: "=B" if row["label"] != row["predicted"] else "A" for row in rows}
    (table := tmp_path / "sites.csv").write_text(
        "image,site,shift\n"
        + "".join(f"{p},{s},{k % 2}\n" for k, (p, s) in enumerate(sites.items()))
    )
    gone = [c["name"] for c in mcbm.Run(line).concepts() if "rust" in c["classes"]]
    mcbm.Run(line).drop(*gone)
    flags = {"metadata": table, "table": tmp_path / "all.csv", "against": line}
    found = json.loads(
        cli("evaluate", shutil.copytree(checker, own := tmp_path / "own"), "--json", **flags)[1]
    )
    site, wrong = found["groups"]["site"], sum(site == "=B" for site in sites.values())
    assert (site["=B"]["photos"], site["=B"]["accuracy"], site["=B"]["worse"]) == (wrong, 0, True)
    assert site["A"]["recall"] == {"good": 1, "rust": 1, "stain": 1} and not site["A"]["worse"]
    assert not any(group["worse"] for group in found["groups"]["shift"].values())
    assert dict(report_data(own)["run"]["groups"][0][1]) == site
    written = list(csv.DictReader((tmp_path / "all.csv").open(encoding="utf-8-sig")))
    for row, expected in zip(written, mcbm.Run(own).table(), strict=True):
        assert (row["image"], row["unsure"]) == (expected["image"], str(expected["unsure"]).lower())
        assert float(row["probability: rust"]) == expected["probabilities"]["rust"]
    against, pairs = found["against"], zip(rows, rows_tested(line), strict=True)
    changed = {new["image"] for new, old in pairs if new["predicted"] != old["predicted"]}
    assert {photo["image"] for photo in against["changed"]} == changed
    assert (against["better"], against["photos"]) == ("this", len(rows))
    assert against["concepts"]["new"] == gone and against["concepts"]["gone"] == []
    printed = cli("evaluate", own, **flags)[1]
    assert "This run is better" in printed and "clearly worse" in printed
    with pytest.raises(mcbm.McbmError, match="has learned from all"):
        mcbm.Run(own).evaluate(parts / "train", against=line)
    header = cli("predict", own, rows[0]["image"], "--csv", "--probabilities")[1].splitlines()[0]
    assert header.endswith("unfamiliar,probability: good,probability: rust,probability: stain")


def test_the_monitor_names_what_has_changed_without_the_training_photos(
    line, cli, tmp_path, empty_cache, page
):
    def batch(name, colours, change=lambda photo: photo):
        (folder := tmp_path / name).mkdir()
        for number, colour in enumerate(colours):
            change(varied.part(colour, random)).save(folder / f"<b>{number}.png")
        return folder

    random, usual = Random(1), [None, None, "red", "blue"] * 20
    status, printed, _ = cli("monitor", line, batch("same", usual))
    assert status == 0 and printed.startswith("No change")
    dark = mcbm.Run(line).monitor(
        batch("dark", usual, lambda p: ImageEnhance.Brightness(p).enhance(0.8))
    )
    assert dark["changed"] and any("darker" in text for text in dark["changes"])
    (rusty := batch("rusty", [None, "red", "red", "red"] * 20)).joinpath("bad.png").write_text("x")
    status, printed, _ = cli("monitor", line, rusty, "--json")
    found = json.loads(printed)
    assert (status, found["photos"], len(found["unreadable"]), len(found["label_next"])) == (
        3,
        80,
        1,
        12,
    )
    assert found["classes"]["rust"] > 2 * found["usual"]["classes"]["rust"]
    risen = next(c for c in mcbm.Run(line).concepts() if c["name"] == found["concepts"][0]["name"])
    assert "rust" in risen["classes"] and "times as common" in found["concepts"][0]["text"]
    page.goto(Path(found["page"]).as_uri())
    expect(page.get_by_alt_text("In the new photos").first).to_be_visible()
    assert "<b>" in page.locator("figcaption").first.inner_text()
    page.set_viewport_size(PHONE)
    assert_fits(page)


def test_the_workbench_sets_the_point_on_the_curve(page, line):
    with serving(line) as client:
        page.goto(client.address)
        visit(page, "target", **{"class": "rust"})
        box = page.locator(".pick").bounding_box()
        page.locator(".pick").click(position={"x": 20, "y": 0.1 * box["height"]})
        expect(page.get_by_label("Catch this % of rust")).to_have_value("90")
        page.get_by_role("button", name="Set the target").click()
        done(page, "Target recall 0.9 for 'rust'")
        expect(page.get_by_role("row", name="Recall of rust")).to_contain_text("90.0%")
        page.set_viewport_size(PHONE)
        assert_fits(page)
        assert "at least 299" in client.order("target", recall={"rust": 0.99})["error"]
        shown = client.call("photos", split="test", show="correct", label=0)["photos"][0]
        visit(page, "photo", id=shown["id"])
        expect(page.locator(".reason .what").first).to_contain_text("no ")
    assert mcbm.Run(line).evaluate()["target"]["recall"] == {"rust": 0.9}


def test_a_photos_page_says_when_only_the_target_decides(page, line):
    run = mcbm.Run(line)
    before = {row["image"]: row["predicted"] for row in run.table()}
    run.target({"rust": 0.93})
    moved = [k for k, row in enumerate(run.table()) if row["predicted"] != before[row["image"]]]
    kept = next(k for k in range(len(before)) if k not in moved)
    with serving(line) as client:
        page.goto(client.address)
        visit(page, "photo", id=moved[0])
        expect(page.locator(".tried")).to_contain_text("Without the target")
        visit(page, "photo", id=kept)
        expect(page.locator(".tried")).to_contain_text("Change a concept")
