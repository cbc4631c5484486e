"""Tables of attributes as experts keep them."""

import pytest

from mcbm import McbmError, progress
from mcbm.data.attributes import attribute_key, read_attributes


def read(tmp_path, *cells, name="x"):
    """Return each attribute's label for each of the cells, which are repeated down one column."""
    lines = [f"image;{name}", *(f"{n}.png;{cell}" for n, cell in enumerate(cells * 5))]
    (tmp_path / "t.csv").write_text("\n".join(lines))
    found = {}
    with progress.collect_warnings() as warnings:
        for photo, attribute, present in read_attributes(tmp_path / "t.csv", ["cat", "dog"]):
            found.setdefault(attribute, [None] * len(cells))[int(photo[:-4]) % len(cells)] = present
    return found or warnings[0]


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (("Yes", "n", "", "TRUE", "0,0", "N/A"), {"x": [1, 0, None, 1, 0, None]}),
        (
            ("Round.", "ｒｏｕｎｄ ", "oval", "#N/A"),
            {"x: oval": [0, 0, 1, None], "x: round": [1, 1, 0, None]},
        ),
        (("0", "1", "1.0E+00", "2.0"), {"x: 1 or more": [0, 1, 1, 1], "x: 2": [0, 0, 0, 1]}),
        (("severe", "none", "Mild"), {"x: mild or more": [1, 0, 1], "x: severe": [1, 0, 0]}),
        (
            ("yes", "no", "partly"),
            {"x: yes": [1, 0, 0], "x: no": [0, 1, 0], "x: partly": [0, 0, 1]},
        ),
        (("1", "0", "-1"), {"x": [1, 0, None]}),
    ],
)
def test_a_column_becomes_yes_or_no_attributes(cells, expected, tmp_path):
    assert read(tmp_path, *cells) == expected


@pytest.mark.parametrize(
    ("cells", "reason"),
    [
        (("Cat", "dog"), "the classes"),
        (("train", "test"), "the split"),
        (("fine",), "one value only"),
        (("",), "empty"),
        (("1,5", "7,25", "30"), "measurements"),
        (tuple("abcdefghijklm"), "too many different values"),
    ],
)
def test_any_other_column_is_named_as_skipped(cells, reason, tmp_path):
    assert f"skipped: x ({reason})" in read(tmp_path, *cells)


def test_a_slip_among_yes_and_no_names_its_line(tmp_path):
    (tmp_path / "t.csv").write_text("image,x\na.png,yes\nb.png,no\nc.png,yse\nd.png,no")
    with pytest.raises(McbmError, match="line 4: 'yse'"):
        list(read_attributes(tmp_path / "t.csv", []))


def test_names_of_one_attribute_match():
    assert attribute_key("Black wings, 2") == attribute_key("has_wing_color::black")
    assert attribute_key("cytoplasm vacuole: yes") == attribute_key("cytoplasm_vacuole")
    assert attribute_key("grade: +") != attribute_key("grade: ++")
    assert attribute_key("black wings") != attribute_key("black back")


def test_a_row_without_its_concept_names_its_line(tmp_path):
    (tmp_path / "t.csv").write_text("image,concept,present\na.png,dots,yes\nb.png,,no")
    with pytest.raises(McbmError, match="line 3: no concept"):
        list(read_attributes(tmp_path / "t.csv", []))
