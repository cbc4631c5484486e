"""Naming rules, the sampling protocol, evidence and editing."""

import json
import shutil
import subprocess
import sys
from collections import Counter

import pytest
import torch

import mcbm
from mcbm import maths
from mcbm.annotators import naming, questions
from mcbm.annotators.respondent import Proposal
from mcbm.concepts.class_names import ClassNames
from mcbm.concepts.labels import Labels
from mcbm.editing import combining
from mcbm.model.layer import Layer
from tests.support import tiny
from tests.support.server import completion


def test_class_names_are_recognised_in_any_form():
    holds = ClassNames(
        ["010.Red_winged_Blackbird", "roses", "daisy", "a", "7", "tench, Tinca tinca", "wax_wing"],
        ["red wings"],
    )
    for name in (
        "red-winged blackbird",
        "Blackbirds",
        "a rose bud",
        "daisies",
        "A",
        "tench fin",
        "wax wings",
    ):
        assert holds(name), name
    for name in ("red wings", "a crest", "rosette", "black bill"):
        assert not holds(name), name


def test_no_class_name_becomes_a_concept(own_photos, quick, tmp_path):
    for split in ("train", "test"):
        (own_photos / split / "alfa").rename(own_photos / split / "Red_Paints")
    concepts = mcbm.fit(own_photos, out=tmp_path / "run", **quick).concepts
    assert "red patch" in concepts and "red paint" not in concepts


def test_latents_share_a_name_only_if_no_other_is_nearly_as_good():
    proposals = {
        0: [Proposal("a", 1), Proposal("b", 0.9)],
        1: [Proposal("a", 1), Proposal("c", 0.2)],
        2: [Proposal("a", 0.9), Proposal("c", 0.2)],
    }
    assert naming._choose(proposals) == {0: "b", 1: "a", 2: "a"}


def test_merging_does_not_chain():
    angles = torch.tensor([0, 0.15, 0.3])
    units = torch.stack([angles.cos(), angles.sin()], 1)
    assert naming.first_alike(units, 0.98) == [0, 0, 2]


@pytest.mark.parametrize(
    ("active", "chosen", "within"),
    [(20_000, 500, 1000), (3000, 500, 500), (490, 475, 475), (12, 12, 12)],
)
def test_active_photos_follow_the_papers_rule(active, chosen, within):
    labels = torch.arange(active) % 10 // 7  # 70% of one class
    rows = questions.choose_active(torch.arange(active), labels, 500, 25, maths.generator(0))
    assert len(rows.unique()) == chosen and rows.max() < within
    if active == 20_000:
        assert Counter(labels[rows].tolist()) == {0: 250, 1: 250}


def test_inactive_photos_are_half_near_and_stratified_and_grids_are_even_mixes():
    random, labels = maths.generator(0), torch.arange(5000) % 10 // 7
    inactive = questions.choose_inactive(torch.arange(100, 5000), labels, 100, random)
    assert len(inactive.unique()) == 100 and 50 <= (inactive < 300).sum() < 60
    assert abs(int(labels[inactive].sum()) - 50) <= 1
    grids = questions.deal(torch.arange(100), inactive, 25, random).view(8, 25) < 100
    assert set(grids.sum(1).tolist()) == {12, 13} and len(grids.unique(dim=0)) == 8


def test_an_unknown_answer_is_not_an_absent():
    labels = Labels.of([(1, torch.tensor([2, 0, 1]), torch.tensor([0.9, torch.nan, 0.1]))], 2)
    assert labels(slice(0, 3)).nan_to_num(-1).tolist() == [[-1, -1], [-1, 0], [-1, 1]]


def test_names_that_the_judge_cannot_see_are_marked_everywhere(
    photos, grounded, quick, server, cli, tmp_path
):
    good = [concept for concept in mcbm.Run(grounded).concepts() if concept["named"]]
    assert {c["evidence"] for c in good} == {"consistency"}
    assert max(c["name_auc"] or 0 for c in good) > 0.9
    server.script = lambda call: completion(json.dumps([False] * call.cells))
    blind = {"judge": "openai:blind", "base_url": server.url}
    model = mcbm.fit(photos, out=tmp_path / "run", **quick, **blind)
    assert all(c["weak"] for c in mcbm.Run(tmp_path / "run").concepts())
    assert any("weak names" in warning for warning in model.metrics["warnings"])
    assert "weak" in cli("concepts", "list", tmp_path / "run")[1]
    assert "(weak name)" in cli("explain", tmp_path / "run", next(photos.glob("test/alfa/*")))[1]


def test_an_edit_prints_only_new_warnings_but_keeps_them_all(run, cli):
    before = mcbm.load(run)
    status, _, printed = cli("concepts", "rename", run, before.concepts[0], "a new name")
    old = set(before.metrics["warnings"]) & set(mcbm.load(run).metrics["warnings"])
    assert status == 0 and old and not any(warning in printed for warning in old)
    status, _, printed = cli("concepts", "drop", run, *before.concepts[1:])
    assert status == 0 and "The target of 2 cannot be reached" in printed


def test_a_rename_changes_no_prediction_and_fits_nothing(run, photos, cli, embedded):
    before, stages = mcbm.load(run), set((run / "stages").iterdir())
    status, out, _ = cli("concepts", "rename", run, before.concepts[0], "</script> $1")
    assert status == 0 and "before" in out and "after" in out
    assert set((run / "stages").iterdir()) == stages and not embedded
    after = mcbm.load(run)
    assert after.concepts == ["</script> $1", *before.concepts[1:]]
    assert [p.probability for p in after.predict(photos)] == [
        p.probability for p in before.predict(photos)
    ]


def test_edits_keep_the_ncc_survive_a_fit_and_can_be_undone(run, fitted, photos, quick):
    edited, names = mcbm.Run(run), mcbm.load(run).concepts
    changes = [
        edited.merge(names[0], names[1], name="both"),
        edited.drop(names[2]),
        edited.add(names[2]),
        edited.add("greenish", sorted((photos / "train" / "bravo").iterdir())[:8]),
    ]
    assert [c["after"]["concepts"] - c["before"]["concepts"] for c in changes] == [-1, -1, 1, 1]
    assert all(1.4 < change["after"]["ncc"] <= 2 for change in changes)
    model = mcbm.fit(photos, out=run, **quick | {"ncc": 2.5})
    assert model.concepts == [*names[3:], "both", names[2], "greenish"]
    predictions = model.predict(photos / "test")
    assert max(predictions, key=lambda p: p.concepts["greenish"]).label == "bravo"
    assert tiny.CLASSES[max(predictions, key=lambda p: p.concepts[names[2]]).label] in names[2]
    mcbm.fit(photos, out=run, **quick)
    for _ in changes:
        edited.undo()
    assert mcbm.load(run).predict(photos / "test") == mcbm.load(fitted).predict(photos / "test")


def test_an_edit_that_no_longer_applies_is_reported_and_kept(run, own_photos, photos, quick):
    name = mcbm.load(run).concepts[0]
    mcbm.Run(run).rule(name, "delta", "never")
    for split in ("train", "test"):
        shutil.rmtree(own_photos / split / "delta")
    other = mcbm.fit(own_photos, out=run, **quick)
    assert any("not applied" in warning for warning in other.metrics["warnings"])
    mcbm.fit(photos, out=run, **quick)
    assert [(c["name"], c["rules"]) for c in mcbm.Run(run).concepts() if c["rules"]] == [
        (name, {"delta": "never"})
    ]


def test_an_edit_embeds_again_if_the_cache_is_gone(run, empty_cache):
    change = mcbm.Run(run).drop(mcbm.load(run).concepts[0])
    assert change["after"]["black_box"] == change["before"]["black_box"]


def test_bad_edits_change_nothing(run, fitted, cli):
    names = mcbm.load(run).concepts
    for arguments, cause in (
        (["drop", run, "nothing"], "no concept 'nothing'"),
        (["drop", run, *names], "at least one concept"),
        (["rename", run, names[0], names[1].upper()], "already is"),
        (["rename", run, names[0], "Alfa"], "class name"),
        (["merge", run, names[0], names[0]], "two different"),
        (["add", run, " "], "characters"),
        (["undo", run], "no edit"),
    ):
        status, _, err = cli("concepts", *arguments)
        assert status == 1 and cause in err
    assert (run / "model.safetensors").read_bytes() == (fitted / "model.safetensors").read_bytes()
    assert [c["name"] for c in json.loads(cli("concepts", "list", run, "--json")[1])] == names


def test_erasing_makes_other_concepts_blind_to_the_shortcut():
    torch.manual_seed(0)
    labels = torch.arange(2000) % 2
    mark = labels * (torch.rand(2000) < 0.7)
    features = torch.stack([labels + 0.3 * torch.randn(2000), mark.float()], 1)
    one = torch.ones(1)
    leaky, detector = (
        Layer(torch.tensor([w]), 0 * one, one, 0 * one, one) for w in ([1.0, 1.0], [0.0, 1.0])
    )
    erased = combining.erased(leaky, detector, features, labels)
    assert abs(erased.weight[0, 1]) < 0.06 * erased.weight[0, 0]
    with pytest.raises(mcbm.McbmError, match="both with and without"):
        combining.erased(leaky, detector, torch.stack([features[:, 0], labels], 1), labels)
    # The mark is on all of one class, and in the other its detector fires on a true feature.
    confused = torch.maximum(labels, (torch.rand(2000) < 0.4).long())
    with pytest.raises(mcbm.McbmError, match="both with and without"):
        combining.erased(leaky, detector, torch.stack([features[:, 0], confused], 1), labels)


def test_a_list_imports_no_torch(grounded):
    script = """
import sys
from mcbm.cli import main
assert main(["concepts", "regions", sys.argv[1]]) == main(["concepts", "list", sys.argv[1]]) == 0
assert "torch" not in sys.modules
"""
    command = [sys.executable, "-c", script, grounded]
    assert "red paint" in subprocess.run(command, check=True, capture_output=True, text=True).stdout
