"""`predict` and `explain` from the backbone's cached graph."""

import json
import subprocess
import sys

import pytest

import mcbm
from mcbm.backbones import quick_start

SCRIPT = (
    "import sys, mcbm.cli; mcbm.cli.main(sys.argv[1:]); assert 'transformers' not in sys.modules"
)


@pytest.fixture
def refit(pair_photos, by_default, grounded_run, empty_cache, monkeypatch):
    """Fit again, as if the backbone were large enough to be exported."""
    monkeypatch.setattr("mcbm.backbones.backbone._WORTH_ROUNDING", 0)
    settings = by_default | {"precision": "float32", "controls": False}
    return lambda: mcbm.fit(pair_photos, out=grounded_run, **settings)


def test_the_graph_explains_as_the_library_does_and_can_be_lost(
    refit, grounded_run, pair_photos, empty_cache, cli
):
    photo = min((pair_photos / "test").rglob("*.png"))
    expected = refit().explain(photo).to_dict()
    arguments = ["explain", grounded_run, photo, "--json", "--device=cpu"]
    quick = subprocess.run([sys.executable, "-c", SCRIPT, *arguments], capture_output=True)
    assert quick.returncode == 0, quick.stderr
    (graph,) = empty_cache.glob("graphs/*.safetensors")
    graph.write_bytes(graph.read_bytes()[:-100])
    for actual in map(json.loads, (quick.stdout, cli(*arguments)[1])):
        assert actual["label"] == expected["label"]
        assert actual["logit"] == pytest.approx(expected["logit"], abs=1e-3)
        for ours, theirs in zip(actual["contributions"], expected["contributions"], strict=True):
            assert (ours["concept"], ours["peak"]) == (
                theirs["concept"],
                pytest.approx(theirs["peak"]),
            )
            assert ours["value"] == pytest.approx(theirs["value"], abs=1e-3)


def test_a_graph_that_computes_something_else_is_not_kept(refit, empty_cache, monkeypatch):
    real = quick_start.GraphBackbone.encode

    def changed(*arguments):
        encoded = real(*arguments)
        return encoded | {"maps": 1.001 * encoded["maps"]}

    monkeypatch.setattr(quick_start.GraphBackbone, "encode", changed)
    refit()
    assert not list(empty_cache.glob("graphs/*.safetensors"))
