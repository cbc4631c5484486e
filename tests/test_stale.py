"""A cache never answers for inputs that have changed."""

import pytest
import torch
from torch import nn

import mcbm
from mcbm.backbones.loading import load_backbone, saved_references
from mcbm.config import BackboneSettings, Compute, DataSettings
from mcbm.data.dataset import load_dataset
from mcbm.recipe import RECIPE
from mcbm.store.cache import VectorCache
from mcbm.store.stages import Stages, stage
from mcbm.words.clip import Clip
from tests.support import tiny


class Block(nn.Module):
    activation = staticmethod(torch.relu)

    def __init__(self):
        super().__init__()
        self.convolution = nn.Conv2d(3, 24, 5, 4)

    def forward(self, pixels):
        return self.activation(self.convolution(pixels))


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.block, self.pool, self.drift = Block(), "mean", 1.0

    def forward(self, pixels):
        return getattr(self.block(pixels), self.pool)((2, 3)) * self.drift


@pytest.mark.parametrize("change", ["inner block", "attribute"])
def test_changed_code_gets_new_features_and_is_refused_on_loading(
    change, photos, quick, tmp_path, monkeypatch
):
    settings, net = quick | {"preprocess": {"size": 32}, "controls": False}, Net()
    mcbm.fit(photos, out=tmp_path / "a", **settings | {"backbone": net})
    if change == "attribute":
        net.pool = "amin"
    else:
        monkeypatch.setattr(Block, "activation", staticmethod(torch.sigmoid))
    with pytest.raises(mcbm.McbmError, match="no longer computes"):
        mcbm.load(tmp_path / "a", backbone=net)
    for out in ("a", "b"):
        model = mcbm.fit(photos, out=tmp_path / out, **settings | {"backbone": net})
        values = torch.tensor([[*p.concepts.values()] for p in model.predict(photos / "train")])
        assert values.mean(0).abs().max() < 0.2  # They are standardised on these features.
        predictions = mcbm.load(tmp_path / out, backbone=net).predict(photos / "test")
        assert model.metrics["accuracy"] == sum(p.label in p.image for p in predictions) / len(
            predictions
        )


def test_another_machines_rounding_is_no_change(photos, quick, tmp_path, monkeypatch, empty_cache):
    settings, net = quick | {"preprocess": {"size": 32}, "out": tmp_path / "run"}, Net()
    mcbm.fit(photos, **settings | {"backbone": net})
    stages = set((tmp_path / "run" / "stages").iterdir())
    net.drift = 1 + 2e-6
    monkeypatch.setenv("MCBM_CACHE", str(tmp_path / "elsewhere"))
    assert (
        mcbm.load(tmp_path / "run", backbone=net).predict(photos / "test/alfa")[0].label == "alfa"
    )
    mcbm.fit(photos, **settings | {"backbone": net})
    new = set((tmp_path / "run" / "stages").iterdir()) - stages
    assert {path.name.split("-")[0] for path in new} <= {"head"}  # of the random projection
    assert len(saved_references(tmp_path / "run")) == 1


def test_a_backbone_keeps_its_identity_within_the_tolerance_only():
    def identity(drift):
        net = Net()
        net.drift = drift
        return load_backbone(BackboneSettings(), torch.device("cpu"), net).identity

    assert identity(1) == identity(1 + 2e-6) != identity(1.01)


def test_a_stage_is_keyed_by_all_of_every_argument_and_by_its_version(tmp_path):
    calls = []

    def total(rows: torch.Tensor, scale: int = 1) -> float:
        calls.append(1)
        return float(rows.sum()) * scale

    cached, rows = Stages(tmp_path), torch.ones(10_000)
    summed = cached(stage("total", 1)(total))
    assert (summed(rows), summed(rows, scale=1), len(calls)) == (10_000, 10_000, 1)
    rows[-1] = 2
    assert (summed(rows), summed(rows, 2), len(calls)) == (10_001, 20_002, 3)
    assert (cached(stage("total", 2)(total))(rows), len(calls)) == (10_001, 4)
    with pytest.raises(TypeError, match="function"):  # What cannot be hashed is never left out.
        summed(lambda: rows)


def test_the_cache_finds_shards_that_its_index_lacks(empty_cache):
    cache, out = VectorCache("encoder", "features"), torch.zeros(3, 1)
    cache.add(["a", "b"], torch.tensor([[1.0], [2.0]]))
    for harm in (lambda index: index.unlink(), lambda index: index.write_bytes(b"junk" * 999)):
        harm(cache.folder / "index.sqlite")
        assert cache.read(["b", "c", "a"], out.zero_()) == [1] and out.tolist() == [[2], [0], [1]]


def test_a_shard_is_checked_again_only_when_it_has_changed(empty_cache, monkeypatch):
    cache, out = VectorCache("encoder", "features"), torch.zeros(1, 1)
    cache.add(["a", "b"], torch.tensor([[1.0], [2.0]]))
    with monkeypatch.context() as patch:
        patch.delattr("mcbm.store.records._checksum")
        assert cache.read(["b"], out) == cache.read(["b"], out) == [] and out == 2
    (shard,) = cache.folder.glob("*.safetensors")
    (damaged := shard.with_suffix(".new")).write_bytes(shard.read_bytes()[:-1] + b"\x00")
    damaged.replace(shard)
    assert cache.read(["b"], out) == [0]


@pytest.mark.parametrize("first", [1, 3, 17])
def test_an_embedding_does_not_depend_on_what_was_cached_before(
    first, photos, quick, tmp_path, monkeypatch
):
    listed = load_dataset(photos, DataSettings(), 0).photos.take(range(20))
    texts = ["red", *(f"a photo of something with {text}." for text in tiny.PHRASES)]
    results = []
    for counts in ([20], [first, 20]):
        monkeypatch.setenv("MCBM_CACHE", str(tmp_path / str(len(counts))))
        clip = Clip(quick["annotator"].removeprefix("siglip:"), Compute(device="cpu"))
        for count in counts:
            embedded = clip.photos(listed.take(range(count))), clip.texts(texts[:count])
        results.append(torch.cat(embedded))
    assert torch.equal(*results)


def test_a_stage_is_redone_when_the_recipe_or_the_code_changes(tmp_path, monkeypatch):
    calls = []

    @stage("double")
    def double(x: int) -> int:
        calls.append(x)
        return 2 * x

    @stage("learned", version=1)
    def lasting(x: int) -> int:
        calls.append(-x)
        return x

    def run():
        calls.clear()
        assert [Stages(tmp_path)(function)(3) for function in (double, lasting)] == [6, 3]
        return calls

    assert run() == [3, -3] and not run()
    monkeypatch.setitem(vars(RECIPE.gate), "squares", 7)
    assert run() == [3] and not run()
    monkeypatch.setattr("mcbm.store.stages._code", lambda: "a later version")
    assert run() == [3]
