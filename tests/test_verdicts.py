"""No figure flatters: each has its baseline, and compares like with like."""

import shutil
from random import Random

import pytest
import torch

import mcbm
from mcbm.concepts.verdict import held_out_weights
from mcbm.inspection.foreign import Foreignness
from tests.support import varied


@pytest.mark.parametrize("seed", range(5))
def test_held_out_weights_equal_a_regression_on_the_answers_up_to_each_round(seed):
    torch.manual_seed(seed)
    x, rounds = torch.randn(20, 6).double(), torch.randint(4, (20,)).sort().values
    covariance = x @ x.T + 0.3 * torch.eye(20)
    for n, weights in enumerate(held_out_weights(covariance, rounds)):
        known = (rounds <= rounds[n]) & (torch.arange(20) != n)
        expected = torch.linalg.solve(covariance[known][:, known], covariance[known, n])
        torch.testing.assert_close(weights[known], expected.float())
        assert weights[~known].abs().max() < 1e-6


@pytest.mark.slow
def test_taught_answers_get_the_same_verdict_from_a_table(
    grounded_run, pair_photos, by_default, tmp_path
):
    run, random, taught = mcbm.Run(grounded_run), Random(0), {}
    with run.batch():
        for number, right in enumerate([0.5, 0.5, 0.65, 0.7, 0.75, 0.8, 1]):
            for _ in range(3):
                page = run.ask(name := f"look {number}")
                said = [p for p in page if ("red" in p.name) == (random.random() < right)]
                taught[name] = run.teach(name, said, set(page) - set(said))["named"]
    table = {"annotator": f"table:{run.answers(tmp_path / 'a.csv')}", "controls": False}
    mcbm.fit(pair_photos, out=tmp_path / "b", **by_default | table, lean=varied.LEAN)
    named = {c["name"] for c in mcbm.Run(tmp_path / "b").concepts() if c["named"]}
    assert named == set(filter(taught.get, taught)) and 0 < len(named) < len(taught)
    run.keep(*named)
    assert run.evaluate()["labelled_by"] == "your answers"


def test_random_classes_are_called_chance_first(photos, quick, tmp_path, cli):
    random = Random(0)
    rows = [f"{path},{random.choice('aab')}" for path in sorted(photos.rglob("*.png"))]
    (tmp_path / "labels.csv").write_text("\n".join(["image,label", *rows]))
    status, out, _ = cli("fit", tmp_path / "labels.csv", out=tmp_path / "run", **quick)
    run = mcbm.Run(tmp_path / "run")
    metrics, tested = run.evaluate(), [r["label"] for r in run.table() if r["split"] == "test"]
    assert status == 0 and "not clearly better than chance" in out.splitlines()[0]
    assert "Always answering 'a'" in out and "earned" not in out
    assert metrics["baseline"]["accuracy"] == tested.count("a") / len(tested)
    assert metrics["warnings"][0] == metrics["at_chance"]


def test_a_model_that_works_is_not_called_chance(fitted):
    assert mcbm.Run(fitted).evaluate()["at_chance"] is None


def test_correcting_test_photos_is_no_gain(own_photos, quick, tmp_path):
    wrong = [
        shutil.move(path, own_photos / "test" / "bravo")
        for path in sorted(own_photos.glob("test/alfa/*"))[:4]
    ]
    fitted = mcbm.fit(own_photos, out=tmp_path / "run", **quick, controls=False).metrics
    run = mcbm.Run(tmp_path / "run")
    for change in (run.relabel(dict.fromkeys(wrong[:2], "alfa")), run.exclude(wrong[2:])):
        assert change["before"]["accuracy"] == change["after"]["accuracy"] > fitted["accuracy"]


def test_examples_leave_out_test_photos(run, photos):
    trained, tested = (sorted(photos.glob(f"{split}/alfa/*"))[:4] for split in ("train", "test"))
    opened = mcbm.Run(run)
    assert opened.add("warm", [*trained, *tested[:3]])["left_out"] == 3
    mixed = opened.table()
    opened.undo(), opened.add("warm", trained)
    assert opened.table() == mixed
    with pytest.raises(mcbm.McbmError, match="examples are test photos"):
        opened.add("hot", tested)


def test_a_look_in_few_photos_or_only_off_the_middle_is_not_firmly_foreign():
    assert Foreignness(0.4, fixed=True, outside=True, enough=True).is_firm
    assert not Foreignness(0.0, fixed=False, outside=True, enough=True).is_firm
    few = Foreignness(0.4, fixed=True, outside=True, enough=False)
    assert not (few.is_firm or few.signs or few.score)
