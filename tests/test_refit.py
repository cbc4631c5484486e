"""A later fit: edits stay with their concepts, and the run keeps its settings and its data."""

import csv
import json
import shutil
from dataclasses import replace
from random import Random

import numpy as np
import pytest
import torch
from PIL import Image

import mcbm
from mcbm.editing.behaviour import Behaviour, likeness, pair_up
from mcbm.editing.edits import NameRegion
from mcbm.model.concept import Evidence
from mcbm.store.run import Folder
from mcbm.workflows.saved import read_fitted, read_saved
from tests.support import tiny

OTHER_BACKBONE = {"preprocess": {"size": 48}, "controls": False}


def values(run, photos, name):
    return np.array(
        [prediction.concepts[name] for prediction in mcbm.load(run).predict(photos / "test")]
    )


def of_colour(run, colour):
    return [name for name in mcbm.load(run).concepts if name.startswith(colour)]


def behaviour(ids, chances, first=0):
    return Behaviour(ids, torch.arange(first, first + len(chances)), chances)


def test_likeness_is_the_correlation_on_shared_photos_and_noise_has_no_match():
    torch.manual_seed(0)
    old = torch.rand(300, 40)
    new = torch.cat([old[100:], torch.rand(50, 40)]).flip(1)
    new[:, :20] += 0.1 * torch.randn(250, 20)
    new[:, 20:] = torch.rand(250, 20)
    names = [str(k) for k in range(40)]
    alike = likeness(behaviour(names, old), behaviour(names, new, first=100))
    assert pair_up(alike) == {k: 39 - k for k in range(20)}
    assert alike[39, 0] == pytest.approx(np.corrcoef(old[100:, 39], new[:200, 0])[0, 1], abs=1e-6)
    few = (behaviour([f"{side}{k}" for k in names], torch.rand(12, 40)) for side in "ab")
    assert not likeness(*few).any()


@pytest.mark.parametrize("grounding", ["off", pytest.param("on", marks=pytest.mark.slow)])
def test_touched_concepts_keep_their_detectors_when_photos_and_a_class_are_added(
    grounding, own_photos, by_default, tmp_path, cli
):
    for split in ("train", "test"):
        shutil.move(own_photos / split / "delta", tmp_path / split)
    out, settings = tmp_path / "run", by_default | {"grounding": grounding, "controls": False}
    *names, dropped = mcbm.fit(own_photos, out=out, **settings).concepts[:4]
    with (run := mcbm.Run(out)).batch():
        run.rename(names[0], "mine"), run.rule(names[1], "alfa", "never"), run.drop(dropped)
    for split in ("train", "test"):
        shutil.move(tmp_path / split, own_photos / split / "delta")
    before = {name: values(out, own_photos, name) for name in ("mine", names[1])}
    ids = {concept["name"]: concept["id"] for concept in run.concepts()}
    status, printed, _ = cli("fit", own_photos, out=out, seed=1)
    now = {concept["name"]: concept for concept in run.concepts()}
    assert status == 0 and dropped not in now and now[names[1]]["rules"] == {"alfa": "never"}
    for name, expected in before.items():
        assert np.array_equal(values(out, own_photos, name).argsort(), expected.argsort())
        assert now[name]["id"] == ids[name]
    assert "Concepts kept" in printed and "Edits set aside: none" in printed
    assert printed.split("delta")[-1].split()[0] == "n/a"


@pytest.mark.slow
def test_with_another_backbone_an_edit_goes_by_behaviour_and_never_by_name(
    grounded_run, pair_photos, by_default, tmp_path
):
    """The table calls green what was red, and has nothing like blue, but has its name."""
    run, photos = grounded_run, pair_photos
    meant = {"green paint": "red", "red paint": "green", "blue paint": "yellow"}
    rows = [[p, *(colour in p.name for colour in meant.values())] for p in photos.rglob("*.png")]
    with (table := tmp_path / "table.csv").open("w", newline="") as file:
        csv.writer(file).writerows([["image", *meant], *rows])
    with (opened := mcbm.Run(run)).batch():
        opened.rename("red paint", "ruddy"), opened.rename("blue paint", "azure")
    before = values(run, photos, "ruddy")
    other = {"backbone": tiny.network(), "annotator": f"table:{table}", "lean": None}
    model = mcbm.fit(photos, out=run, **by_default | OTHER_BACKBONE | other)
    assert sorted(model.concepts) == ["blue paint", "red paint", "ruddy"]
    after = [prediction.concepts["ruddy"] for prediction in model.predict(photos / "test")]
    assert np.corrcoef(after, before)[0, 1] > 0.75
    assert model.metrics["changes"]["set_aside"] == ["rename 'blue paint' as 'azure'"]
    assert {"ruddy", "azure"} < set(mcbm.fit(photos, out=run, **by_default).concepts)


def test_what_was_dropped_stays_dropped_under_another_name(run, photos, quick, tmp_path):
    mcbm.Run(run).drop(*of_colour(run, "red"))
    rows = [
        f"{p},{p.parent.name == 'alfa'},{p.parent.name == 'bravo'}" for p in photos.rglob("*.png")
    ]
    (tmp_path / "table.csv").write_text("\n".join(["image,ruddy,verdant", *rows]))
    table = {"annotator": f"table:{tmp_path / 'table.csv'}"}
    assert mcbm.fit(photos, out=run, **quick | table).concepts == ["verdant"]


@pytest.mark.slow
def test_keep_holds_after_a_fit_that_finds_more(grounded_run, pair_photos, cli):
    names = ["red paint", "blue paint"]
    assert cli("concepts", "keep", grounded_run, *names)[0] == 0
    model = mcbm.fit(pair_photos, out=grounded_run, seed=2, controls=False)
    assert sorted(model.concepts) == sorted(names) == sorted(model.metrics["changes"]["kept"])


def test_a_name_that_follows_its_region_loses_the_old_names_evidence(grounded):
    draft = read_fitted(Folder(grounded), read_saved(Folder(grounded))).draft
    concept = replace(draft.concepts[0], region=0, look="red", admitted=True)
    draft = replace(draft, concepts=[replace(concept, evidence=Evidence(0.9, 0.5, False))])
    (after,) = NameRegion.of(draft.regions, 1, "wing").apply(draft, None).concepts
    assert draft.concepts[0].named and (after.name, after.named, after.evidence) == (
        "red wing",
        False,
        None,
    )


@pytest.mark.slow
def test_relabelled_photos_reach_the_concepts_and_the_next_fit(grounded_run, pair_photos):
    """Two classes swap their labels, so each needs names that it could not cite before."""
    run, swap = mcbm.Run(grounded_run), {"alfa": "bravo", "bravo": "alfa"}
    run.keep(*(concept["name"] for concept in run.concepts() if concept["named"]))
    before = run.evaluate()
    change = run.relabel(
        {p: new for old, new in swap.items() for p in pair_photos.glob(f"*/{old}/*")}
    )
    assert change["after"]["accuracy"] > before["accuracy"] - 0.05
    assert change["after"]["black_box"]["accuracy"] < 0.5
    again = mcbm.fit(pair_photos, out=grounded_run, controls=False).metrics
    assert again["black_box"]["accuracy"] == before["black_box"]["accuracy"]
    assert run.undo()["after"]["accuracy"] > before["accuracy"] - 0.05


def test_a_bare_fit_keeps_the_settings_and_the_backbone(photos, quick, tmp_path, cli):
    backbone, out = shutil.copytree(quick["backbone"], tmp_path / "backbone"), tmp_path / "run"
    first = mcbm.fit(photos, out=out, **quick | {"backbone": backbone, "ncc": 3}).metrics
    shutil.rmtree(backbone)
    status, printed, _ = cli("fit", photos, "--json", out=out)
    again = json.loads(printed)
    assert status == 0 and {name: again[name] for name in first} == first
    assert cli("fit", photos, out=out, ncc=2, sae={"width": "none"})[0] == 0
    settings = json.loads((out / "run.json").read_text())["settings"]
    assert (settings["ncc"], settings["backbone"]) == (2, str(backbone))
    assert settings["sae"]["width"] is None and settings["sae"]["epochs"] == quick["sae"]["epochs"]


def test_a_bare_fit_runs_no_code_and_sends_no_photo_on_a_files_word(
    own_photos, quick, server, tmp_path, cli
):
    factory = quick | {"backbone": "tests.support.tiny:network", "preprocess": {"size": 32}}
    mcbm.fit(own_photos, out=tmp_path / "a", **factory)
    assert "never run unasked" in cli("fit", own_photos, out=tmp_path / "a")[2]
    assert cli("fit", own_photos, out=tmp_path / "a", code=factory["backbone"])[0] == 0

    remote = {"annotator": "openai:model", "base_url": server.url}
    mcbm.fit(own_photos, out=tmp_path / "b", **quick | remote)
    server.calls.clear()
    assert cli("fit", own_photos, out=tmp_path / "b")[0] == 0
    tiny.picture("red", Random(71)).save(own_photos / "train" / "alfa" / "new.png")
    assert "nothing was sent" in cli("fit", own_photos, out=tmp_path / "b")[2] and not server.calls
    assert cli("fit", own_photos, out=tmp_path / "b", **remote)[0] == 0 and server.calls


def test_photos_given_in_memory_outlast_the_cache_and_a_move(photos, quick, tmp_path, empty_cache):
    data = [(Image.open(path).copy(), path.parent.name) for path in sorted(photos.rglob("*.png"))]
    mcbm.fit(data, out=tmp_path / "run", **quick, controls=False)
    shutil.rmtree(empty_cache), shutil.rmtree(tmp_path / "run" / "stages")
    run = mcbm.Run(shutil.move(tmp_path / "run", tmp_path / "moved"))
    assert all(path.is_file() for path in run.ask("warm"))
    assert not any(
        "moved" in warning for warning in run.drop(run.concepts()[0]["name"])["after"]["warnings"]
    )
