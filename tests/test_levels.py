"""The heads of the levels that are not in use, after an edit of a large run."""

import json
import shutil

import pytest
import torch

import mcbm
from mcbm.config import LEVELS
from mcbm.model.heads import HeadFitter
from mcbm.store.run import Folder
from mcbm.workflows.saved import read_saved


@pytest.fixture
def large(monkeypatch):
    monkeypatch.setattr("mcbm.workflows.finish._ALL_LEVELS_UP_TO", 0)


def most_used(run):
    return max(mcbm.Run(run).concepts(), key=lambda concept: len(concept["classes"]))["name"]


def test_a_fit_stores_each_level_as_a_stage(fitted):
    controls = len(mcbm.load(fitted).metrics["controls"])
    assert len(list(fitted.glob("stages/head-*"))) == len(LEVELS) + 1 + controls


def test_an_edit_fits_only_the_head_in_use(run, large, monkeypatch):
    levels, finished = [], HeadFitter._finished
    monkeypatch.setattr(
        HeadFitter, "_finished", lambda *given: levels.append(given[1]) or finished(*given)
    )
    after = mcbm.Run(run).drop(most_used(run))["after"]
    assert levels == [2] and list(after["by_ncc"]) == ["2"] and after["ncc_avg"] is None
    for _ in range(2):
        assert len(mcbm.Run(run).evaluate()["by_ncc"]) == 7
    assert len(levels) == len(set(levels))


@pytest.mark.slow
def test_other_levels_follow_the_edit_on_a_moved_run_without_photos(
    own_photos, photos, quick, tmp_path, large, empty_cache, cli
):
    mcbm.fit(own_photos, out=(run := tmp_path / "run"), **quick, controls=False)
    mcbm.Run(run).rule(name := most_used(run), "alfa", "never")
    mcbm.Run(run).drop(next(c for c in mcbm.load(run).concepts if c != name))
    assert len(list(run.glob("levels-*"))) == 1
    moved = shutil.copytree(run, tmp_path / "moved", ignore=shutil.ignore_patterns("stages"))
    refitted = mcbm.fit(own_photos, out=run, **quick, controls=False).metrics
    assert not list(run.glob("levels-*")) and len(read_saved(Folder(run)).parts.heads) == 7
    shutil.rmtree(own_photos), shutil.rmtree(empty_cache)

    lines = cli("predict", moved, photos / "test", "--json", ncc=10)[1].splitlines()
    right = [row["label"] in row["image"] for row in map(json.loads, lines)]
    model = mcbm.load(moved)
    assert model.metrics["by_ncc"]["10"]["accuracy"] == pytest.approx(sum(right) / len(right))
    assert model.metrics["ncc_avg"] == pytest.approx(refitted["ncc_avg"], abs=0.03)
    assert json.loads(cli("evaluate", moved, "--json")[1])["by_ncc"] == model.metrics["by_ncc"]
    weights = torch.stack([head.weight for head in model._parts.heads])
    assert len(weights) == 7 and not weights[:, model.concepts.index(name), 0].any()
