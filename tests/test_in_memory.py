"""Data sets and photos that are Python objects."""

import shutil

import datasets
import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import DataLoader, Subset, TensorDataset
from torchvision import transforms
from torchvision.datasets import ImageFolder

import mcbm
from mcbm.config import Columns, DataSettings
from mcbm.data.dataset import load_dataset
from mcbm.data.photos import digest_of
from tests.support.tiny import CLASSES


def contents(dataset):
    """The pixels and the class of each photo, in the seen and in the test split."""
    rows = [
        (dataset.photos.open(row).tobytes(), dataset.classes[label])
        for row, label in enumerate(dataset.labels)
    ]
    return sorted(rows[dataset.seen]), sorted(rows[dataset.test])


def hugging_face(folder, photo=lambda path: path):
    order = list(CLASSES)[::-1]
    kinds = datasets.Features({"img": datasets.Image(), "kind": datasets.ClassLabel(names=order)})
    files = ImageFolder(folder).samples
    columns = {
        "img": [photo(path) for path, _ in files] + [files[0][0]],
        "kind": [3 - label for _, label in files] + [-1],
    }
    return datasets.Dataset.from_dict(columns, kinds)


FORMS = {
    "folder": ImageFolder,
    "subset": lambda folder: Subset(
        Subset(whole := ImageFolder(folder), range(len(whole))[::-1]), range(len(whole))
    ),
    "images": lambda folder: ImageFolder(folder, transform=lambda image: image.copy()),
    "bytes": lambda folder: ImageFolder(folder, transform=transforms.PILToTensor()),
    "pairs": lambda folder: [
        (np.asarray(Image.open(p)), p.parent.name) for p in folder.glob("*/*")
    ],
    "hugging face files": hugging_face,
    "hugging face bytes": lambda folder: hugging_face(folder, lambda p: Image.open(p).copy()),
    "hugging face for torch": lambda folder: hugging_face(folder).with_format("torch"),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_is_the_same_data_as_the_folder(form, photos):
    train, test = (FORMS[form](photos / split) for split in ("train", "test"))
    expected = contents(load_dataset(photos, DataSettings(), 0))
    if "hugging" in form:
        dataset = load_dataset(datasets.DatasetDict(train=train, eval=test), DataSettings(), 0)
        assert dataset.classes == list(CLASSES)[::-1]
    else:
        dataset = load_dataset(train, DataSettings(), 0, test)
    assert contents(dataset) == expected


def test_class_numbers_keep_their_order_for_the_users_own_head():
    pixels = torch.randint(256, (60, 3, 8, 8), generator=torch.Generator().manual_seed(0))
    dataset = load_dataset(TensorDataset(pixels.byte(), torch.arange(60) % 12), DataSettings(), 0)
    assert dataset.classes == [str(number) for number in range(12)]


def test_a_fit_on_torch_data_sets_is_the_fit_on_their_folder(fitted, photos, quick, tmp_path):
    train, test = (ImageFolder(photos / split) for split in ("train", "test"))
    out = shutil.copytree(fitted, tmp_path / "run")
    metrics = mcbm.fit(train, test=test, out=out, **quick).metrics
    assert metrics == mcbm.load(fitted).metrics
    assert mcbm.Run(out).evaluate(hugging_face(photos / "test"))["accuracy"] == metrics["accuracy"]


@pytest.mark.parametrize(
    ("form", "cause"),
    [
        (lambda folder: ImageFolder(folder, transforms.ToTensor()), "without its transform"),
        (lambda folder: DataLoader(ImageFolder(folder)), "loader.dataset"),
        (lambda folder: hugging_face(folder).with_transform(dict), r"with_format\(None\)"),
        (lambda folder: [(image, [0, 1]) for image, _ in ImageFolder(folder)], "multi-label"),
        (lambda folder: list(folder.glob("*/*")), r"\(photo, label\)"),
        (lambda folder: 7, "is no data set"),
    ],
)
def test_what_cannot_be_used_says_what_to_pass(form, cause, photos, tmp_path):
    with pytest.raises(mcbm.McbmError, match=cause):
        mcbm.fit(form(photos / "test"), out=tmp_path / "run")


def test_predict_and_explain_take_arrays(fitted, photos):
    model, files = mcbm.load(fitted), sorted(photos.glob("test/*/*0.png"))
    images = [Image.open(file) for file in files]
    batch, expected = np.stack(images), model.predict(images)
    for form in (batch, list(batch), batch / 255, torch.from_numpy(batch).permute(0, 3, 1, 2)):
        assert model.predict(form) == expected
    assert model.predict(batch[1]) == model.predict(images[1])
    assert model.explain(batch[1]).to_dict() == model.explain(files[1]).to_dict()
    assert torch.equal(model.preprocess(batch[1, ..., 0]), model.preprocess(images[1].split()[0]))
    with pytest.raises(mcbm.McbmError, match="already transformed"):
        model.predict(model.preprocess(images[0]))


def _as_csv(rows, folder):
    lines = [",".join(rows[0]), *(",".join(map(str, row.values())) for row in rows)]
    (folder / "rows.csv").write_text("\n".join(lines))
    return folder / "rows.csv"


def _as_hugging_face(rows, _folder):
    return datasets.Dataset.from_list(rows).cast_column("image", datasets.Image())


def _as_parquet(rows, folder):
    _as_hugging_face(rows, folder).to_parquet(folder / "train.parquet")
    return folder / "train.parquet"


@pytest.mark.parametrize("saved", [_as_csv, _as_hugging_face, _as_parquet, lambda rows, _: rows])
def test_split_and_group_columns_count_in_every_form(saved, photos, tmp_path):
    paths = sorted((photos / "train").rglob("*.png"))
    rows = [
        {"image": str(path), "label": path.parent.name, "patient_id": number // 3}
        for number, path in enumerate(paths)
    ]

    def splits(rows, **columns):
        settings = DataSettings(columns=Columns(**columns), join_near_copies=False)
        by_digest = load_dataset(saved(rows, tmp_path), settings, 0).splits
        return [by_digest[digest_of(path)] for path in paths]

    dealt, ungrouped = splits(rows), splits(rows, group="")
    assert dealt[::3] == dealt[1::3] == dealt[2::3] and set(dealt) == {"train", "val", "test"}
    assert ungrouped[::3] != ungrouped[1::3]
    given = [["test", "val", "train", "train", "train"][row["patient_id"] % 5] for row in rows]
    assert splits([row | {"Split": part} for row, part in zip(rows, given, strict=True)]) == given
    with pytest.raises(mcbm.McbmError, match=r"'cards' is not train.*--columns.split"):
        splits([row | {"set": "cards"} for row in rows])
