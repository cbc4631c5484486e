"""Every backbone's maps are in reading order, or are not used."""

import pytest
import timm
import torch
import torchvision
from torch import nn

from mcbm.config import PreprocessOverrides
from tests.test_architectures import load


class Tokens(nn.Module):
    """Its 36 tokens come in any `order`; with none, each mixes all places."""

    def __init__(self, order):
        super().__init__()
        torch.manual_seed(0)
        self.embed, self.tokens, self.head = nn.Conv2d(3, 8, 8, 8), nn.ReLU(), nn.Linear(8, 3)
        self.register_buffer("mix", torch.randn(36, 36) if order is None else torch.eye(36)[order])

    def forward(self, x):
        return self.head(self.tokens(self.mix @ self.embed(x).flatten(2).mT).mean(1))


@pytest.mark.parametrize("seed", range(3))
def test_any_order_of_tokens_is_undone(seed):
    order = torch.randperm(36, generator=torch.Generator().manual_seed(seed))
    net, pixels = Tokens(order), torch.randn(2, 3, 48, 48)
    maps = load(net, preprocess=PreprocessOverrides(size=48))[0].encode(pixels)["maps"]
    torch.testing.assert_close(maps, net.embed(pixels).relu().permute(0, 2, 3, 1))


def test_tokens_without_places_give_no_maps_and_a_warning():
    backbone, warnings = load(Tokens(None), preprocess=PreprocessOverrides(size=48))
    assert "maps" not in backbone.shapes and "whole photo" in warnings[0]


NETS = {
    "swin": lambda: torchvision.models.SwinTransformer([4, 4], 8, [1] * 4, [1] * 4, [7, 7]),
    "hiera": lambda: timm.create_model("hiera_tiny_224", embed_dim=8, stages=(1, 1, 1, 1)),
    "resnet": lambda: timm.create_model("resnet10t"),
}


@pytest.mark.parametrize("name", NETS)
def test_both_maps_are_square_and_answer_where_the_photo_changed(name):
    torch.manual_seed(0)
    backbone, warnings = load(NETS[name](), photos=())
    pixels = torch.zeros(2, 3, 224, 224)
    pixels[1, :, 32:64, 160:192] = 2
    encoded = backbone.encode(pixels, backbone.finer)
    for role, side in (("maps", 7), ("finer", 14)):
        assert encoded[role].shape[1:3] == (side, side)
        row, column = divmod(int(encoded[role].diff(dim=0).norm(dim=3).argmax()), side)
        assert ((row + 0.5) / side, (column + 0.5) / side) == pytest.approx((0.21, 0.79), abs=0.16)
    assert not warnings
