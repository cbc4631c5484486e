"""The mathematics of inspection, against independent oracles."""

from pathlib import Path

import numpy as np
import pytest
import torch
from scipy.stats import fisher_exact
from sklearn.linear_model import Ridge

from mcbm import progress
from mcbm.concepts.mark import Spot
from mcbm.data.dataset import Dataset
from mcbm.data.photos import Photos
from mcbm.inspection import metadata, patches
from mcbm.inspection.labels import doubtful_labels, left_out_scores
from mcbm.inspection.marks import find_marks
from mcbm.inspection.slices import Condition, Term, failing_slices
from mcbm.runtime.errors import McbmError


@pytest.mark.parametrize("seed", range(3))
def test_left_out_scores_equal_refitting_without_the_photo(seed):
    torch.manual_seed(seed)
    x, y, rows = torch.randn(40, 7) + 3, torch.arange(40) % 3, torch.arange(4, 40)
    scores = left_out_scores(x[rows], y[rows], 0.3)
    strength = 0.3 * float((x[rows] - x[rows].mean(0)).square().sum() / 7)
    for k, row in enumerate(rows.tolist()):
        rest = rows[rows != row]
        fitted = Ridge(strength).fit(x[rest], torch.eye(3)[y[rest]])
        assert scores[k].numpy() == pytest.approx(fitted.predict(x[row, None])[0], abs=1e-4)


@pytest.mark.parametrize("at_once", [400, 150])
def test_swapped_labels_come_first_with_their_true_class(at_once, monkeypatch):
    monkeypatch.setattr("mcbm.inspection.labels._AT_ONCE", at_once)
    torch.manual_seed(0)
    truth = torch.arange(400) % 5
    x, labels = torch.randn(5, 30)[truth] + torch.randn(400, 30), truth.clone()
    labels[:20] = (labels[:20] + 2) % 5
    first = doubtful_labels(x, labels, torch.arange(400))[:20]
    assert sum(doubt.row < 20 and doubt.suggested == truth[doubt.row] for doubt in first) >= 19


def conditions(flags):
    return [Condition(Term(f"c{k}", f"c{k}"), flag) for k, flag in enumerate(flags)]


def test_a_failing_pair_is_found_with_fishers_p_value():
    torch.manual_seed(0)
    flags = torch.rand(12, 900) < 0.4
    inside = flags[2] & flags[7]
    right = torch.rand(900) < torch.where(inside, 0.45, 0.92)
    (failing,) = failing_slices(conditions(flags), right)
    table = [[int((part & side).sum()) for side in (right, ~right)] for part in (inside, ~inside)]
    assert (failing.description, failing.count) == ("c2 and c7", inside.sum())
    assert failing.p_value == pytest.approx(2 * 66 * fisher_exact(table, "less").pvalue, 1e-6, 0)
    half = 1.96 * (failing.accuracy * (1 - failing.accuracy) / failing.count) ** 0.5
    assert failing.interval == pytest.approx(
        [failing.accuracy - half, failing.accuracy + half], abs=0.01
    )


def test_where_mistakes_are_random_at_most_one_set_in_twenty_gets_a_slice():
    torch.manual_seed(0)
    trials = (
        failing_slices(conditions(torch.rand(40, 300) < 0.3), torch.rand(300) < 0.8)
        for _ in range(200)
    )
    assert sum(map(bool, trials)) <= 10


@pytest.mark.parametrize("fixed", [True, False])
def test_a_pattern_is_grown_to_its_whole_extent(fixed):
    torch.manual_seed(0)
    marked, others, bar = (
        torch.randn(20, 10, 10, 64),
        torch.randn(30, 10, 10, 64),
        torch.randn(5, 64),
    )
    wanted = torch.zeros(20, 10, 10, dtype=torch.bool)
    for k in range(16):
        y, x = (7, 2) if fixed else (k % 10, k % 6)
        marked[k, y, x : x + 5], wanted[k, y, x : x + 5] = bar + 0.3 * torch.randn(5, 64), True
    first = find_marks(*(torch.nn.functional.normalize(t, dim=3) for t in (marked, others)), 3)[0]
    assert sorted(first.photos.tolist()) == list(range(16)) and first.fixed == fixed
    assert torch.equal(first.masks, wanted[first.photos])


def test_a_place_stays_on_the_same_pixels_in_another_crop():
    mask = torch.zeros(4, 4, dtype=torch.bool)
    mask[1, 2:] = True
    place = Spot.of("", (0.25, 0.0, 0.75, 1.0), mask)
    assert place.box == (0.5, 0.25, 0.75, 0.5)
    assert patches.box_of(place.mask((0, 0, 1, 1), (40, 80))) == place.box


def test_covering_leaves_nothing_of_a_mark_and_pasting_moves_all_of_it():
    plain, mask = torch.full((64, 64, 3), 90, dtype=torch.uint8), torch.zeros(64, 64).bool()
    marked, mask[:20, 30:50] = plain.clone(), True
    marked[mask] = 255
    assert torch.equal(patches.cover(marked, mask), plain)
    assert torch.equal(patches.paste(plain, marked, mask), marked)


def table_of(tmp_path, text, count=12):
    paths = [f"/photos/{'ab'[k % 2]}/{k}.jpg" for k in range(count)]
    (tmp_path / "facts.csv").write_text(text)
    data = Dataset(Photos(paths, paths), torch.arange(count) % 2, ["a", "b"], count, 0)
    with progress.collect_warnings() as heard:
        return metadata.read_metadata(Path(tmp_path / "facts.csv"), data), heard


@pytest.mark.parametrize("form", ["{}", "{:.2E}", "{}.0"])
def test_numbers_in_metadata_are_read_however_they_are_spelled(tmp_path, form):
    rows = (f"{k}.jpg,{form.format(30 + k)}" for k in range(12))
    assert table_of(tmp_path, "\n".join(["image,age", *rows]))[0]["age"][-1] == "above 38"


def test_a_word_among_numbers_is_named(tmp_path):
    rows = (f"{k}.jpg,{30 + k if k else 'about 30'}" for k in range(12))
    columns, heard = table_of(tmp_path, "\n".join(["image,age", *rows]))
    assert not columns and "age (numbers, but also 'about 30')" in heard[0]


def test_metadata_is_grouped_and_skipped_columns_are_named(tmp_path):
    rows = [
        f"{k}.jpg;{['Oslo', 'oslo ', 'Bern', 'NA'][k % 4]};{k},5;{'ab'[k % 2]};x" for k in range(12)
    ]
    columns, heard = table_of(tmp_path, "\n".join(["File;site;age;label;ward", *rows]))
    assert columns["site"][:4] == ["Oslo", "Oslo", "Bern", None]
    assert columns["age"][2:4] == ["up to 2.5", "above 2.5 and up to 5.5"]
    assert "label (the classes themselves), ward (always the same)" in heard[0]


@pytest.mark.parametrize(
    ("rows", "message"), [("x.jpg,A", "No row"), ("1.jpg,A\n1.jpg,B", "3.* other values")]
)
def test_metadata_that_cannot_be_used_says_why(tmp_path, rows, message):
    with pytest.raises(McbmError, match=message):
        table_of(tmp_path, f"image,site\n{rows}")


def test_only_a_column_that_tells_the_class_is_warned_of():
    random, labels = np.random.default_rng(0), torch.arange(500) % 5
    columns = {
        "chance": random.choice(list("abcdefgh"), 500).tolist(),
        "site": ["a" if label == 0 else "b" for label in labels],
    }
    with progress.collect_warnings() as heard:
        metadata.warn_if_predictive(columns, labels)
    assert len(heard) == 1 and "'site'" in heard[0] and "40% balanced" in heard[0]
