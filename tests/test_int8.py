"""The annotator in int8, the embeddings that ship, and the time left."""

import shutil

import pytest
import torch

import mcbm
from mcbm import progress
from mcbm.backbones import int8
from mcbm.backbones.loading import load_backbone
from mcbm.config import SIGLIP, BackboneSettings, Compute, Settings
from mcbm.data.dataset import load_dataset
from mcbm.features.extract import Extractor
from mcbm.features.precision import try_int8
from mcbm.store import records
from mcbm.words import shipped
from mcbm.words.clip import Clip
from tools.embed_phrases import prompts


@pytest.mark.parametrize("seed", range(5))
def test_codes_cannot_overflow_on_avx2_and_round_to_the_nearest_step(seed):
    weight = torch.randn(9, 31 + seed, generator=torch.Generator().manual_seed(seed))
    weight[0], weight[1] = 1, 0
    codes, steps = int8.quantised(weight)
    pairs = codes[:-1:2].int() + codes[1::2].int()
    assert 255 * pairs.abs().max() < 2**15
    assert ((codes * steps - weight.T).abs() <= 0.501 * steps).all()


@pytest.mark.slow
def test_int8_is_used_only_if_its_trial_passes_and_edits_reuse_it(
    photos, quick, tmp_path, monkeypatch, empty_cache, embedded
):
    def precision(out, **settings):
        model = mcbm.fit(photos, out=tmp_path / out, **quick, controls=False, **settings)
        assert model.metrics["accuracy"] > 0.9
        return model.metrics["precision"]

    monkeypatch.setattr("mcbm.backbones.backbone.has_fast_bfloat16", lambda _: False)
    monkeypatch.setattr("mcbm.backbones.backbone._LARGE", 0)
    monkeypatch.setattr("mcbm.features.precision._PAYS_FROM", 0)
    assert precision("a") == {"backbone": "float32", "annotator": "int8"}
    embedded.clear()
    mcbm.Run(tmp_path / "a").add("red thing")
    assert precision("a")["annotator"] == "int8" and not embedded
    assert precision("b", precision="float32")["annotator"] == "float32"
    with monkeypatch.context() as patch:
        patch.setattr("mcbm.features.precision._LEAST_COSINE", 1.0)
        assert precision("strict")["annotator"] == "float32"
    shutil.rmtree(empty_cache / "int8")
    monkeypatch.setattr(torch.onnx, "export", lambda *_, **__: 1 / 0)
    assert precision("c")["annotator"] == "float32"


@pytest.mark.slow
def test_int8_passes_its_trial_on_photos_that_are_all_alike(real_photos):
    exact = load_backbone(BackboneSettings(backbone=SIGLIP), torch.device("cpu"))
    extract = Extractor(exact, Compute(device="cpu"), "SigLIP", annotator=True)
    try_int8(extract, load_dataset(real_photos / "blood" / "photos", Settings(), 0))
    assert extract.fast.precision == "int8"


def test_the_shipped_embeddings_cover_the_vocabularies():
    assert set(prompts()) <= set(records.load(shipped.FILE, shipped.Packed).texts)


@pytest.mark.slow
def test_the_shipped_embeddings_are_siglips(empty_cache):
    texts, auto = prompts(), Clip(SIGLIP, Compute(device="cpu"))
    embeddings = auto.texts(texts)[::150]
    assert not list(empty_cache.glob("vectors/*/text/*.safetensors"))
    exact = Clip(SIGLIP, Compute(device="cpu", precision="float32")).texts(texts[::150])
    assert not torch.equal(embeddings, exact)
    assert torch.cosine_similarity(embeddings - exact.mean(0), exact - exact.mean(0)).min() > 0.999


def test_the_time_left_follows_the_measured_speed(monkeypatch):
    now = [0]
    monkeypatch.setattr(progress, "monotonic", lambda: now[0])
    with progress.forecasting():
        progress.expect("first", 1000, 0.3)
        progress.expect("second", 100, 3)
        assert progress.time_left() == "about 10 min left"
        with progress.bar("first", 1000) as advance:
            now[0] += 600
            advance(500)
        assert progress.time_left() == "about 15 min left"
    assert progress.time_left() == ""
