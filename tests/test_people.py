"""Concept labels from tables, sheets and CUB's files."""

import csv
from pathlib import Path

import pytest
import torch
from sklearn.metrics import roc_auc_score

import mcbm
from mcbm.annotators.table import TableAnnotator
from mcbm.concepts.examples import Examples
from mcbm.config import DataSettings
from mcbm.data.dataset import load_dataset
from tests.support import tiny
from tests.test_layouts import write_cub


def annotator(source, data):
    dataset = load_dataset(data, DataSettings(), 0)
    return TableAnnotator(source, dataset), dataset


def test_a_wide_table_as_a_spreadsheet_saves_it(photos, quick, tmp_path):
    lines = ["Labels;;;;", "File Name;is red;Is green ;alfa;notes"]
    for number, path in enumerate(photos.rglob("*.png")):
        red, green = (path.parent.name == name for name in ("alfa", "bravo"))
        patchy = "" if number % 3 == 0 else red
        lines.append(f"{path.parent.name}\\{path.stem};{patchy};{green:d},0;{red:d};fine")
    (tmp_path / "people.csv").write_bytes("\r\n".join(lines).encode("utf-8-sig"))
    settings = quick | {"annotator": f"table:{tmp_path / 'people.csv'}"}
    model = mcbm.fit(photos, out=tmp_path / "run", **settings)
    assert (
        set(model.concepts) == {"is red", "Is green"}
        and model.metrics["concept_auc"]["worst_10"] > 0.95
    )
    (tmp_path / "people.csv").write_text("\n".join([*lines, f"{path.name};maybe"]))
    with pytest.raises(mcbm.McbmError, match="line 155: 'maybe'"):
        mcbm.fit(photos, out=tmp_path / "run", **settings)


def test_a_sheet_goes_out_and_comes_back(run, photos, quick, cli, tmp_path):
    assert cli("concepts", "sheet", run, out=tmp_path / "sheet", samples=20)[0] == 0
    with (tmp_path / "sheet" / "sheet.csv").open(encoding="utf-8-sig") as file:
        rows = list(csv.DictReader(file))
    assert all((tmp_path / "sheet" / row["page"]).exists() for row in rows)
    with (tmp_path / "sheet" / "sheet.csv").open("w", newline="") as file:
        writer = csv.DictWriter(file, rows[0])
        writer.writeheader()
        writer.writerows(
            r | {"present": int(tiny.CLASSES[Path(r["image"]).parent.name] in r["concept"])}
            for r in rows
        )
    assert "may hold people's answers" in cli("concepts", "sheet", run, out=tmp_path / "sheet")[2]
    model = mcbm.fit(
        photos, out=tmp_path / "b", **quick | {"annotator": f"table:{tmp_path}/sheet/sheet.csv"}
    )
    assert set(model.concepts) == set(mcbm.load(run).concepts) and model.metrics["accuracy"] > 0.9


def test_cubs_files_and_matching_latents_by_auc(photos, tmp_path):
    root = tmp_path / "CUB_200_2011"
    files = write_cub(photos, root)
    (tmp_path / "attributes.txt").write_text("1 has_color::red\n2 has_color::green\n")
    (root / "attributes").mkdir()
    lines = [
        f"{i} {a} {int(name == wanted)} {1 if i == 1 else 4} {'0  ' * (i == 2)}3.5"
        for i, (_, name, _) in enumerate(files, 1)
        for a, wanted in ((1, "alfa"), (2, "bravo"))
    ]
    (root / "attributes" / "image_attribute_labels.txt").write_text("\n".join(lines))
    people, dataset = annotator(root, root)
    assert int((people.labels < 0).sum()) == 2 and torch.equal(
        people.labels[:, 1] == 1, dataset.labels == 1
    )
    for seed in range(8):
        torch.manual_seed(seed)
        value = (torch.randn(dataset.n_train) - 0.5).relu()
        active = value.argsort(descending=True)[: int((value > 0).sum())]
        aucs = [roc_auc_score(column[: dataset.n_train], value) for column in people.labels.T]
        (proposed,) = people.suggest([Examples(active, active, active, active)], lambda _: False)
        assert [p.name for p in proposed] == [people.concepts[aucs.index(max(aucs))]] * (
            max(aucs) > 0.5
        )
