"""What an auditor asks: does this explain my model, and do its reasons lie on the object?"""

import csv
import json
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from sklearn.linear_model import LinearRegression

import mcbm
from mcbm.data.boxes import read_boxes
from mcbm.evaluation.fidelity import forward_selection
from tests.support import tiny


@pytest.mark.parametrize("seed", range(3))
def test_forward_selection_equals_trying_every_column(seed):
    torch.manual_seed(seed)
    x, y = torch.randn(80, 4) @ torch.randn(4, 12) + torch.randn(80, 12), torch.randn(80, 3)
    x, y = x - x.mean(0), (y := y + x @ torch.randn(12, 3)) - y.mean(0)
    for target, picks, weights in zip(y.T, *forward_selection(x, y, 4), strict=True):
        chosen = []
        for _ in range(4):
            options = [[*chosen, k] for k in range(12) if k not in chosen]
            chosen = max(
                options,
                key=lambda columns: (
                    LinearRegression().fit(x[:, columns], target).score(x[:, columns], target)
                ),
            )
        assert picks.tolist() == chosen
        assert weights == pytest.approx(
            LinearRegression().fit(x[:, chosen], target).coef_, abs=1e-3
        )


@pytest.fixture(scope="module")
def mistaken(photos, by_default, tmp_path_factory):
    """The settings of a model whose own head takes every delta for an alfa."""
    net, paths = tiny.network(4).requires_grad_(False), sorted(photos.glob("train/*/*"))
    settings = by_default | {"backbone": net, "preprocess": {"size": 32}, "controls": False}
    plain = mcbm.fit(photos, out=tmp_path_factory.mktemp("runs") / "run", **settings, probe=True)
    features = net[:-1](torch.stack([plain.preprocess(path) for path in paths]))
    labels = [list(tiny.CLASSES).index(path.parent.name) % 3 for path in paths]
    fit = LinearRegression().fit(features, 8 * np.eye(4)[labels])
    net[-1].weight[:], net[-1].bias[:] = torch.tensor(fit.coef_), torch.tensor(fit.intercept_)
    return settings


@pytest.mark.slow
def test_a_model_that_follows_the_black_box_repeats_its_mistakes(mistaken, photos, tmp_path, cli):
    out, listed = tmp_path / "run", tmp_path / "differ.csv"
    metrics = mcbm.fit(photos, out=out, **mistaken).metrics
    assert (metrics["black_box_mistakes"], metrics["mistakes_repeated"]) == (8, 0)
    for data in (None, photos / "test"):
        mcbm.Run(out, backbone=mistaken["backbone"]).evaluate(data, disagreements=listed)
        with listed.open(encoding="utf-8-sig") as file:
            rows = list(csv.DictReader(file))
        assert len(rows) == round((1 - metrics["agreement"]) * metrics["photos"]) >= 8
        row = next(row for row in rows if row["label"] == "delta")
        assert (row["black_box"], row["concept_model"]) == ("alfa", "delta")
        assert row["reasons"].startswith(tiny.CLASSES["delta"]) and Path(row["image"]).exists()
    assert "repeats 0 of its 8 mistakes" in cli("evaluate", out)[1]
    relied = metrics["black_box_relies_on"]["bravo"]
    assert relied["concepts"][0].startswith(tiny.CLASSES["bravo"]) and relied["unexplained"] < 0.3

    model = mcbm.fit(photos, out=out, **mistaken, follow="black-box")
    assert model.metrics["mistakes_repeated"] == 1 and model.metrics["agreement"] > 0.95
    assert model.explain(row["image"]).label == "alfa"
    again = mcbm.Run(out, backbone=mistaken["backbone"]).exclude(row["image"])["after"]
    assert (again["black_box_mistakes"], again["mistakes_repeated"]) == (7, 1)


def write_boxes(kind, boxes, folder):
    """`boxes` has each photo's left, top, right and bottom, of 48 pixels."""
    if kind == "coco":
        images = [
            {"id": n, "file_name": "/".join(p.parts[-3:]), "width": 96, "height": 96}
            for n, p in enumerate(boxes)
        ]
        corners = 2 * np.array(list(boxes.values()))
        pointed = [
            {"image_id": n, "bbox": [*map(int, corner[:2]), *map(int, corner[2:] - corner[:2])]}
            for n, corner in enumerate(corners)
        ]
        (folder / "boxes.json").write_text(json.dumps({"images": images, "annotations": pointed}))
    elif kind == "table":
        lines = [f"{p};{';'.join(map(str, box))}" for p, box in boxes.items()]
        (folder / "boxes.csv").write_text("\n".join(["File Name;XMin;YMin;XMax;YMax", *lines]))
        return folder / "boxes.csv"
    for path, (left, top, right, bottom) in boxes.items() if kind != "coco" else ():
        (file := folder / "labels" / "test" / path.parent.name / path.name).parent.mkdir(
            parents=True, exist_ok=True
        )
        if kind == "yolo":
            numbers = np.array([left + right, top + bottom, 2 * (right - left), 2 * (bottom - top)])
            file.with_suffix(".txt").write_text(f"0 {' '.join(map(str, numbers / 96))}\r\n")
            (folder / "labels" / "classes.txt").write_text("a shape")
        else:
            box = f"<xmin>{left}</xmin><ymin>{top}</ymin><xmax>{right}</xmax><ymax>{bottom}</ymax>"
            text = (
                f"<annotation><filename>old.png</filename><object><bndbox>{box}</bndbox></object>"
            )
            file.with_suffix(".xml").write_text(f"{text}</annotation>")
    return folder


@pytest.mark.parametrize("kind", ["coco", "voc", "yolo", "table"])
def test_boxes_of_any_format_score_the_top_reasons_peak(kind, grounded, pair_photos, tmp_path, cli):
    paths, model = sorted(pair_photos.glob("test/*/*"))[::3], mcbm.load(grounded)
    boxes = write_boxes(kind, dict.fromkeys(paths, (0, 0, 18, 48)), tmp_path)
    pointing = json.loads(cli("evaluate", grounded, "--json", boxes=boxes)[1])["boxes"]
    tops = [
        next(c for c in model.explain(p).contributions if min(c.value, c.contribution) > 0)
        for p in paths
    ]
    assert (
        0 < pointing["reason"] == pytest.approx(np.mean([top.peak[0] <= 18 / 48 for top in tops]))
    )
    assert (pointing["photos"], pointing["chance"], pointing["centre"]) == (len(paths), 18 / 48, 0)
    assert {name: figures["photos"] for name, figures in pointing["by_concept"].items()} == {
        top.concept: sum(top.concept == other.concept for other in tops) for top in tops
    }
    assert sum(figures["photos"] for figures in pointing["by_class"].values()) == len(paths)
    assert 0 < pointing["activation_map"] < 1
    assert "Black box's map" in cli("evaluate", grounded, boxes=boxes)[1]


def test_boxes_that_cannot_be_used_say_why(grounded, tmp_path, cli):
    for name, text, cause in (
        ("a.json", '{"images": []}', "lacks 'annotations'"),
        ("b.xml", "<annotation>", "cannot be read as boxes"),
        ("c.txt", "0 0.5 half 0.1 0.1", "'half'"),
        ("d.csv", "image,xmin\na.png,1", "needs the columns"),
        ("e.txt", "0 0.5 0.5 0.1 0.1", "No box is of a test photo"),
    ):
        (tmp_path / name).write_text(text)
        status, _, err = cli("evaluate", grounded, boxes=tmp_path / name)
        assert status == 1 and cause in err
    (tmp_path / "outline.txt").write_text("3 0.2 0.1 0.6 0.4 0.3 0.9")
    assert read_boxes(tmp_path / "outline.txt")[0].corners == (0.2, 0.1, 0.6, 0.9)


def test_a_model_is_unsure_without_a_present_reason(grounded, pair_photos, cli, tmp_path):
    model, paths = mcbm.load(grounded), sorted(pair_photos.glob("test/*/*"))
    sure = [prediction.image for prediction in model.predict(paths) if not prediction.unsure]
    assert len(sure) > 0.85 * len(paths)
    why = model.explain(sure[0], set=dict.fromkeys(model.concepts, "absent"))
    assert why.unsure and not why.unfamiliar and why.label in model.classes
    Image.new("RGB", (48, 48), "black").save(tmp_path / "black.png")
    assert json.loads(cli("predict", grounded, tmp_path / "black.png", "--json")[1])["unsure"]
