"""Asking, teaching, rules, region names and checks. A script gives the answers."""

import csv
import json
import os
import shutil
import signal
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process.kernels import DotProduct
from sklearn.metrics import roc_auc_score

import mcbm
from mcbm.concepts.learner import NOISE, Learner
from mcbm.recipe import RECIPE
from mcbm.store.run import Folder
from mcbm.workflows.saved import read_saved
from tests.support import child, tiny, varied
from tests.test_varied import classes_of, has, within_class_auc


def answer(run, name, colour, pages=1):
    asked = []
    for _ in range(pages):
        page = run.ask(name, count=15)
        present = [path for path in page if colour in varied.colours_of(path)]
        result = run.teach(name, present, [path for path in page if path not in present])
        asked += page
    return asked, result


def exported(run, path):
    with run.answers(path).open(encoding="utf-8-sig") as file:
        return {(r["concept"], Path(r["image"]).name, r["present"]) for r in csv.DictReader(file)}


def training(photos, colour, present=True):
    return [p for p in sorted(photos.glob("train/*/*")) if (colour in p.name) == present]


def test_taught_concepts_follow_their_colour_within_classes_and_decide_alone(
    grounded_run, pair_photos
):
    run, others = mcbm.Run(grounded_run), mcbm.load(grounded_run).concepts
    model_file = (grounded_run / "model.safetensors").read_bytes()
    with run.batch():
        for colour in tiny.CLASSES.values():
            asked, result = answer(run, f"some {colour}", colour, pages=3)
            assert len(set(asked)) == result["answers"] == 45 and result["auc"] > 0.8
            assert {path.parent.parent.name for path in asked} == {"train"}
        run.drop(*others)
        assert (grounded_run / "model.safetensors").read_bytes() == model_file
    model = mcbm.load(grounded_run)
    predictions = model.predict(pair_photos / "test")
    for colour in tiny.CLASSES.values():
        values = np.array([p.concepts[f"some {colour}"] for p in predictions])
        assert within_class_auc(has(colour, predictions), values, classes_of(predictions)) > 0.9
    assert len(model.concepts) == 4 and model.metrics["accuracy"] > 0.85
    reasons = model.explain(predictions[0].image).contributions
    assert all(reason.checked and not reason.weak for reason in reasons)
    assert {bool(reason.peak) for reason in reasons if reason.value > 0} == {True}


def test_the_posterior_is_scikit_learns_gaussian_process(fitted):
    run = mcbm.Run(fitted)
    features = run._features(read_saved(Folder(fitted)))[1]
    learner, rows = Learner(features), torch.arange(0, 100, 4)
    present = (features.dataset.labels[rows] == 1).float()
    pool = features.vectors[learner.pool].double()
    x = ((features.vectors - pool.mean(0)) / pool.var(0, correction=0).sum().sqrt()).numpy()
    labels = features.dataset.labels[learner.pool].numpy()
    means = np.stack([x[learner.pool][labels == label].mean(0) for label in set(labels)])
    axes = np.linalg.svd(means)[2][: len(means) - 1]
    x = x @ (np.eye(x.shape[1]) + axes.T @ axes / 2)

    def oracle(used, at):
        process = GaussianProcessRegressor(DotProduct(1), alpha=NOISE, optimizer=None)
        mean = float(present.mean())
        return process.fit(x[rows[used]], present[used] - mean).predict(x[at]) + mean

    posterior = learner.posterior(rows, present, None, None)
    np.testing.assert_allclose(
        learner.on_pool(posterior, None), oracle(slice(None), learner.pool), atol=1e-3
    )
    np.testing.assert_allclose(
        posterior.left_out[:1], oracle(slice(1, None), rows[:1].numpy()), atol=1e-3
    )


def test_a_rare_concept_finds_its_positives_and_says_when_it_is_learned(
    own_photos, quick, tmp_path
):
    for path in sorted(own_photos.glob("train/alfa/*"))[:7]:
        varied.with_mark(Image.open(path)).save(path.with_stem(f"marked-{path.stem}"))
    mcbm.fit(own_photos, out=tmp_path / "run", **quick, controls=False)
    run, results = mcbm.Run(tmp_path / "run"), []
    with run.batch():
        for _ in range(4):
            page = run.ask("a bar")
            marked = [path for path in page if "marked" in path.name]
            results.append(run.teach("a bar", marked, set(page) - set(marked)))
    counts = [result["present"] for result in results]
    assert counts[1] >= 4 or counts[2] >= 5  # Random photos would give 1.9 and 2.8.
    assert not results[0]["enough"] and results[-1]["enough"]


def test_answers_correct_a_discovered_concept(grounded_run, pair_photos):
    before = mcbm.load(grounded_run)
    predictions = before.predict(pair_photos / "test")
    poor = {
        n: roc_auc_score(has("red", predictions), [p.concepts[n] for p in predictions])
        for n in before.concepts
    }
    name = min(poor, key=lambda key: abs(poor[key] - 0.7))
    run = mcbm.Run(grounded_run)
    with run.batch():
        answer(run, name, "red", pages=4)
    after, aucs = mcbm.load(grounded_run), []
    for model in (before, after):
        predictions = model.predict(pair_photos / "test")
        aucs.append(roc_auc_score(has("red", predictions), [p.concepts[name] for p in predictions]))
    assert after.concepts == before.concepts and aucs[1] > aucs[0]


def test_answers_can_be_changed_undone_and_read_as_a_table(
    grounded_run, pair_photos, by_default, cli, tmp_path
):
    run, red, rest = (
        mcbm.Run(grounded_run),
        *(training(pair_photos, "red", x) for x in (True, False)),
    )
    status, out, _ = cli(
        "concepts", "teach", grounded_run, "=x", "--present", *red[::5], "--absent", *rest[::5]
    )
    assert status == 0 and "held-out answers" in out and "after" in out
    asked = cli("concepts", "ask", grounded_run, "=x", count=7)[1].splitlines()
    assert len(asked) == 7 and not {*map(Path, asked)} & {*red[::5], *rest[::5]}
    first = exported(run, tmp_path / "a.csv")
    with run.batch():
        run.rename("=x", "reddish")
        run.teach("reddish", absent=red[0], unknown=red[5])
    changed = exported(run, tmp_path / "a.csv")
    assert {("reddish", red[0].name, "0"), ("reddish", red[5].name, "")} <= changed
    with run.batch():
        run.undo(), run.undo()
    assert exported(run, tmp_path / "a.csv") == first and ("'=x", red[0].name, "1") in first
    table = {"annotator": f"table:{tmp_path / 'a.csv'}"}
    assert mcbm.fit(pair_photos, out=tmp_path / "b", **by_default | table).concepts == ["=x"]


@pytest.mark.slow
def test_answers_survive_an_error_a_kill_another_backbone_and_moved_photos(
    grounded_run, pair_photos, by_default, tmp_path
):
    run = mcbm.Run(grounded_run)
    with pytest.raises(mcbm.McbmError, match="no concept"), run.batch():
        answer(run, "some red", "red", pages=2)
        run.drop("nothing")
    assert "some red" in mcbm.load(grounded_run).concepts
    green = (training(pair_photos, "green", x)[::4] for x in (True, False))
    process = child.start_teaching(grounded_run, "some green", *green)
    process.join()
    assert (
        process.exitcode == -signal.SIGKILL and "some green" not in mcbm.load(grounded_run).concepts
    )
    stored = exported(run, tmp_path / "a.csv")
    assert {name for name, *_ in stored} == {"some red", "some green"}
    moved = shutil.copytree(pair_photos, tmp_path / "moved")
    other = {"backbone": tiny.network(), "preprocess": {"size": 48}, "controls": False}
    predictions = mcbm.fit(moved, out=grounded_run, **by_default | other).predict(moved / "test")
    for colour in ("red", "green"):
        assert (
            roc_auc_score(
                has(colour, predictions), [p.concepts[f"some {colour}"] for p in predictions]
            )
            > 0.9
        )
    assert (
        exported(run, tmp_path / "a.csv") == stored
        and str(moved) in (tmp_path / "a.csv").read_text()
    )


def test_bad_answers_are_refused_and_store_nothing(run, photos, cli, tmp_path):
    train, test = photos / "train/alfa/alfa-train0.png", photos / "test/alfa/alfa-test0.png"
    for arguments, cause in (
        (["x", "--present", shutil.copy(test, tmp_path / "copy.png")], "is a test photo"),
        (["x", "--present", tmp_path / "none.png"], "not one of the run's training photos"),
        (["x", "--present", train, "--absent", train], "two different answers"),
        (["Alfa", "--present", train], "class name"),
        (["x"], "at least one photo"),
    ):
        status, _, err = cli("concepts", "teach", run, *arguments)
        assert status == 1 and cause in err
    assert "Nothing has been taught" in cli("concepts", "answers", run, out=tmp_path / "a.csv")[2]
    assert "needs both" in cli("concepts", "teach", run, "x", "--present", train)[2]
    assert not mcbm.Run(run).concepts()[-1]["classes"]


def test_rules_are_exact_and_their_cost_is_printed(run, cli):
    def weights():
        return {c["name"]: c["classes"] for c in mcbm.Run(run).concepts()}

    before = weights()
    name = max(before, key=lambda name: before[name].get("alfa", 0))
    for rule, sign in (("never", {0}), ("against", {0, -1}), ("for", {1})):
        status, out, _ = cli("concepts", "rule", run, name, "alfa", rule)
        assert status == 0 and "points of accuracy" in out
        assert np.sign(weights()[name].get("alfa", 0)) in sign
        if rule == "never":
            k = mcbm.load(run).concepts.index(name)
            assert not any(head.weight[k, 0] for head in read_saved(Folder(run)).parts.heads)
    mcbm.Run(run).rule(name, "ALFA", "free")
    assert weights() == before
    assert "Did you mean 'alfa'" in cli("concepts", "rule", run, name, "alpha", "for")[2]


@pytest.mark.slow
def test_naming_a_region_renames_its_concepts_and_holds_for_that_backbone(
    grounded_run, pair_photos, by_default, cli, monkeypatch
):
    monkeypatch.setitem(vars(RECIPE.patterns), "lies_in", 0.3)  # These photos' regions are tiny.
    before = mcbm.fit(pair_photos, out=grounded_run, controls=False)
    photo = min(pair_photos.glob("test/bravo/*"))
    regions = json.loads(cli("concepts", "regions", grounded_run, "--json")[1])
    home = next(region for region in regions if region["concepts"])
    k = before.concepts.index(home["concepts"][0])
    assert "region" not in before.concepts[k]
    assert cli("concepts", "name-region", grounded_run, home["id"], "the core")[0] == 0
    after = mcbm.load(grounded_run)
    renamed = [name for name in after.concepts if "in the core" in name]
    assert len(renamed) == len(home["concepts"]) and len({*after.concepts}) == len(before.concepts)
    assert after.concepts[k] == f"{before.concepts[k]} in the core"
    assert after.explain(photo).logit == before.explain(photo).logit
    assert "There is no region 999" in cli("concepts", "name-region", grounded_run, 999, "x")[2]
    mcbm.fit(pair_photos, out=grounded_run, **by_default, seed=1, controls=False)
    assert mcbm.Run(grounded_run).regions()[home["id"] - 1]["name"] == "the core"
    backbone = {"backbone": tiny.network(), "preprocess": {"size": 48}}
    other = mcbm.fit(pair_photos, out=grounded_run, **by_default | backbone)
    assert any("another fit's regions" in warning for warning in other.metrics["warnings"])
    assert not any("core" in name for name in other.concepts)


@pytest.fixture
def names(fitted):
    return {name.split()[0]: name for name in mcbm.load(fitted).concepts}


@pytest.fixture
def people(photos, names, tmp_path):
    """A table with two true columns, one that belies a concept's name, and one of chance."""
    lines = [f"image,{names['red'].title().replace(' ', '_')},hue,{names['green']},coin"]
    for number, path in enumerate(sorted(photos.rglob("*.png"))):
        colour = tiny.CLASSES[path.parent.name]
        hue = "warm" if colour in ("red", "yellow") else "cold" if colour == "blue" else "other"
        lines.append(f"{path.name},{colour == 'red'},{hue},{colour != 'green'},{'yn'[number % 2]}")
    (tmp_path / "people.csv").write_text("\n".join(lines))
    return tmp_path / "people.csv"


def test_check_matches_by_name_or_data_and_becomes_the_evidence(run, photos, people, names, cli):
    result = json.loads(cli("concepts", "check", run, people, "--json")[1])
    checked = {c["name"]: c for c in result["concepts"]}
    assert (checked[names["red"]]["attribute"], checked[names["red"]]["matched_by"]) == (
        names["red"].title().replace(" ", "_"),
        "name",
    )
    assert (checked[names["blue"]]["attribute"], checked[names["blue"]]["matched_by"]) == (
        "hue: cold",
        "data",
    )
    assert checked[names["red"]]["auc"] > 0.95 and checked[names["green"]]["auc"] < 0.6
    assert result["missing"] == ["coin"] and (result["matched_on"], result["scored_on"]) == (
        108,
        44,
    )
    mcbm.Run(run).rename(names["blue"], "azure")  # The evidence outlasts later edits.
    listed = {c["name"]: c for c in mcbm.Run(run).concepts()}
    assert (
        listed[names["green"]]["weak"]
        and listed[names["red"]]["name_auc"] == checked[names["red"]]["auc"]
    )
    assert "No concept tracks: coin." in cli("concepts", "check", run, people)[1]


def test_a_table_as_judge_leaves_other_names_not_checked(
    photos, quick, people, names, cli, tmp_path
):
    assert cli("fit", photos, out=tmp_path / "run", judge=f"table:{people}", **quick)[0] == 0
    listed = {c["name"]: (c["checked"], c["weak"]) for c in mcbm.Run(tmp_path / "run").concepts()}
    assert (listed[names["red"]], listed[names["green"]]) == ((True, False), (True, True))
    assert listed[names["blue"]] == (False, False)
    assert "not checked" in cli("concepts", "list", tmp_path / "run")[1]


def test_a_table_gives_every_attribute_and_says_which_were_learned(
    photos, by_default, people, cli, tmp_path
):
    status, out, _ = cli(
        "fit", photos, out=tmp_path / "run", **by_default | {"annotator": f"table:{people}"}
    )
    model = mcbm.load(tmp_path / "run")
    assert status == 0 and "has no latent for: coin." in out and model.metrics["accuracy"] > 0.9
    assert {"coin", "hue: warm", "hue: cold", "hue: other"} < set(model.concepts)


def test_a_near_copy_is_warned_of_and_add_keeps_the_runs_vocabulary(run, cli):
    name = mcbm.load(run).concepts[0]
    assert "is a near copy of" in cli("concepts", "add", run, f"very {name}")[2]
    fitted, _ = mcbm.Run(run)._features(read_saved(Folder(run)))
    assert fitted.vocabulary.texts == tiny.PHRASES


def test_a_sheet_spends_its_budget_as_ask_does(grounded_run, cli, tmp_path):
    assert cli("concepts", "sheet", grounded_run, out=tmp_path / "sheet", questions=50)[0] == 0
    with (tmp_path / "sheet" / "sheet.csv").open(encoding="utf-8-sig") as file:
        rows = list(csv.DictReader(file))
    first = [row["image"] for row in rows if row["concept"] == rows[0]["concept"]]
    assert len(rows) == 50 and len(first) == 17
    assert first == list(map(os.fspath, mcbm.Run(grounded_run).ask(rows[0]["concept"], 17)))


@pytest.mark.slow
def test_asking_embeds_no_photo_that_the_fit_did_not(
    pair_photos, by_default, tmp_path, monkeypatch, empty_cache, embedded
):
    for step in (RECIPE.scoring, RECIPE.regions):
        monkeypatch.setitem(vars(step), "photos", 60)
    monkeypatch.setattr("mcbm.data.sampling._GLIMPSE", 60)
    mcbm.fit(pair_photos, out=tmp_path / "run", **by_default, controls=False)
    embedded.clear()
    assert len(mcbm.Run(tmp_path / "run").ask("red things")) == 15 and not embedded
