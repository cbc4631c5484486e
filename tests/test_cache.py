"""The cache's size, and fits that spend nothing on words."""

import json
import os

import pytest
import torch

import mcbm
from mcbm import McbmError
from mcbm.annotators import registry
from mcbm.store import upkeep
from mcbm.store.cache import VectorCache
from mcbm.store.files import cache_folder


def fill(*names):
    """Each shard has 0.4 MB, and is older than the next."""
    cache = VectorCache("encoder", "features")
    for age, name in enumerate(names):
        before = set(cache.folder.iterdir())
        cache.add([name], torch.ones(1, 100_000))
        for file in set(cache.folder.glob("*.safetensors")) - before:
            os.utime(file, (age, age))
    return cache


def held(cache, names):
    return [name for name in names if not cache.read([name], torch.empty(1, 100_000))]


def test_what_was_used_longest_ago_goes(empty_cache, monkeypatch):
    cache = fill(*"abcd")
    monkeypatch.setenv("MCBM_CACHE_GB", "0.001")
    held(cache, "a")
    with upkeep.using_cache():
        pass
    assert held(cache, "abcd") == ["a", "d"]


def test_clearing_spares_a_running_fit_and_files_that_are_not_its_own(empty_cache, cli):
    cache, others = fill(*"abc"), [cache_folder("audits") / "paid", cache_folder() / "notes.txt"]
    for file in others:
        file.write_text("kept")
    assert json.loads(cli("cache", "--json")[1])["bytes"]["features"] == pytest.approx(1.2e6, 0.01)
    with upkeep.using_cache():
        held(cache, "b")
        cli("cache", "--clear")
        assert held(cache, "abc") == ["b"]
    assert "Total" in cli("cache", "--clear")[1] and not any(upkeep.contents()["bytes"].values())
    assert all(file.exists() for file in others)


def test_a_fit_without_words_loads_no_annotator_and_outlasts_its_cache(
    photos, by_default, empty_cache, monkeypatch, tmp_path
):
    monkeypatch.setattr(registry, "Clip", None)
    settings = {name: value for name, value in by_default.items() if name != "vocabulary"}
    metrics = mcbm.fit(photos, out=tmp_path / "run", words=False, **settings).metrics
    assert metrics["named_share"] == 0 and metrics["accuracy"] > 0.9
    upkeep.shrink(0)
    run = mcbm.Run(tmp_path / "run")
    assert run.drop(run.concepts()[-1]["name"])["after"]["accuracy"] > 0.7
    with pytest.raises(McbmError, match=r"--no-words .* pass --words"):
        mcbm.fit(photos, out=tmp_path / "run", grounding="off")
