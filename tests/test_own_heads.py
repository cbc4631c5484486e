"""Users' own modules: wherever their logits are, and whatever pixels they take."""

from collections import namedtuple
from dataclasses import make_dataclass, replace

import pytest
import torch
from torch import nn
from torchvision.transforms import functional as transforms

import mcbm
from mcbm import progress
from mcbm.backbones.black_box import decide
from mcbm.backbones.own_head import check_order, explain_probe, head_order
from mcbm.backbones.purpose import Earlier
from mcbm.config import PreprocessOverrides
from tests.support import tiny
from tests.test_architectures import PHOTOS, assert_agrees, encoded, load
from tests.test_backbones import trained

Pair, Result = namedtuple("Pair", "embedding scores"), make_dataclass("Result", ["f", "z"])


class Cosine(nn.Linear):
    def forward(self, features):
        return 9 * nn.functional.normalize(features) @ nn.functional.normalize(self.weight).T


class Net(nn.Module):
    """Returns `form(self, features)`."""

    def __init__(self, form):
        super().__init__()
        self.form, self.body = form, tiny.network()
        self.embed, self.fc, self.age = nn.Linear(24, 8), nn.Linear(8, 3), nn.Linear(8, 5)
        self.one, self.cosine = nn.Linear(8, 1), Cosine(8, 3)

    def forward(self, pixels):
        return self.form(self, self.embed(self.body(pixels)))


def pixels_for(backbone):
    steps = backbone.spec.preprocess
    return steps.normalise(steps.stack(PHOTOS))


@pytest.mark.parametrize(
    "form",
    [
        lambda net, f: (f, net.fc(f)),
        lambda net, f: [net.fc(f), f],
        lambda net, f: {"features": f, "pred": net.fc(f)},
        lambda net, f: {"loss": None, "out": {"f": f, "p": net.fc(f).softmax(1)}},
        lambda net, f: Pair(f, net.fc(f)),
        lambda net, f: Result(f, net.fc(f)),
        lambda net, f: (net.age(f), net.fc(f)),
        lambda net, f: (net.fc(f), net.age(f)),
        lambda net, f: (f.square().mean(), net.fc(f)),
    ],
)
def test_the_logits_are_found_wherever_they_are(form):
    net = Net(form)
    backbone, warnings = load(net)
    features = net.embed(net.body(pixels_for(backbone)))
    torch.testing.assert_close(encoded(backbone)["features"], features)
    torch.testing.assert_close(backbone.head, (net.fc.weight, net.fc.bias))
    assert not warnings


@pytest.mark.parametrize(
    "form", [lambda net, f: (f, net.cosine(f)), lambda net, f: (f, net.fc(f) / 3)]
)
def test_a_head_that_is_not_just_linear_is_still_the_black_box(form):
    net = Net(form)
    backbone, _ = load(net)
    features, logits = net(pixels_for(backbone))
    torch.testing.assert_close(encoded(backbone)["features"], features)
    torch.testing.assert_close(encoded(backbone)["outputs"], logits)
    assert head_order(backbone, list("abc"), None) == [0, 1, 2]


def test_a_convolutional_head_is_linear_and_the_map_comes_before_it():
    body = tiny.network()
    net = nn.Sequential(*body[:2], nn.Conv2d(24, 3, 1), *body[2:])
    backbone, _ = load(net)
    values = encoded(backbone)
    logits = nn.functional.linear(values["features"], *backbone.head)
    torch.testing.assert_close(logits, net(pixels_for(backbone)))
    assert values["maps"].shape[3] == 24


@pytest.mark.parametrize("end", [lambda z: z.squeeze(1), lambda z: z.sigmoid().squeeze()])
def test_a_binary_model_that_squeezes_its_logit(end):
    net = Net(lambda net, f: end(net.one(f)))
    backbone, _ = load(net)
    torch.testing.assert_close(backbone.head, (net.one.weight, net.one.bias))
    assert backbone.shapes["features"] == (8,) and head_order(backbone, ["a", "b"], None) == [0, 1]


def test_a_single_output_is_a_logit_or_a_probability():
    logits = torch.tensor([[-2.0], [0.3]])
    assert decide(logits, [0, 1]).tolist() == decide(logits.sigmoid(), [0, 1]).tolist() == [0, 1]


def test_a_model_of_one_channel_gets_the_photo_in_grey():
    net = nn.Sequential(nn.Conv2d(1, 24, 5, 4), *tiny.network(3)[1:])
    steps = PreprocessOverrides(size=28, resize=0, mean=(0.1,) * 3, std=(0.3,) * 3)
    backbone, _ = load(net, preprocess=steps)
    grey = [transforms.to_tensor(transforms.resize(p.convert("L"), [28, 28])) for p in PHOTOS]
    logits = nn.functional.linear(encoded(backbone)["features"], *backbone.head)
    assert_agrees(logits, net((torch.stack(grey) - 0.1) / 0.3))


@pytest.mark.parametrize(
    ("net", "cause"),
    [
        (Net(lambda net, f: "daisy"), "returns a str"),
        (nn.Sequential(nn.Conv2d(1, 2, 3), nn.Flatten(), nn.Linear(9, 3)), r"\(2, 1, 224.*\.size"),
    ],
)
def test_the_size_is_blamed_only_where_it_can_help(net, cause):
    with pytest.raises(mcbm.McbmError, match=cause):
        load(net)


def test_a_head_that_is_not_used_gets_a_warning_with_the_reason():
    backbone, _ = load(Net(lambda net, f: (f, net.age(f))))
    with progress.collect_warnings() as warnings:
        assert head_order(backbone, list("abc"), None) is None
        explain_probe(backbone, list("abc"))
    assert "tells 5 classes apart, and the data has 3" in warnings[0]


def test_two_swapped_outputs_stop_the_fit_but_honest_confusion_does_not():
    labels, classes = torch.arange(240) % 12, list("abcdefghijkl")
    swapped = torch.tensor([0, 1, 5, 3, 4, 2, *range(6, 12)])[labels]
    with progress.collect_warnings() as warnings:
        for seed in range(20):  # Two classes that the model cannot tell apart.
            coin = torch.rand(240, generator=torch.Generator().manual_seed(seed)) < 0.5
            check_order(torch.where(coin, swapped, labels), labels, classes, False)
        assert not warnings
        with pytest.raises(mcbm.McbmError, match=r"c as f, f as c.*--classes"):
            check_order(swapped, labels, classes, False)
        check_order(swapped, labels, classes, True)
    assert "c as f, f as c" in warnings[0] and "83%" in warnings[0] and "100%" in warnings[0]


@pytest.mark.parametrize("paid", [True, False])
def test_a_run_with_paid_answers_keeps_the_features_that_it_had(paid):
    net = Net(lambda net, f: (f, net.fc(f)))
    now = load(net)[0].spec
    then = replace(now, taps=replace(now.taps, head="embed", output=None))
    backbone, warnings = load(net, earlier=Earlier(then, lambda _: True, paid))
    assert backbone.spec == (then if paid else now) and len(warnings) == paid


class WithFeatures(nn.Sequential):
    def forward(self, pixels):
        features = nn.Sequential(*list(self)[:-1])(pixels)
        return {"features": features, "pred": self[-1](features)}


def test_a_fit_explains_the_head_of_a_model_that_also_returns_features(photos, quick, tmp_path):
    net = WithFeatures(*trained(photos, tiny.CLASSES))
    settings = quick | {"backbone": net, "controls": False, "preprocess": {"size": 64}}
    model = mcbm.fit(photos, out=tmp_path / "run", **settings)
    files = sorted((photos / "test").rglob("*.png"))
    decided = net(torch.stack([model.preprocess(file) for file in files]))["pred"].argmax(1)
    right = [model.classes[k] == file.parent.name for k, file in zip(decided, files, strict=True)]
    assert model.metrics["black_box_kind"] == "own head"
    assert model.metrics["black_box"]["accuracy"] == sum(right) / len(right)
    assert mcbm.load(tmp_path / "run", backbone=net).predict(files) == model.predict(files)
