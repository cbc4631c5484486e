"""Labels and groups in a metadata table beside the photos, and groups in every layout."""

import json

import datasets
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from mcbm import McbmError
from mcbm.config import Columns
from mcbm.data.layouts import read_layout
from tests.test_detection_data import draw, write

LABELS = ["cat", "dog"] * 3


def make(root, folders, labels=LABELS, suffix="csv", group="patient_id"):
    rows = []
    for number, (folder, label) in enumerate(zip(folders, labels, strict=True)):
        draw(root / folder, [number])
        rows.append({"file_name": f"{folder}/p{number}.png", group: f"P{number // 2}"})
        rows[-1] |= {"label": label} if label else {}
    lines = (",".join(row) for row in [rows[0], *(row.values() for row in rows)])
    if suffix == "parquet":
        pq.write_table(pa.Table.from_pylist(rows), root / "metadata.parquet")
    else:
        write(
            root / f"metadata.{suffix}",
            "\n".join(lines if suffix == "csv" else map(json.dumps, rows)),
        )
    return root


def read(source, **columns):
    examples = read_layout(source, Columns(**columns)).examples
    return sorted((e.group, e.label) for e in examples)


EXPECTED = [(f"p{number // 2}", label) for number, label in enumerate(LABELS)]


@pytest.mark.parametrize("suffix", ["csv", "jsonl", "parquet"])
@pytest.mark.parametrize("folders", ["aaabbb", "aabbcc", "......", LABELS])
def test_the_table_labels_photos_wherever_they_are_stored(folders, suffix, tmp_path):
    assert read(make(tmp_path, folders, suffix=suffix)) == EXPECTED


def test_a_damaged_table_does_not_make_the_folders_classes(tmp_path):
    file = make(tmp_path, "aaabbb", suffix="jsonl") / "metadata.jsonl"
    file.write_text(file.read_text()[:-9])
    with pytest.raises(McbmError, match=r"metadata\.jsonl cannot be read.*--columns\.label"):
        read(tmp_path)
    assert {label for _, label in read(tmp_path, label="")} == {"a", "b"}


def test_each_split_has_its_own_table(tmp_path):
    make(tmp_path / "train", "aaabbb"), make(tmp_path / "test", "......")
    splits = [example.split for example in read_layout(tmp_path, Columns()).examples]
    assert splits == ["test"] * 6 + ["train"] * 6


@pytest.mark.parametrize("labels", [[""] * 6, "010101"])
def test_class_folders_take_their_groups_from_it(labels, tmp_path):
    assert read(make(tmp_path, LABELS, labels)) == EXPECTED


@pytest.mark.parametrize("labels", [[*LABELS[:5], "cat"], "010100"])
def test_if_folders_and_table_disagree_the_user_chooses(labels, tmp_path):
    with pytest.raises(McbmError, match=r"disagree .* 1 photos, such as p5\.png.*--columns\.label"):
        read(make(tmp_path, LABELS, labels))
    assert read(tmp_path, label="") == EXPECTED
    assert read(tmp_path, label="label")[-1] == ("p2", labels[-1])


@pytest.mark.parametrize("name", ["patientid", "PatientID", "subject_id", "slide_id", "Patient-ID"])
def test_a_group_column_is_found_in_every_layout(name, tmp_path):
    root = make(tmp_path / "set", "......", group=name)
    cells = {"image": sorted(map(str, root.glob("*.png"))), "label": LABELS}
    rows = datasets.Dataset.from_dict(cells | {name: [group for group, _ in EXPECTED]})
    rows = rows.cast_column("image", datasets.Image())
    rows.to_parquet(tmp_path / "train.parquet")
    for source in (root, root / "metadata.csv", rows, tmp_path / "train.parquet"):
        assert read(source) == EXPECTED


@pytest.mark.parametrize(
    ("text", "cause"),
    [("a/p0.png 0\na/p1.png 1", "only spaces between"), ("a/p0.png,0", "no header row")],
)
def test_a_list_without_a_header_is_refused_with_the_cause(text, cause, tmp_path):
    write(tmp_path / "train.txt", text)
    with pytest.raises(McbmError, match=f"{cause}.*image,label"):
        read(tmp_path / "train.txt")
