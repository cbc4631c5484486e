import json
import shutil
import unicodedata
from collections import Counter
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from scipy.io import savemat

from mcbm import McbmError, progress
from mcbm.config import DataSettings
from mcbm.data.dataset import load_dataset
from tests.support.tiny import CLASSES


def load(path, seed=0, **settings):
    return load_dataset(path, DataSettings(**settings), seed)


def members(dataset, split):
    pairs = zip(dataset.photos.digests[split], dataset.labels[split], strict=True)
    return {(digest, dataset.classes[label]) for digest, label in pairs}


def assert_same(a, b):
    assert members(a, a.test) == members(b, b.test)
    assert members(a, a.seen) == members(b, b.seen)


def listed(photos):
    return [(p, p.parent.name, p.parent.parent.name) for p in sorted(photos.rglob("*.png"))]


def test_splits_are_seeded_stratified_and_announced(photos):
    with progress.collect_warnings() as warnings:
        first = load(photos / "train")
    assert "trained on these photos" in warnings[0]
    assert Counter(first.labels[first.test].tolist()) == dict.fromkeys(range(4), 6)
    assert Counter(first.labels[first.val].tolist()) == dict.fromkeys(range(4), 2)
    assert first.photos == load(photos / "train").photos != load(photos / "train", seed=1).photos


def test_a_separate_test_set_is_matched_by_class_name(photos, own_photos):
    shutil.rmtree(own_photos / "test" / "alfa")
    (own_photos / "test" / "bravo").rename(own_photos / "test" / "Bravo")
    with progress.collect_warnings() as warnings:
        dataset = load(photos / "train", test=own_photos / "test")
    clean = load(photos)
    assert members(dataset, dataset.test) == {
        m for m in members(clean, clean.test) if m[1] != "alfa"
    }
    assert "no test photos" in warnings[0]


@pytest.mark.parametrize("name", ["Test", "valid", "Validation", "val"])
def test_clutter_links_and_other_spellings_change_nothing(name, photos, own_photos, tmp_path):
    train = (own_photos / "train").rename(own_photos / "Train")
    (own_photos / "test").rename(own_photos / name)
    for folder in (own_photos, train, train / "alfa"):
        for clutter in (".DS_Store", "._photo.jpg", "Thumbs.db", "notes.txt"):
            (folder / clutter).write_text("x")
        for clutter in ("__MACOSX", ".ipynb_checkpoints"):
            shutil.copytree(photos / "test" / "delta", folder / clutter)
    (train / "empty").mkdir()
    (train / "bravo").rename(tmp_path / "elsewhere")
    (train / "bravo").symlink_to(tmp_path / "elsewhere")
    (train / "alfa" / "loop").symlink_to(train)
    (train / "charlie" / "deep er").mkdir()
    next((train / "charlie").glob("*.png")).rename(train / "charlie" / "deep er" / "é 写真.png")
    assert_same(load(own_photos), load(photos))


def test_class_names_stay_text(own_photos):
    names = dict(zip(CLASSES, ("007", "10", "Crème brûlée", "猫"), strict=True))
    for split, form in (("train", "NFC"), ("test", "NFD")):
        for old, new in names.items():
            (own_photos / split / old).rename(own_photos / split / unicodedata.normalize(form, new))
    assert load(own_photos).classes == list(names.values())


def test_a_class_of_one_photo_trains_and_a_copy_of_a_training_photo_is_not_scored(own_photos):
    (own_photos / "train" / "solo").mkdir()
    next((own_photos / "train" / "alfa").iterdir()).rename(own_photos / "train" / "solo" / "a.png")
    shutil.copy(next((own_photos / "train" / "bravo").iterdir()), own_photos / "test" / "bravo")
    with progress.collect_warnings() as warnings:
        dataset = load(own_photos)
    assert "solo" in {name for _, name in members(dataset, dataset.train)}
    assert len(dataset.labels[dataset.test]) == 32
    assert {*dataset.photos.digests[dataset.test]}.isdisjoint(dataset.photos.digests[dataset.seen])
    assert "1 test photos" in warnings[0] and "solo" in warnings[1]


def test_train_and_test_folders_inside_the_classes_are_the_splits(photos, tmp_path):
    for folder in photos.glob("*/*"):
        shutil.copytree(folder, tmp_path / folder.name / folder.parent.name)
    dataset, usual = load(tmp_path), load(photos)
    assert dataset.splits == usual.splits and dataset.classes == usual.classes


def test_mistakes_are_named(own_photos, tmp_path):
    with pytest.raises(McbmError, match="does not exist"):
        load(tmp_path / "nowhere")
    with pytest.raises(McbmError, match="no class folders"):
        load(own_photos / "train" / "alfa")
    (own_photos / "test" / "alfa").rename(own_photos / "test" / "alpha")
    with pytest.raises(McbmError, match=r"'alpha' has no training photos.*'alfa'"):
        load(own_photos)
    for photo in [*own_photos.glob("test/*/*[1-9].png")]:
        photo.unlink()
    with pytest.raises(McbmError, match="too few images"):
        load(own_photos / "test")
    for name in ("bravo", "charlie", "delta"):
        shutil.rmtree(own_photos / "train" / name)
    with pytest.raises(McbmError, match="at least two classes"):
        load(own_photos / "train")


def write_cub(photos, root):
    files = listed(photos)
    for path, name, _ in files:
        (root / "images" / name).mkdir(parents=True, exist_ok=True)
        shutil.copy(path, root / "images" / name)
    columns = {
        "classes": list(CLASSES),
        "images": [f"{name}/{path.name}" for path, name, _ in files],
        "image_class_labels": [list(CLASSES).index(name) + 1 for _, name, _ in files],
        "train_test_split": [int(split == "train") for *_, split in files],
    }
    for name, values in columns.items():
        (root / f"{name}.txt").write_text("".join(f"{i} {v}\n" for i, v in enumerate(values, 1)))
    return files


def test_cub(photos, tmp_path):
    write_cub(photos, tmp_path / "CUB_200_2011")
    assert_same(load(tmp_path), load(photos))


def test_isic(photos, tmp_path):
    for split, name in (("train", "Training"), ("test", "Test")):
        inputs, truth = (
            tmp_path / f"ISIC2018_Task3_{name}_{end}" for end in ("Input", "GroundTruth")
        )
        inputs.mkdir(), truth.mkdir()
        rows = ["image," + ",".join(CLASSES)]
        for path, label, _ in listed(photos / split):
            shutil.copy(path, inputs / f"{path.stem}.jpg")
            rows.append(",".join([path.stem, *(str(float(c == label)) for c in CLASSES)]))
        (truth / f"{truth.name}.csv").write_text("\n".join(rows))
    assert_same(load(tmp_path), load(photos))


@pytest.mark.parametrize("kaggle", [False, True])
def test_imagenet_with_flat_validation_photos(kaggle, photos, tmp_path):
    root = tmp_path / "ILSVRC" / "Data" / "CLS-LOC" if kaggle else tmp_path
    shutil.copytree(photos / "train", root / "train")
    (root / "val").mkdir()
    labels = {}
    for number, (path, label, _) in enumerate(listed(photos / "test"), 1):
        labels[shutil.copy(path, root / "val" / f"ILSVRC2012_val_{number:08d}.JPEG").stem] = label
    with pytest.raises(McbmError, match="has no label"):
        load(tmp_path)
    if kaggle:
        rows = "".join(f"{stem},{label} 1 2 3 4\n" for stem, label in labels.items())
        (tmp_path / "LOC_val_solution.csv").write_text("ImageId,PredictionString\n" + rows)
    else:
        kit, order = tmp_path / "ILSVRC2012_devkit_t12" / "data", list(CLASSES)[::-1]
        kit.mkdir(parents=True)
        synsets = np.array(list(enumerate(order, 1)), [("ILSVRC2012_ID", "O"), ("WNID", "O")])
        savemat(kit / "meta.mat", {"synsets": synsets})
        truth = "\n".join(str(order.index(label) + 1) for label in labels.values())
        (kit / "ILSVRC2012_validation_ground_truth.txt").write_text(truth)
    assert_same(load(tmp_path), load(photos))


def test_hugging_face_parquet_from_disk_or_by_id(photos, tmp_path, monkeypatch):
    order = list(CLASSES)[::-1]
    info = json.dumps({"info": {"features": {"label": {"names": order, "_type": "ClassLabel"}}}})
    (tmp_path / "data").mkdir()
    for split in ("train", "test"):
        rows = [
            {"image": {"bytes": path.read_bytes(), "path": "../x.png"}, "label": order.index(label)}
            for path, label, _ in listed(photos / split)
        ]
        table = pa.Table.from_pylist(
            [*rows, rows[0] | {"label": -1}], metadata={"huggingface": info}
        )
        pq.write_table(table, tmp_path / "data" / f"{split}-00000-of-00001.parquet")
    assert_same(load(tmp_path), load(photos))
    assert load(tmp_path).classes == order
    hub = {("someone/shapes", "dataset"): str(tmp_path)}
    monkeypatch.setattr(
        "huggingface_hub.snapshot_download", lambda i, repo_type, **_: hub[i, repo_type]
    )
    assert_same(load("hf:someone/shapes"), load("someone/shapes"))
    with pytest.raises(McbmError, match="could not be downloaded"):
        load("hf:someone/else")


def test_ham10000_keeps_each_lesion_in_one_split(photos, tmp_path):
    rows, lesion = ["lesion_id,image_id,dx,dx_type,age"], {}
    for number, (path, label, _) in enumerate(listed(photos / "train")):
        (part := tmp_path / f"HAM10000_images_part_{number % 2 + 1}").mkdir(exist_ok=True)
        shutil.copy(path, part)
        lesion[path.stem] = f"HAM_{number // 3}"
        rows.append(f"{lesion[path.stem]},{path.stem},{label},histo,")
    (tmp_path / "HAM10000_metadata.csv").write_text("\n".join(rows))
    for seed in range(4):
        dataset = load(tmp_path, seed)
        splits = [
            {lesion[Path(p).stem] for p in dataset.photos.paths[s]}
            for s in (dataset.train, dataset.val, dataset.test)
        ]
        assert all(splits) and sum(map(len, splits)) == 40


@pytest.mark.slow
def test_real_sets_are_recognised(real_photos):
    for name, classes, tests in (("cub50", 50, 1389), ("isic2018", 7, 1512), ("flowers", 5, 120)):
        dataset = load(real_photos / name)
        assert (len(dataset.classes), len(dataset.labels[dataset.test])) == (classes, tests)


def test_kaggles_ham10000_has_each_folder_twice_and_no_extension(photos, tmp_path):
    rows = ["lesion_id,image_id,dx"]
    for path, label, _ in listed(photos / "train"):
        for name in ("HAM10000_images_part_1", "ham10000_images_part_1"):
            (tmp_path / name).mkdir(exist_ok=True)
            shutil.copy(path, tmp_path / name)
        rows.append(f"{path.stem},{path.stem},{label}")
    (tmp_path / "HAM10000_metadata").write_text("\n".join(rows))
    assert_same(load(tmp_path), load(photos / "train"))
    assert_same(load(tmp_path / "HAM10000_metadata"), load(photos / "train"))


def write_parquet(root, files):
    for name, folder in files.items():
        rows = [{"image": {"bytes": p.read_bytes()}, "label": c} for p, c, _ in listed(folder)]
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        pq.write_table(pa.Table.from_pylist(rows), root / f"{name}.parquet")


@pytest.mark.parametrize(
    ("train", "test", "others"),
    [
        ("data/train-00000-of-00001", "data/eval-00000-of-00001", []),
        ("data/train-00000-of-00001", "data/test_hard-00000-of-00001", []),
        ("train", "test", ["test_hard", "holdout"]),
        ("default/train/0000", "default/test/0000", ["default/extra/0000"]),
        ("data/train-00000-of-00001-ab12", "data/test-00000-of-00001", ["blurred/train-0-of-1"]),
        ("data/photos-00000-of-00001", "data/test-00000-of-00001", []),
    ],
)
def test_only_a_hugging_face_sets_training_split_is_trained_on(
    train, test, others, photos, tmp_path
):
    unwanted = dict.fromkeys(others, photos / "test")
    write_parquet(tmp_path, {train: photos / "train", test: photos / "test"} | unwanted)
    with progress.collect_warnings() as warnings:
        dataset = load(tmp_path)
    assert_same(dataset, load(photos))
    assert len(dataset.labels) == 152 and len(warnings) == bool(others)


@pytest.mark.parametrize("pattern", ["{}/{}-00000-of-00001", "{}/{}/0000"])
def test_of_several_configs_one_must_be_chosen(pattern, photos, tmp_path, monkeypatch):
    names = [(config, split) for config in ("full", "crops") for split in ("train", "test")]
    write_parquet(tmp_path, {pattern.format(*parts): photos / parts[1] for parts in names})
    with pytest.raises(McbmError, match="several configs: crops, full"):
        load(tmp_path)
    hub = {("someone/shapes", "full/*.parquet"): str(tmp_path)}
    monkeypatch.setattr(
        "huggingface_hub.snapshot_download", lambda i, allow_patterns, **_: hub[i, allow_patterns]
    )
    assert_same(load("hf:someone/shapes/full"), load(photos))


def table_with(label, photos, tmp_path):
    rows = [f"{path},{label},{split}" for path, label, split in listed(photos)]
    rows[-1] = f'{rows[-1].split(",")[0]},"{label}",train'
    (tmp_path / "labels.csv").write_text("\n".join(["image,label,split", *rows]))
    return tmp_path / "labels.csv"


@pytest.mark.parametrize("cell", ["alfa;bravo", "Alfa, bravo", "alfa|bravo", "['alfa', 'bravo']"])
def test_a_table_that_lists_classes_in_a_cell_is_multi_label(cell, photos, tmp_path):
    with pytest.raises(McbmError, match=r"line 153: .* looks multi-label"):
        load(table_with(cell, photos, tmp_path))


@pytest.mark.parametrize(("cell", "doubt"), [("alfa bravo", True), ("alfa, young", False)])
def test_a_class_name_may_hold_other_names(cell, doubt, photos, tmp_path):
    with progress.collect_warnings() as warnings:
        assert cell in load(table_with(cell, photos, tmp_path)).classes
    assert any("multi-label" in warning for warning in warnings) == doubt
