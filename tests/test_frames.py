"""Data frames are read as the same table in a file."""

import pandas as pd
import polars as pl
import pytest
from PIL import Image

import mcbm
from mcbm.config import Columns
from mcbm.data.layouts import read_layout


def columns_of(photos):
    paths = sorted(photos.glob("*/*/*.png"))
    return {
        "image": [str(path.relative_to(photos)) for path in paths],
        "label": [path.parent.name for path in paths],
        "split": [path.parts[-3] for path in paths],
        "ruddy": [
            None if k % 7 == 0 else path.parent.name == "alfa" for k, path in enumerate(paths)
        ],
    }


FRAMES = {
    "pandas": pd.DataFrame,
    "pandas, indexed": lambda columns: pd.DataFrame(columns).convert_dtypes().set_index("image"),
    "polars": pl.DataFrame,
    "polars, lazy": pl.LazyFrame,
}


@pytest.mark.parametrize("kind", FRAMES)
def test_a_frame_lists_what_its_file_would(kind, photos, tmp_path, monkeypatch):
    pd.DataFrame(columns := columns_of(photos)).to_csv(tmp_path / "a.csv", index=False)
    monkeypatch.chdir(photos)
    got, expected = (
        read_layout(FRAMES[kind](columns), Columns()),
        read_layout(tmp_path / "a.csv", Columns(), photos),
    )
    assert got == expected and [e.columns for e in got.examples] == [
        e.columns for e in expected.examples
    ]


def test_a_frame_is_taken_wherever_a_table_is(photos, quick, tmp_path):
    frame = pl.DataFrame(columns_of(photos))
    people = frame.select("image", "ruddy")
    model = mcbm.fit(frame, out=tmp_path / "run", **quick | {"annotator": people}, images=photos)
    run = mcbm.Run(tmp_path / "run")
    assert model.concepts == ["ruddy"] == [c["attribute"] for c in run.check(people)["concepts"]]
    found = run.evaluate(frame.to_pandas(), images=photos, metadata=people)
    assert found["accuracy"] == model.metrics["accuracy"] and {*found["groups"]["ruddy"]} == {
        "True",
        "False",
    }
    pictures = pd.DataFrame({"image": [Image.new("RGB", (9, 9))] * 2, "label": ["a", "b"]})
    assert [example.label for example in read_layout(pictures, Columns()).examples] == ["a", "b"]


def test_several_labels_a_photo_are_refused_with_a_cure_that_works(photos):
    paths = [str(path) for path in sorted(photos.rglob("*.png"))[:4]]
    frame = pd.DataFrame({"image": paths, "crack": [1, 0, 1, 0], "dent": ["x", None, "x", "x"]})
    with pytest.raises(mcbm.McbmError, match=r"--columns\.label crack --normal 0"):
        read_layout(frame, Columns())
    for column, labels in (("crack", "1 0 1 0"), ("dent", "yes no yes yes")):
        assert [
            e.label for e in read_layout(frame, Columns(label=column)).examples
        ] == labels.split()
