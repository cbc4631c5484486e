"""Label tables, vocabularies and TOML files as people save them."""

import csv
import io
import zipfile

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from mcbm import McbmError
from mcbm.config import Columns, Settings
from mcbm.data import tables
from mcbm.data.layouts import read_layout
from mcbm.options import resolve
from mcbm.words.vocabulary import load_vocabulary

ROWS = [
    ["image", "label", "split"],
    ["a/1.jpg", "NA", "train"],
    ["b/1.jpg", "007", "train"],
    ["b/2.jpg", "Crème, fraîche", "test"],
    ["b/3.jpg", "Crème, fraîche", "val"],
]


def text(rows=ROWS, **dialect):
    buffer = io.StringIO()
    csv.writer(buffer, **{"lineterminator": "\n"} | dialect).writerows(rows)
    return buffer.getvalue()


@pytest.fixture
def read(tmp_path):
    for name, *_ in ROWS[1:]:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()

    def call(content=None, name="labels.csv", **columns):
        if content is not None:
            (tmp_path / name).write_bytes(
                content if isinstance(content, bytes) else content.encode()
            )
        entries = read_layout(tmp_path / name, Columns(**columns)).examples
        return [[e.path.relative_to(tmp_path).as_posix(), e.label, e.split] for e in entries]

    return call


VARIANTS = {
    "clean": text(),
    "padded with NUL": text().replace("007", "007\0\0"),
    "terminal colours": text().replace("007", "\x1b[32m007\x1b[0m"),
    "full stop": text().replace("val\n", "Val.\n"),
    "bom": text().encode("utf-8-sig"),
    "utf-16 tabs": text(delimiter="\t").encode("utf-16"),
    "crlf": text(lineterminator="\r\n"),
    "semicolons": text(delimiter=";"),
    "title": "My labels, 2026\n\n" + text(delimiter=";"),
    "padded title": "Photos,,\n,,\n" + text(),
    "empty rows": text().replace("\n", "\n,,\n\n"),
    "case and spaces": text(
        [[" Image ", "LABEL", "Split"], *([f" {a}", f"{b} ", c.upper()] for a, b, c in ROWS[1:])]
    ),
    "backslashes": text().replace("/", "\\"),
    "another machine": text().replace("\na/", "\nC:\\photos\\a\\").replace("\nb/", "\n/mnt/x/b/"),
    "no extensions": text().replace(".jpg", ""),
    "upper-case files": text().replace(".jpg", ".JPG"),
    "repeated row": text([*ROWS, ROWS[1]]),
    "one-hot": text(
        [["image", "NA", "007", "Crème, fraîche", "split", "age"]]
        + [
            [a, *(f"{int(b == c)},0" for c in ("NA", "007", "Crème, fraîche")), s, 40]
            for a, b, s in ROWS[1:]
        ],
        delimiter=";",
    ),
}


@pytest.mark.parametrize("name", VARIANTS)
def test_text_tables(name, read):
    assert read(VARIANTS[name]) == ROWS[1:]


def test_excel_and_parquet(read, tmp_path):
    book = openpyxl.Workbook()
    book.active.append(["About this file"])
    sheet = book.create_sheet()
    for row in [["Labels"], [], *ROWS]:
        sheet.append(row)
    sheet["B5"].value, sheet["B5"].number_format = 7, "000"
    book.save(tmp_path / "labels.xlsx")
    pq.write_table(
        pa.table({name: cells for name, *cells in zip(*ROWS, strict=True)}), tmp_path / "l.parquet"
    )
    assert read(name="labels.xlsx") == read(name="l.parquet") == ROWS[1:]


def test_columns_can_be_named_and_letter_case_kept(read):
    content = text([["Datei", "Art", "Teil"], *ROWS[1:]]).replace("007", "na")
    names = {"image": "datei", "label": "art", "split": "teil"}
    assert [row[1] for row in read(content, **names)[:2]] == ["NA", "NA"]
    assert [row[1] for row in read(content, **names, match_case=True)[:2]] == ["NA", "na"]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (text().replace("a/1.jpg", "1.jpg"), "line 2: 1.jpg could be"),
        (text().replace("007", ""), "line 3: the label is empty"),
        (text().replace("val", "maybe"), "line 5: the split 'maybe'"),
        (text().replace('"', ""), "line 4: more cells"),
        (text([*ROWS, ["a/1.jpg", "x", "train"]]), "another label"),
        (text().replace("split", "class"), "several columns"),
        (text().encode("cp1252"), "not UTF-8"),
        ("image,x,y\na/1.jpg,1,1\n", "2 one-hot columns are set"),
        ("x,y\n1,2\n", "--columns.image"),
        ("image,label\nz.jpg,1\n", "--images"),
    ],
)
def test_what_is_ambiguous_is_named(content, cause, read):
    with pytest.raises(McbmError, match=cause):
        read(content)


def test_a_missing_photo_is_not_swapped_for_one_of_the_same_name(read):
    assert read(text().replace("b/2.jpg", "a/2.jpg"))[2][0] == "a/2.jpg"


def test_tables_past_the_limits_are_refused_unread(read, tmp_path, monkeypatch):
    with (tmp_path / "large.csv").open("wb") as file:
        file.truncate(2**30)
    with pytest.raises(McbmError, match="limit of 512 MB"):
        read(name="large.csv")
    with zipfile.ZipFile(tmp_path / "packed.xlsx", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("sheet.xml", bytes(2**21))
    monkeypatch.setattr(tables, "MAX_TEXT_BYTES", 2**20)
    with pytest.raises(McbmError, match="unpacks to over"):
        read(name="packed.xlsx")
    monkeypatch.setattr(tables, "MAX_CELLS", 10)
    with pytest.raises(McbmError, match="10 cells"):
        read(text())


def test_written_cells_are_no_formulas_and_read_back(tmp_path):
    with (tmp_path / "out.csv").open("w", newline="") as file:
        for row in (["image", "x", "y"], ["=1+1", "@a", -1.5]):
            tables.write_row(file, row)
    assert "'=1+1,'@a,-1.5" in (tmp_path / "out.csv").read_text()
    assert tables.read_table(tmp_path / "out.csv").rows == {2: ["=1+1", "@a", "-1.5"]}


def test_a_plain_vocabulary(tmp_path):
    content = '# mine\r\n\r\n  red  wings \r\nRed Wings\r\n"long, thin {bill}";;\r\n'
    (tmp_path / "words.txt").write_bytes(content.encode("utf-8-sig"))
    phrases = load_vocabulary("birds", tmp_path / "words.txt").phrases
    assert sorted(phrase.text for phrase in phrases) == ["long, thin {bill}", "red wings"]


def test_a_toml_vocabulary_and_the_built_in_ones(tmp_path):
    (file := tmp_path / "words.toml").write_text('[[group]]\nwords = ["a", "b"]\nthings = ["x"]')
    assert [(p.text, p.siblings) for p in load_vocabulary(None, file).phrases] == [
        ("a x", ("a", "b")),
        ("b x", ("a", "b")),
    ]
    file.write_text('[[group]]\nword = ["a"]')
    with pytest.raises(McbmError, match="Did you mean 'words'"):
        load_vocabulary(None, file)
    subjects = {
        "Bird species": "a bird",
        "dog breeds": "an animal",
        "flowers": "a plant",
        "skin lesions": "a skin lesion",
        "cars": "cars",
    }
    assert {domain: load_vocabulary(domain).subject for domain in subjects} == subjects


def test_keywords_outrank_the_file_and_the_file_the_preset(tmp_path):
    content = 'NCC = 7\r\nskip-unreadable = true\r\npreset = "paper-cub"\r\n'
    content += "[sae]\r\nwidth = 64\r\nepochs = 9\r\n"
    (tmp_path / "c.toml").write_bytes(content.encode("utf-8-sig"))
    resolved = resolve(Settings, {"sae": {"epochs": 3}}, tmp_path / "c.toml")
    assert (resolved.ncc, resolved.skip_unreadable, resolved.backbone) == (
        7,
        True,
        "pytorchcv:resnet18_cub",
    )
    assert (
        resolved.sae.width,
        resolved.sae.epochs,
        resolved.sae.penalty,
        resolved.sae.normalise,
    ) == (
        64,
        3,
        2e-3,
        False,
    )


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("[sae]\nwidht = 3", "'sae.widht'. Did you mean 'sae.width'"),
        ("penalty = 3", "Did you mean 'sae.penalty'"),
        ("ncc = -1", "ncc cannot be -1"),
        ("ncc = nan", "ncc cannot be nan"),
        ("domain = birds", "not valid TOML"),
    ],
)
def test_bad_settings_are_named(content, cause, tmp_path):
    (tmp_path / "c.toml").write_text(content)
    with pytest.raises(McbmError, match=cause):
        resolve(Settings, {}, tmp_path / "c.toml")


def test_one_hot_columns_as_numpy_writes_them(read):
    rows = [["image", "x", "y"], ["a/1.jpg", f"{0:.18e}", f"{1:.18e}"]]
    assert read(text(rows)) == [["a/1.jpg", "y", None]]
