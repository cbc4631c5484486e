"""Modules as users train them: on other pixels, pruned, or with a state that varies."""

from dataclasses import replace
from random import Random

import pytest
import timm
import torch
from PIL import Image, ImageDraw
from torch import nn
from torch.nn.utils import prune

import mcbm
from mcbm import McbmError, progress
from mcbm.backbones.preprocess import SCALINGS, Preprocess
from mcbm.config import PreprocessOverrides, Settings
from mcbm.store.run import Folder
from mcbm.workflows.inputs import load_inputs
from tests.support import tiny
from tests.test_architectures import load

STEPS, SIZE = Preprocess((32, 32), 37), PreprocessOverrides(size=32)


def draw(folder, at_edge):
    """Photos of 4 to 3, whose class is the colour of a mark."""
    random = Random(0)
    for number in range(120):
        colour = ("red", "blue", "white")[number % 3]
        photo = Image.effect_noise((64, 48), 20).point(lambda v: v - 40).convert("RGB")
        left, top = 0 if at_edge else random.randrange(16, 40), random.randrange(8, 24)
        ImageDraw.Draw(photo).rectangle((left, top, left + 7, top + 16), colour)
        (folder / colour).mkdir(parents=True, exist_ok=True)
        photo.save(folder / colour / f"{number}.png")
    return folder


def trained(folder, steps):
    torch.manual_seed(0)
    net = nn.Sequential(
        *(nn.Conv2d(3, 8, 3, 2, 1), nn.BatchNorm2d(8, momentum=1), nn.ReLU()),
        *(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 3)),
    )
    files = sorted(folder.glob("*/*"))
    pixels = steps.for_network(steps.normalise(steps.stack(list(map(Image.open, files)))))
    optimiser = torch.optim.Adam(net.parameters(), 0.05)
    for _ in range(40):
        optimiser.zero_grad()
        nn.functional.cross_entropy(net(pixels), torch.arange(120) // 40).backward()
        optimiser.step()
    return net.eval()


def chosen(folder, net, probe=False, **given):
    settings = Settings(preprocess=replace(SIZE, **given), probe=probe)
    with progress.collect_warnings() as warnings:
        _, backbone = load_inputs(
            folder, settings, Folder(folder / "run"), torch.device("cpu"), net
        )
    return backbone.spec.preprocess, [said for said in warnings if "backbone gets" in said]


@pytest.mark.parametrize("scaling", [0, 1, 3, 4])
@pytest.mark.parametrize("at_edge", [False, True])
def test_the_steps_that_it_was_trained_with_are_found(scaling, at_edge, tmp_path):
    steps = replace(STEPS.whole() if at_edge else STEPS, **[*SCALINGS.values()][scaling])
    found, said = chosen(draw(tmp_path, at_edge), trained(tmp_path, steps))
    assert found == steps and len(said) == (steps != STEPS)


@pytest.mark.parametrize("at_edge", [False, True])
def test_a_probe_gets_the_whole_photo_only_if_it_needs_it(at_edge, tmp_path):
    found, said = chosen(draw(tmp_path, at_edge), tiny.network(3), probe=True)
    assert (found.resize, len(said)) == ((0, 1) if at_edge else (37, 0))


def test_what_the_user_gave_stands(tmp_path):
    net = trained(draw(tmp_path, True), replace(STEPS.whole(), **SCALINGS["0 to 1"]))
    assert chosen(tmp_path, net, resize=37)[0].resize == 37
    assert chosen(tmp_path, net, mean=(0.4,) * 3)[0].mean == (0.4,) * 3


def test_a_model_that_depends_on_its_batch_is_refused():
    net = nn.Sequential(nn.BatchNorm2d(3, track_running_stats=False), tiny.network(3))
    with pytest.raises(McbmError, match="depends on the other photos in its batch"):
        load(net, preprocess=SIZE)


def test_a_pruned_module_that_keeps_its_activations_fits(photos, by_default, tmp_path):
    net, pixels = tiny.network(4), torch.randn(2, 3, 32, 32)
    for layer in net.modules():
        if isinstance(layer, nn.Conv2d | nn.Linear):
            prune.l1_unstructured(layer, "weight", 0.3)
    net.kept = {"last": [expected := net.eval()(pixels)]}
    backbone, _ = load(net, preprocess=SIZE)
    torch.testing.assert_close(nn.functional.linear(backbone(pixels), *backbone.head), expected)
    settings = by_default | {"backbone": net, "preprocess": {"size": 32}, "probe": True}
    fitted = mcbm.fit(photos, out=tmp_path, **settings)
    photo = photos / "test/bravo/bravo-test0.png"
    assert mcbm.load(tmp_path, backbone=net).explain(photo).label == fitted.explain(photo).label


@pytest.mark.slow
def test_a_transformer_for_tall_photos_fits(photos, by_default, tmp_path):
    torch.manual_seed(0)
    sizes = {"img_size": (64, 32), "patch_size": 8, "embed_dim": 24, "depth": 1}
    net = timm.create_model("vit_tiny_patch16_224", num_classes=0, **sizes)
    settings = by_default | {"backbone": net, "preprocess": {"size": (64, 32)}}
    fitted = mcbm.fit(photos, out=tmp_path, **settings)
    assert fitted._backbone.shapes["maps"] == (8, 4, 24) and fitted.metrics["accuracy"] > 0.9
