import json
import shutil

import pytest
import torch
from torch import nn

import mcbm
from mcbm.backbones.finetune import Checkpoint, Trainer, default_rate, schedule
from mcbm.backbones.loading import load_backbone
from mcbm.config import BackboneSettings, DataSettings
from mcbm.data.dataset import load_dataset
from mcbm.store import records
from mcbm.store.run import Folder
from mcbm.workflows.saved import read_fitted, read_saved
from tests.support import tiny


def network(quick):
    return load_backbone(BackboneSettings(backbone=quick["backbone"]), torch.device("cpu")).net


@pytest.mark.slow
def test_finetuning_resumes_to_the_same_model_which_is_a_backbone(
    photos, quick, cli, tmp_path, monkeypatch, empty_cache
):
    settings = {"backbone": quick["backbone"], "epochs": 3, "batch_size": 16, "device": "cpu"}
    assert cli("finetune", photos, out=tmp_path / "whole", **settings)[0] == 0
    real, epochs = Trainer._epoch, []

    def interrupted(trainer, epoch):
        epochs.append(epoch)
        if epochs == [1, 2]:
            raise KeyboardInterrupt
        real(trainer, epoch)

    monkeypatch.setattr(Trainer, "_epoch", interrupted)
    assert [cli("finetune", photos, out=tmp_path / "cut", **settings)[0] for _ in "12"] == [130, 0]
    assert epochs == [1, 2, 2, 3]
    files = (tmp_path / name / "checkpoint.safetensors" for name in ("whole", "cut"))
    whole, cut = (records.load(file, Checkpoint) for file in files)
    assert records.key(whole) == records.key(cut) and len(cut.scores) == 4
    for name, start in network(quick).named_parameters():
        assert not torch.equal(cut.last[f"net.{name}"], start)
    model = mcbm.fit(photos, out=tmp_path / "run", **quick | {"backbone": tmp_path / "cut"})
    figures = json.loads((tmp_path / "cut" / "finetune-metrics.json").read_text())
    assert model.metrics["black_box_kind"] == "own head"
    assert model.metrics["black_box"]["accuracy"] == pytest.approx(
        figures["test_balanced_accuracy"], abs=0.04
    )


def test_layers_before_the_named_one_keep_their_weights_and_statistics(
    photos, quick, cli, tmp_path
):
    start = network(quick).state_dict()
    first = next(name for name, _ in network(quick).named_modules() if name.endswith("stages.1"))
    settings = {"backbone": quick["backbone"], "epochs": 1, "device": "cpu", "out": tmp_path / "a"}
    status, _, message = cli("finetune", photos, train_from=f"{first}x", **settings)
    assert status and f"Did you mean {first!r}?" in message and not (tmp_path / "a").exists()
    assert cli("finetune", photos, train_from=first, **settings)[0] == 0
    last = records.load(tmp_path / "a" / "checkpoint.safetensors", Checkpoint).last
    changed = {name for name in start if not torch.equal(last[f"net.{name}"], start[name])}
    assert changed == {name for name in start if name.startswith(first)} != set(start)


@pytest.mark.parametrize(
    ("scores", "kept"),
    [
        pytest.param([0.7, 0.4, 0.5, 0.6, 0.8, 0.7, 0.7], 4, id="a dip that recovers"),
        pytest.param([0.7, 0.6, 0.5, 0.5], 0, id="never as good as the probe"),
        pytest.param([0.1, 0.2, 0.3, 0.3, 0.3, 0.4, 0.5, 0.6, 0.7], 8, id="to the last epoch"),
    ],
)
def test_training_stops_when_it_stalls_and_keeps_the_best_epoch(
    scores, kept, photos, quick, cli, tmp_path, monkeypatch
):
    def numbered(trainer, epoch):
        nn.init.constant_(trainer.head.bias, epoch)

    script = iter(scores)
    monkeypatch.setattr(Trainer, "_epoch", numbered)
    monkeypatch.setattr(Trainer, "score", lambda *_: next(script, 0.0))
    settings = {"backbone": quick["backbone"], "epochs": 8, "patience": 2, "device": "cpu"}
    assert cli("finetune", photos, out=tmp_path / "a", **settings)[0] == 0
    state = records.load(tmp_path / "a" / "checkpoint.safetensors", Checkpoint)
    assert state.scores == scores and state.best_epoch == kept
    assert bool((state.best["head.bias"] == kept).all()) == (kept > 0)


def test_the_rate_warms_up_slowly_however_short_the_training():
    for steps in (8, 100, 5000):
        shares = [schedule(step, steps) for step in range(steps)]
        assert 0 < shares[0] <= 0.05 and shares[-1] == pytest.approx(0)
    assert shares.index(max(shares)) == 249 and max(shares) > 0.99


def test_the_default_rate_follows_the_scale_that_batch_normalisation_hides():
    normed, plain = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4)), tiny.network()
    for size in (0.02, 0.2):
        for net in (normed, plain):
            nn.init.constant_(net[0].weight, -size)
        assert default_rate(normed, all_layers=True) == pytest.approx(1e-4 * size / 0.02)
        assert default_rate(normed, all_layers=False) == pytest.approx(3e-4 * size / 0.02)
        assert default_rate(plain, all_layers=True) == 2e-5


@pytest.mark.slow
def test_a_fit_takes_the_splits_of_the_finetuning_whatever_its_seed(photos, quick, cli, tmp_path):
    data, settings = photos / "train", {"backbone": quick["backbone"], "epochs": 1, "device": "cpu"}
    assert cli("finetune", data, out=tmp_path / "tuned", seed=3, **settings)[0] == 0
    mcbm.fit(data, out=tmp_path / "run", **quick | {"backbone": tmp_path / "tuned"})
    shutil.rmtree(tmp_path / "tuned")
    mcbm.fit(data, out=tmp_path / "run", seed=5)
    run = Folder(tmp_path / "run")
    used = read_fitted(run, read_saved(run)).dataset.splits
    assert used == load_dataset(data, DataSettings(), 3).splits
    assert used != load_dataset(data, DataSettings(), 5).splits
