"""Boxes as examples, and Label Studio's export."""

import json
from collections import Counter, defaultdict
from pathlib import Path

import numpy as np
import pytest
import tifffile
from PIL import Image, ImageOps

import mcbm
from mcbm import McbmError, progress
from mcbm.config import Columns, DataSettings
from mcbm.data.boxes import Box, read_boxes
from mcbm.data.dataset import load_dataset
from mcbm.data.layouts import read_layout

COLOURS = {"rust": (200, 0, 0), "no": (0, 0, 200)}
BOXES = {"rust": (20, 30, 60, 50), "no": (140, 50, 180, 90)}
WIDTH, HEIGHT, COUNT = 200, 100, 20


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)


def draw(folder, numbers=range(COUNT)):
    folder.mkdir(parents=True, exist_ok=True)
    for number in numbers:
        noise = np.random.default_rng(number).integers(60, 200, (10, 20), "u1")
        photo = Image.fromarray(noise).resize((WIDTH, HEIGHT)).convert("RGB")
        for name, box in BOXES.items():
            photo.paste(COLOURS[name], box)
        photo.save(folder / f"p{number}.png")


def coco(root):
    draw(root / "images")
    size = {"width": 2 * WIDTH, "height": 2 * HEIGHT}  # The photos have been scaled since.
    content = {
        "images": [{"id": n, "file_name": f"p{n}.png", **size} for n in range(COUNT)],
        "categories": [{"id": 7 * k, "name": name} for k, name in enumerate(["all", *BOXES])],
        "annotations": [
            {"image_id": n, "category_id": 7 * k, "bbox": [2 * x, 2 * y, 2 * (a - x), 2 * (b - y)]}
            for n in range(COUNT)
            for k, (x, y, a, b) in enumerate(BOXES.values(), start=1)
        ],
    }
    write(root / "annotations/instances.json", json.dumps(content))
    return root


def voc(root):
    draw(root / "JPEGImages"), draw(root / "SegmentationClass", [0])
    corners = "<xmin>{}</xmin><ymin>{}</ymin><xmax>{}</xmax><ymax>{}</ymax>".format
    things = (f"<name>{name}</name><bndbox>{corners(*box)}</bndbox>" for name, box in BOXES.items())
    text = f"<annotation>{''.join(f'<object>{thing}</object>' for thing in things)}</annotation>"
    for number in range(COUNT):
        write(root / f"Annotations/p{number}.xml", text)
    write(root / "ImageSets/Main/test.txt", "p0\np1\np2\np3\n")
    return root


def yolo(root):
    lines = "0 0.2 0.4 0.2 0.2\n1 0.7 0.5 0.9 0.5 0.9 0.9 0.7 0.9\n"  # a box, and an outline
    for split, numbers in (("train", range(4, COUNT)), ("valid", range(4))):
        draw(root / split / "images", numbers)
        for number in numbers:
            write(root / split / f"labels/p{number}.txt", lines)
    write(root / "data.yaml", "nc: 2\nnames: [rust, no]\n")
    write(root / "README.roboflow.txt", "Exported.")
    return root


def table(root):
    draw(root / "images")
    rows = (
        f"p{n}.png,200,100,{name},{','.join(map(str, box))}"
        for n in range(COUNT)
        for name, box in BOXES.items()
    )
    write(root / "b.csv", "\n".join(["filename,width,height,class,xmin,ymin,xmax,ymax", *rows]))
    return root / "b.csv"


def by_class(root):
    for number, photo in enumerate(sorted((voc(root) / "JPEGImages").iterdir())):
        (folder := root / "images" / list(BOXES)[number % 2]).mkdir(parents=True, exist_ok=True)
        photo.rename(folder / photo.name)
    return root


FORMS = {
    **{form.__name__: form for form in (coco, voc, yolo, table)},
    "voc by class": by_class,
    "json file": lambda root: coco(root) / "annotations/instances.json",
    "yaml file": lambda root: yolo(root) / "data.yaml",
}


@pytest.mark.parametrize("form", FORMS)
def test_each_box_is_an_example_with_a_margin_and_a_photo_is_in_one_split(form, tmp_path):
    data = load_dataset(FORMS[form](tmp_path), DataSettings(), 0)
    assert sorted(data.classes) == ["no", "rust"] and data.labels.bincount().tolist() == [COUNT] * 2
    splits = defaultdict(set)
    for row, path in enumerate(data.photos.paths):
        name, crop = data.classes[data.labels[row]], np.asarray(data.photos.open(row))
        (left, top, right, bottom), inside = BOXES[name], (crop == COLOURS[name]).all(2)
        assert inside.sum() == (right - left) * (bottom - top) == inside[3:-3, 3:-3].sum()
        assert crop.shape[0] == crop.shape[1] <= 53
        splits[Path(path).name.split("-")[0]].add(data.splits[data.photos.digests[row]])
    assert Counter(map(len, splits.values())) == {1: COUNT}
    if form in ("voc", "yolo"):
        assert {name for name, held_in in splits.items() if held_in == {"test"}} == {
            "p0",
            "p1",
            "p2",
            "p3",
        }


def test_a_run_keeps_its_boxes(quick, tmp_path):
    mcbm.fit(coco(tmp_path / "set"), out=tmp_path / "run", **quick)
    assert len(list((tmp_path / "run/given-photos").iterdir())) == 2 * COUNT
    assert mcbm.Run(tmp_path / "run").evaluate(tmp_path / "set")["accuracy"] == 1


def test_boxes_of_deep_photos_share_a_scale(tmp_path):
    voc(tmp_path)
    for path in (tmp_path / "JPEGImages").iterdir():
        turned = np.rot90(np.asarray(Image.open(path)) * np.uint16(16))
        tifffile.imwrite(path.with_suffix(".tif"), turned, extratags=[(274, "H", 1, 6)])
        path.unlink()
    data = load_dataset(tmp_path, DataSettings(), 0)
    assert data.photos.bits == 12 and data.photos.open(0).getpixel((26, 26)) == (0, 0, 199)


def test_class_folders_with_boxes_beside_them_stay_class_folders(tmp_path):
    box = "<bndbox><xmin>1</xmin><ymin>1</ymin><xmax>9</xmax><ymax>9</ymax></bndbox>"
    for name in BOXES:
        draw(tmp_path / name, [0])
        write(tmp_path / name / "p0.xml", f"<a><object><name>spot</name>{box}</object></a>")
        write(tmp_path / name / "notes.json", "{broken")
    assert [(e.label, e.box) for e in read_layout(tmp_path, Columns()).examples] == [
        ("no", None),
        ("rust", None),
    ]


@pytest.mark.parametrize(
    ("form", "file", "text", "cause"),
    [
        (voc, "Annotations/p3.xml", "<annotation><obj", r"p3\.xml cannot be read"),
        (
            yolo,
            "train/labels/p5.txt",
            "2 0.5 0.5 0.1 0.1",
            r"p5\.txt has class 2, but the set names only 0, 1",
        ),
        (yolo, "train/labels/p5.txt", "0 50 50 10 10", r"p5\.txt .* fractions"),
        (
            voc,
            "Annotations/p3.xml",
            "<a><size><width>100</width><height>200</height></size><object><name>no</name><bndbox>"
            "<xmin>1</xmin><ymin>1</ymin><xmax>9</xmax><ymax>9</ymax></bndbox></object></a>",
            r"p3\.png .* sideways",
        ),
    ],
)
def test_a_bad_file_of_boxes_is_named(form, file, text, cause, tmp_path):
    write(form(tmp_path) / file, text)
    with pytest.raises(McbmError, match=cause):
        load_dataset(tmp_path, DataSettings(), 0)


@pytest.mark.parametrize("column", ["choice", "defect"])
def test_label_studios_export(column, tmp_path):
    draw(tmp_path / "my set", range(4))
    (tmp_path / "my set/p3.png").rename(tmp_path / "my set/p 3.png")
    cells = {
        "/data/upload/3/0a1b2c3d-p0.png": "rust",
        "/data/local-files/?d=my%20set/p1.png": "no",
        "s3://bucket/my set/p2.png": "rust",
        "/data/upload/3/ffffffff-p_3.png": "no",
        "/data/upload/3/00000000-skipped.png": "",
    }
    rows = (
        f"{n},1,{label},2026-01-01,{n},{cell},1.5," for n, (cell, label) in enumerate(cells.items())
    )
    header = f"annotation_id,annotator,{column},created_at,id,image,lead_time,updated_at"
    write(tmp_path / "export.csv", "\n".join([header, *rows]))
    with progress.collect_warnings() as warnings:
        entries = read_layout(tmp_path / "export.csv", Columns()).examples
    examples = [(entry.path.stem, entry.label) for entry in entries if entry.path.exists()]
    assert examples == [("p0", "rust"), ("p1", "no"), ("p2", "rust"), ("p 3", "no")]
    assert warnings == ["1 tasks have no class, and are left out."]


def answer(label, **more):
    result = {"type": "choices", "from_name": "kind", "value": {"choices": [label]}}
    return {"id": 1, "completed_by": 1, "result": [result], **more}


@pytest.mark.parametrize("form", ["json", "json-min", "csv"])
def test_label_studios_annotators_vote(form, tmp_path):
    draw(tmp_path, range(3))
    votes = {"p0.png": ["no", "rust", "rust"], "p1.png": ["rust", "no"], "p2.png": ["no"]}
    flat = [
        {"image": photo, "annotation_id": k, "annotator": k, "kind": label}
        for photo, labels in votes.items()
        for k, label in enumerate(labels)
    ]
    skipped = answer("rust", was_cancelled=True)
    tasks = [
        {"data": {"image": photo}, "annotations": [*map(answer, labels), skipped]}
        for photo, labels in votes.items()
    ]
    rows = (",".join(map(str, row)) for row in [flat[0], *(row.values() for row in flat)])
    texts = {"json": json.dumps(tasks), "json-min": json.dumps(flat), "csv": "\n".join(rows)}
    write(file := tmp_path / f"export.{form.removesuffix('-min')}", texts[form])
    with progress.collect_warnings() as warnings:
        examples = read_layout(file, Columns()).examples
    assert [(e.path.name, e.label) for e in examples] == [("p0.png", "rust"), ("p2.png", "no")]
    assert "disagree on 2 photos. 1 get the majority's class, and 1 ties" in warnings[0]


@pytest.mark.parametrize(
    "keys",
    [
        "path: set\ntrain: [images/a, images/b]\nval: images/c\ntest:",
        "path: /content/gone/set\ntrain: [images/a, images/b]\nval: images/c\ntest: images/none",
        "train: set/first.txt\nval: ../set/images/c",
    ],
)
def test_yolos_own_splits_and_only_its_own_folders(keys, tmp_path):
    for number, folder in enumerate(["a", "b", "c", "train"]):
        draw(tmp_path / "set/images" / folder, [number])
        write(tmp_path / f"set/labels/{folder}/p{number}.txt", "1 0.2 0.4 0.2 0.2")
    write(tmp_path / "set/first.txt", "./images/a/p0.png\n./images/b/p1.png\n")
    write(tmp_path / "data.yaml", f"names: [rust, no]\n{keys}")
    for given in (tmp_path, tmp_path / "data.yaml"):
        found = [(e.path.stem, e.label, e.split) for e in read_layout(given, Columns()).examples]
        assert found == [("p0", "no", "train"), ("p1", "no", "train"), ("p2", "no", "val")]


@pytest.mark.parametrize(
    ("line", "described"),
    [
        ("0.2 0.4 0.2 0.2 0.15 0.35 2 0 0 0", ""),
        ("0.2 0.4 0.2 0.2 0.15 0.35 0.25 0.45", "kpt_shape: [2, 2]"),
        ("0.2 0.3 0.3 0.4 0.2 0.5 0.1 0.4", ""),  # oriented
        ("0.2 0.3 0.3 0.4 0.2 0.5 0.1 0.4 0.93", "nc: 1"),  # with a confidence
        ("0.2 0.4 0.2 0.2 0.93", ""),
    ],
)
def test_yolos_kinds_of_line_give_the_same_box(line, described, tmp_path):
    write(tmp_path / "labels/val/p0.txt", f"0 {line}")
    write(tmp_path / "data.yaml", described and f"names: [rust]\n{described}")
    for given in ("", "labels/val", "labels/val/p0.txt"):
        (box,) = read_boxes(tmp_path / given)
        assert box.corners == pytest.approx((0.1, 0.3, 0.3, 0.5))


def test_lines_that_may_be_keypoints_or_outlines_are_refused(tmp_path):
    write(tmp_path / "p0.txt", "0 0.2 0.4 0.2 0.2 0.15 0.35 0.25 0.45")
    with pytest.raises(McbmError, match=r"may be outlines.*kpt_shape"):
        read_boxes(tmp_path)


@pytest.mark.parametrize("orientation", [5, 6, 7, 8])
def test_a_box_on_the_stored_pixels_is_turned_with_them(orientation, tmp_path):
    stored, exif, corners = Image.new("L", (WIDTH, HEIGHT)), Image.Exif(), BOXES["no"]
    stored.paste(255, corners)
    exif[274] = orientation
    stored.save(photo := tmp_path / "p.png", exif=exif)
    upright, size = ImageOps.exif_transpose(Image.open(photo)), (HEIGHT, WIDTH)
    expected = np.divide(upright.getbbox(), size * 2)
    stated = Box("", np.divide(corners, stored.size * 2), size=stored.size)
    for box in (stated, Box("", corners, True), Box("", expected, size=size), Box("", expected)):
        assert box.fractions(photo, size) == pytest.approx(expected)
