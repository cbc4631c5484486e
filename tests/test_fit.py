"""The main job, and the commands that use its result."""

import csv
import io
import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch
from PIL import Image

import mcbm
from tests.support import tiny


def test_the_names_are_true_and_the_model_is_sparse_and_accurate(fitted, photos):
    model = mcbm.load(fitted)
    metrics = json.loads((fitted / "metrics.json").read_text())
    predictions = model.predict(photos / "test")
    truth = [p.image.split("/")[-2] for p in predictions]
    assert (
        metrics["accuracy"]
        == np.mean([p.label == t for p, t in zip(predictions, truth, strict=True)])
        > 0.9
    )
    assert (
        set(model.concepts) <= set(tiny.PHRASES) and len(set(model.concepts)) == metrics["concepts"]
    )
    for name in model.concepts:
        top = max(range(len(truth)), key=lambda i: predictions[i].concepts[name])
        assert tiny.CLASSES[truth[top]] in name
    assert 1.5 < metrics["ncc"] <= 2 and metrics["concept_auc"]["macro"] > 0.9
    assert list(metrics["by_ncc"]) == ["2", "5", "10", "15", "20", "25", "30"]
    assert set(metrics["controls"]) == {"random_words", "shuffled_names", "random_projection"}
    for control in metrics["controls"].values():
        assert control["concepts"] == metrics["concepts"] and control["ncc"] <= 2


def test_the_model_is_a_module_that_moves_and_needs_no_photos(own_photos, photos, quick, tmp_path):
    copy = shutil.copytree(quick["backbone"], tmp_path / "backbone")
    expected = mcbm.fit(own_photos, out=tmp_path / "a", **quick | {"backbone": copy}).predict(
        photos / "test"
    )
    shutil.rmtree(own_photos), shutil.rmtree(copy)
    model = mcbm.load((tmp_path / "a").rename(tmp_path / "b"))
    assert model.predict(photos / "test") == expected
    logits = model(torch.stack([model.preprocess(p.image) for p in expected]))
    assert logits.softmax(1).amax(1).tolist() == pytest.approx(
        [p.probability for p in expected], abs=1e-4
    )
    assert "data:image/jpeg" in mcbm.Run(tmp_path / "b").report().read_text()


def test_the_same_seed_gives_the_same_run(fitted, photos, quick, tmp_path, empty_cache):
    mcbm.fit(photos, out=tmp_path / "again", **quick)
    for name in ("metrics.json", "report.html"):
        assert (tmp_path / "again" / name).read_bytes() == (fitted / name).read_bytes()


@pytest.mark.slow
def test_another_ncc_redoes_only_heads_and_embeds_nothing(
    photos, quick, embedded, tmp_path, empty_cache
):
    mcbm.fit(photos, out=(run := tmp_path / "run"), **quick)
    embedded.clear()
    before = set((run / "stages").iterdir())
    assert mcbm.fit(photos, out=run, **quick | {"ncc": 1.5}).metrics["ncc"] <= 1.5
    assert {path.name.split("-")[0] for path in set((run / "stages").iterdir()) - before} == {
        "head"
    }
    mcbm.fit(photos, out=tmp_path / "elsewhere", **quick | {"ncc": 3, "seed": 1})
    assert not embedded


def test_test_photos_and_their_labels_do_not_shape_the_model(
    fitted, own_photos, photos, quick, tmp_path
):
    for a, b in (("alfa", "x"), ("bravo", "alfa"), ("x", "bravo")):
        (own_photos / "test" / a).rename(own_photos / "test" / b)
    shutil.rmtree(own_photos / "test" / "delta")
    model = mcbm.fit(own_photos, out=tmp_path / "run", **quick)
    assert model.predict(photos / "test") == mcbm.load(fitted).predict(photos / "test")


def test_predict_prints_json_and_csv_and_goes_on_past_bad_files(
    fitted, photos, cli, tmp_path, monkeypatch
):
    shutil.copy(next((photos / "test" / "bravo").iterdir()), tmp_path / "=cmd.png")
    (tmp_path / "0-empty.jpg").touch()
    monkeypatch.chdir(tmp_path)
    status, out, err = cli("predict", fitted, ".", "--json", "--concepts")
    (row,) = map(json.loads, out.splitlines())
    assert (status, row["label"], list(row["concepts"])) == (1, "bravo", mcbm.load(fitted).concepts)
    assert "0-empty.jpg" in err
    status, out, _ = cli("predict", fitted, "=cmd.png", "--csv", "--ncc", "10")
    assert (status, list(csv.reader(io.StringIO(out)))[1][:2]) == (0, ["'=cmd.png", "bravo"])
    assert "no head for NCC 7" in cli("predict", fitted, "=cmd.png", "--ncc", "7")[2]


def test_explanations_add_up_and_follow_interventions(fitted, photos, cli):
    photo = next((photos / "test" / "alfa").iterdir())
    plain = json.loads(cli("explain", fitted, photo, "--json")[1])
    total = plain["bias"] + plain["rest"] + sum(c["contribution"] for c in plain["contributions"])
    assert total == pytest.approx(plain["logit"]) and plain["label"] == "alfa"
    top = plain["contributions"][0]
    halved = json.loads(
        cli("explain", fitted, photo, "--json", "--set", f"{top['concept']}={top['value'] * 0.9}")[
            1
        ]
    )
    assert halved["logit"] == pytest.approx(plain["logit"] - 0.1 * top["contribution"], abs=1e-4)
    model, changes = mcbm.load(fitted), plain["flip"]["changes"]
    assert model.explain(photo, set=changes).label == plain["flip"]["label"] != "alfa"
    assert model.explain(photo, set=dict(list(changes.items())[:-1])).label == "alfa"
    assert "Did you mean" in cli("explain", fitted, photo, "--set", f"{top['concept']}x=0")[2]
    assert "present or absent" in cli("explain", fitted, photo, "--set", f"{top['concept']}=nan")[2]


def test_evaluate_on_the_same_photos_repeats_the_metrics(fitted, photos, cli):
    stored = json.loads(cli("evaluate", fitted, "--json")[1])
    again = json.loads(cli("evaluate", fitted, photos / "test", "--json")[1])
    for name in (
        "accuracy",
        "black_box",
        "agreement",
        "concept_auc",
        "per_class_recall",
        "ncc_avg",
    ):
        assert again[name] == stored[name]
    assert "NCC=avg" in cli("evaluate", fitted, photos / "test")[1]
    status, _, err = cli("evaluate", fitted, photos / "train")
    assert status == 1 and "has learned from all photos" in err


def test_own_code_runs_only_when_asked_for(photos, quick, cli, tmp_path):
    factory, out = "tests.support.tiny:network", tmp_path / "run"
    status, summary, _ = cli("fit", photos, out=out, **quick | {"backbone": factory})
    assert status == 0 and "Black box" in summary
    status, _, err = cli("predict", out, photos / "test")
    assert status == 1 and f"--backbone {factory}" in err
    assert cli("predict", out, photos / "test", backbone=factory)[0] == 0
    scrambled = tiny.network()
    torch.nn.init.normal_(scrambled[0].weight)
    assert mcbm.load(out, backbone=scrambled).predict(photos / "test" / "delta")[0].label == "delta"


def test_flags_outrank_the_file_even_at_their_default(photos, quick, cli, tmp_path):
    (tmp_path / "c.toml").write_text("ncc = 1.5\ncontrols = false\n[head]\nmeasure = 'nec'")
    settings = quick | {"ncc": 5, "config": tmp_path / "c.toml", "json": True}
    metrics = json.loads(cli("fit", photos, out=tmp_path / "run", **settings)[1])
    assert not metrics["controls"] and "1.5" not in metrics["by_ncc"] and metrics["nec"] <= 5


def test_unequal_classes_are_weighted(own_photos, quick, tmp_path):
    for photo in sorted((own_photos / "train" / "alfa").iterdir())[5:]:
        photo.unlink()
    weighted = mcbm.fit(own_photos, out=tmp_path / "run", **quick)
    plain = mcbm.fit(own_photos, out=tmp_path / "plain", **quick, head={"balance": False})
    assert weighted.metrics["main_measure"] == "balanced_accuracy"
    rare = torch.stack([plain.preprocess(p) for p in (own_photos / "test" / "alfa").iterdir()])
    assert weighted(rare).log_softmax(1)[:, 0].mean() > plain(rare).log_softmax(1)[:, 0].mean()


def test_twenty_photos_fit_with_an_automatic_sae(quick, tmp_path):
    few = tiny.draw_photos(tmp_path / "few", train=5, test=0) / "train"
    assert mcbm.fit(few, out=tmp_path / "run", **quick | {"sae": {}}).metrics["accuracy"] > 0.5


def test_identical_photos_get_a_clear_error(quick, tmp_path):
    for number in range(40):
        (folder := tmp_path / "flat" / "ab"[number % 2]).mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (8, 8)).save(folder / f"{number}.png")
    with pytest.raises(mcbm.McbmError, match="too few images: 40 to train on, 0 to validate"):
        mcbm.fit(tmp_path / "flat", out=tmp_path / "run", **quick)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--nc", "3"], "--ncc"),
        (["--ncc", "0"], "--ncc. Input should be greater than 0. See --help"),
        (["--annotator", "sigilp"], "Did you mean 'siglip'"),
        (["--device", "tpu"], "--device cpu"),
        (["--preset", "paper"], "paper-cub"),
        (["--vocabulary", "nowhere.txt"], "nowhere.txt does not exist"),
    ],
)
def test_mistakes_give_one_message_and_leave_nothing(arguments, cause, photos, cli, tmp_path):
    status, out, err = cli("fit", photos, *arguments, out=tmp_path / "run")
    assert status and not out and cause in err and not (tmp_path / "run").exists()


def test_help_imports_no_torch():
    code = (
        "import sys, mcbm.cli; mcbm.cli.main(['fit', '--help']); sys.exit('torch' in sys.modules)"
    )
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    assert "--sae.width" in done.stdout
