"""Fits, `predict` and `explain` on the backbone's cached graph."""

import json
import shutil
import subprocess
import sys

import pytest
import torch

import mcbm
from mcbm.backbones.graph import GraphBackbone, fastest
from mcbm.backbones.loading import load_backbone
from mcbm.config import BackboneSettings, Compute
from mcbm.data.photos import Photos
from mcbm.features.extract import Extractor

SCRIPT = (
    "import sys, mcbm.cli; mcbm.cli.main(sys.argv[1:]); assert 'transformers' not in sys.modules"
)


@pytest.fixture
def refit(pair_photos, by_default, grounded_run, empty_cache, monkeypatch):
    """Fit again, as if the backbone were large enough to be exported."""
    monkeypatch.setattr("mcbm.backbones.backbone._LARGE", 0)
    settings = by_default | {"precision": "float32", "controls": False}
    return lambda: mcbm.fit(pair_photos, out=grounded_run, **settings)


@pytest.mark.slow
def test_the_graph_explains_as_the_library_does_and_can_be_lost(
    refit, grounded_run, pair_photos, empty_cache, cli
):
    photo = min((pair_photos / "test").rglob("*.png"))
    expected = refit().explain(photo).to_dict()
    arguments = ["explain", grounded_run, photo, "--json", "--device=cpu"]
    quick = subprocess.run([sys.executable, "-c", SCRIPT, *arguments], capture_output=True)
    assert quick.returncode == 0, quick.stderr
    (backbone,) = grounded_run.glob("backbone-*")
    graph = empty_cache / "graphs" / f"{backbone.name}.safetensors"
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


@pytest.mark.parametrize("error", [1, 1.001])
def test_features_come_from_the_graph_unless_it_differs(
    error, quick, photos, empty_cache, monkeypatch
):
    backbone = load_backbone(BackboneSettings(backbone=quick["backbone"]), torch.device("cpu"))
    listed, real = Photos.of(sorted(photos.rglob("*0.png"))), GraphBackbone.encode
    expected = Extractor(backbone, Compute(), "it")(listed, "cells")
    shutil.rmtree(empty_cache / "vectors")

    def changed(*arguments):
        encoded = real(*arguments)
        return encoded | {"maps": error * encoded["maps"]}

    monkeypatch.setattr(GraphBackbone, "encode", changed)
    monkeypatch.setattr("mcbm.backbones.backbone._LARGE", 0)
    extract = Extractor(backbone, Compute(), "it")
    torch.testing.assert_close(extract(listed, "cells"), expected, atol=1e-4, rtol=1e-4)
    assert (extract.fast is backbone) == (error != 1)
    monkeypatch.delattr(torch.onnx, "export")  # Either outcome is remembered.
    assert (fastest(backbone) is backbone) == (error != 1)
