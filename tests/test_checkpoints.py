"""Weights as training code saves them."""

import argparse
import collections
import datetime
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
import torchvision
from torch import nn

import mcbm
from mcbm.backbones import zoo
from mcbm.backbones.loading import open_backbone, save_backbone
from tests.support import tiny
from tests.test_architectures import TRANSFORMERS, assert_is_the_model, load, save

CALLED = []


class AttributeDict(dict):
    """Lightning keeps hyperparameters in such a class."""


class Record(collections.OrderedDict):
    pass


class Callback:
    def __reduce__(self):
        return note_call, ("ran",)


def note_call(what):
    CALLED.append(what)


def under(prefix, state):
    return {prefix + name: value for name, value in state.items()}


def zeros(state):
    return {name: 0 * value for name, value in state.items()}


def lightning(state):
    return {
        "epoch": 3,
        "state_dict": under("net._orig_mod.", state) | {"criterion.weight": torch.ones(3)},
        "hyper_parameters": AttributeDict(lr=np.float64(0.1), root=Path("photos")),
        "callbacks": {"best": torch.tensor(0.9), "own": Callback()},
        "optimizer_states": [{"state": {0: {"exp_avg": torch.ones(2, 2)}}}],
    }


FORMS = {
    "lightning": lightning,
    "namespace": lambda state: {
        "model": under("module.", state),
        "model_ema": zeros(state),
        "args": argparse.Namespace(lr=0.1, when=datetime.date(2026, 1, 1)),
        "best": np.float32(0.9),
        "history": collections.defaultdict(list, loss=[np.arange(3)]),
        "recent": collections.deque([1, 2]),
    },
    "subclasses": lambda state: Record(model=Record(state), seen=collections.Counter("ab"), s={1}),
    "user dict": lambda state: collections.UserDict(net=state),
    "parameters": lambda state: {name: nn.Parameter(value) for name, value in state.items()},
    "own key": lambda state: {"classifier": state, "optimizer": {"a.b": torch.ones(2, 2)}},
    "flat": lambda state: state | {"epoch": 3, "loss_fn.pos_weight": torch.ones(1)},
    "averaged copy": lambda state: under("ema.module.", zeros(state)) | under("net.", state),
}


@pytest.mark.parametrize("zipped", [True, False])
@pytest.mark.parametrize("protocol", [2, 4, 5])
@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_weights_and_runs_no_code(form, protocol, zipped, tmp_path):
    state = {name: value + 1 for name, value in tiny.network(3).state_dict().items()}
    options = {"pickle_protocol": protocol, "_use_new_zipfile_serialization": zipped}
    torch.save(FORMS[form](state), tmp_path / "last.ckpt", **options)
    backbone, warnings = load(tiny.network(1000), weights=tmp_path / "last.ckpt", photos=())
    torch.testing.assert_close(dict(backbone.net.state_dict()), state)
    assert not warnings and not CALLED


@pytest.mark.parametrize(
    ("form", "cause"),
    [
        (lambda state: under("net.", state) | under("fc.", nn.Linear(3, 2).state_dict()), "fc.w"),
        (lambda state: under("4.", nn.Linear(3, 2).state_dict()) | under("net.", state), "outer 4"),
        (lambda state: under("left.", state) | under("right.", state), "more than once"),
        (lambda state: {"left": state, "right": state}, "several models: left, right"),
    ],
)
def test_a_checkpoint_is_never_read_in_part(form, cause, tmp_path):
    torch.save(form(tiny.network(3).state_dict()), tmp_path / "w.pt")
    with pytest.raises(mcbm.McbmError, match=cause):
        load(tiny.network(3), weights=tmp_path / "w.pt")


def test_statistics_outside_the_network_get_a_warning(tmp_path):
    state = under("net.", tiny.network(3).state_dict()) | {"mean": torch.ones(1, 3, 1, 1)}
    torch.save(state, tmp_path / "w.pt")
    assert "also holds mean" in load(tiny.network(3), weights=tmp_path / "w.pt")[1][0]


@pytest.mark.parametrize("name", ["vit", "distilled deit"])
def test_a_lightning_checkpoint_of_a_transformers_model(name, tmp_path):
    model, *rest = TRANSFORMERS[name]
    save(tmp_path / "base", model.partition("For")[0] + "Model", *rest)
    net, inputs = save(tmp_path / "unused", model, *rest)
    torch.save(lightning(net.state_dict()), tmp_path / "w.ckpt")
    backbone, warnings = load(backbone=str(tmp_path / "base"), weights=tmp_path / "w.ckpt")
    assert_is_the_model(backbone, net(**inputs).logits, tmp_path)
    assert not warnings


def check_logits(backbone, net, pixels, tmp_path):
    save_backbone(backbone, tmp_path / "saved")
    opened = open_backbone(tmp_path / "saved")
    logits = nn.functional.linear(opened(pixels), *opened.head)
    expected = net.eval()(opened.spec.preprocess.for_network(pixels))
    torch.testing.assert_close(logits, expected, atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize(
    ("name", "shipped", "arguments"),
    [
        ("test_vit", 0, {}),
        ("test_resnet", 0, {"in_chans": 1}),
        ("deit_tiny_distilled_patch16_224", 9, {}),
    ],
)
def test_a_new_head_on_a_timm_model(name, shipped, arguments, tmp_path):
    small = {"embed_dim": 12, "depth": 1} if "deit" in name else {}
    base = timm.create_model(name, num_classes=shipped, **small)
    timm.models._hub.save_for_hf(base, tmp_path / "m", model_args=small, safe_serialization=True)
    net = timm.create_model(name, num_classes=3, **small, **arguments)
    torch.save(net.state_dict(), tmp_path / "w.pt")
    backbone, warnings = load(backbone=str(tmp_path / "m"), weights=tmp_path / "w.pt")
    check_logits(backbone, net, torch.randn(2, 3, *backbone.spec.preprocess.size), tmp_path)
    assert not warnings


def test_inception_keeps_transform_input_and_takes_a_new_auxiliary_head():
    with torch.device("meta"):
        net = torchvision.models.inception_v3(num_classes=3, init_weights=False)
    state = {k: torch.zeros((), dtype=v.dtype).expand(v.shape) for k, v in net.state_dict().items()}
    built = zoo.build("torchvision:inception_v3", state)
    assert built.net.transform_input and built.spec.arguments["transform_input"]
    assert built.net.fc.out_features == built.net.AuxLogits.fc.out_features == 3
