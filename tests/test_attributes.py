"""Tables of attributes as experts keep them."""

import pytest

from mcbm import McbmError, progress
from mcbm.data.attributes import attribute_key, read_attributes
from mcbm.data.tables import numbers


def read(tmp_path, *cells, name="x"):
    """Return each attribute's label for each of the cells, which are repeated down one column."""
    lines = [f"image;{name}", *(f"{n}.png;{cell}" for n, cell in enumerate(cells * 5))]
    (tmp_path / "t.csv").write_text("\n".join(lines))
    weights = {}
    with progress.collect_warnings() as warnings:
        for photo, attribute, present in read_attributes(tmp_path / "t.csv", ["cat", "dog"]):
            weights.setdefault(attribute, [None] * len(cells))[int(photo[:-4]) % len(cells)] = (
                present
            )
    return weights or warnings[0]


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
        (("1", "-1", "", "−1.0", "+1"), {"x": [1, 0, None, 0, 1]}),
        (("x", "", "X", "?", "✓"), {"x": [1, 0, 1, None, 1]}),
        (("+", "-", "", "–"), {"x": [1, 0, None, 0]}),
        (("++", "-", "+"), {"x: + or more": [1, 0, 1], "x: ++": [1, 0, 0]}),
        (("yes", "no", "-", "#DIV/0!", "#VALUE!"), {"x": [1, 0, None, None, None]}),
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
        (("1,000", "2", "3", "#DIV/0!"), "measurements"),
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


@pytest.mark.parametrize(
    ("cells", "said"),
    [("1 -1", "-1 is absent"), ("x ", "a blank is absent"), ("1 0 -1", "-1 is unknown")],
)
def test_a_column_that_could_mean_either_gets_a_message(cells, said, tmp_path):
    rows = (f"{n}.png,{cell}" for n, cell in enumerate(cells.split(" ")))
    (tmp_path / "t.csv").write_text("\n".join(["image,spots", *rows]))
    with progress.collect_warnings() as warnings:
        list(read_attributes(tmp_path / "t.csv", []))
    assert said in warnings[0] and warnings[0].endswith(": spots.")


def test_a_column_that_only_repeats_the_class_is_left_out(tmp_path):
    rows = (f"{n},{3 + n % 3},{'KLM'[n % 3]},{n % 2},{int(n % 3 > 0)}" for n in range(30))
    (tmp_path / "t.csv").write_text("\n".join(["image,code,kind,spots,of two", *rows]))
    with progress.collect_warnings() as warnings:
        cells = list(read_attributes(tmp_path / "t.csv", [*"abc"], lambda name: int(name) % 3))
    assert {name for _, name, _ in cells} == {"spots", "of two"}
    assert "code (the classes), kind (the classes)" in warnings[0]


@pytest.mark.parametrize(
    ("cells", "values"),
    [
        (("980", "1,910", "12,000,000", "#DIV/0!"), [980, 1910, 12e6]),
        (("0,5", "1,910", "1.200,5"), [0.5, 1.91, 1200.5]),
        (("0,125", "1,910"), [0.125, 1.91]),
        (("1.910", "−2", "1 000", "3e2", ""), [1.91, -2, 1000, 300]),
    ],
)
def test_a_column_says_what_its_commas_mean(cells, values):
    assert sorted(numbers(cells).values()) == sorted(values)
