"""What differs between devices, as far as a CPU can stand in for them."""

import pytest
import torch
from torch import nn

import mcbm
from mcbm import maths, sparse
from mcbm.backbones.batches import decode_batch
from mcbm.backbones.loading import load_backbone
from mcbm.config import BackboneSettings, Compute, DataSettings, PreprocessOverrides
from mcbm.data.dataset import load_dataset
from mcbm.features.extract import Extractor, encode_batch
from mcbm.sparse.problem import Problem
from mcbm.sparse.solver import solve_from
from tests.support import tiny

CPU = torch.device("cpu")


def classes_in_noise(rows=200):
    x = torch.randn(rows, 6, generator=maths.generator(0))
    return x, x[:, :3].argmax(1)


def test_a_head_for_mps_is_solved_on_the_cpu():
    x, y = classes_in_noise()
    head = solve_from(Problem(x, y, device=torch.device("mps")), None, 0.02, 0.99, 1e-3, 200)
    assert torch.equal(head.weight, sparse.solve(x, y, 0.02).weight)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_the_measures_and_the_search_take_half_precision(dtype):
    x, y = classes_in_noise()
    x, weight = x.to(dtype), x[:6, :3].to(dtype)
    assert sparse.ncc(x, weight) == sparse.ncc(x.double(), weight.double())
    assert torch.equal(sparse.fit_to_ncc(x, y, 2).weight, sparse.fit_to_ncc(x.float(), y, 2).weight)


def test_features_go_to_the_device_once_as_far_as_they_fit(monkeypatch):
    x, _ = classes_in_noise(maths.CHUNK + 10)

    def fit():
        starts = []

        class Stored:
            def __len__(self):
                return len(x)

            def __getitem__(self, rows):
                return starts.append(rows.start) or x[rows]

        def loss(rows, output):
            return (output - x[rows, :1]).square().sum() / 2, output - x[rows, :1]

        return maths.Whitener(x, CPU).fit(Stored(), 1, loss, 1e-6, 20)[0], starts

    weight, starts = fit()
    assert starts == [0, maths.CHUNK] and weight[0] == pytest.approx(torch.eye(6)[0], abs=1e-3)
    monkeypatch.setitem(maths._RESIDENT_BELOW, "cpu", 4 * 6 * maths.CHUNK)
    again, starts = fit()
    assert starts.count(0) == 1 < starts.count(maths.CHUNK) and torch.equal(again, weight)


class SmallMemory(nn.Module):
    def __init__(self, most):
        super().__init__()
        self.most, self.refused = most, 0

    def forward(self, pixels):
        if len(pixels) > self.most:
            self.refused += 1
            raise torch.OutOfMemoryError("CUDA out of memory.")
        return pixels


def small(*layers):
    settings = BackboneSettings(preprocess=PreprocessOverrides(size=32))
    return load_backbone(settings, CPU, nn.Sequential(*layers))


def test_the_batch_is_halved_until_it_fits_and_then_stays(photos):
    listed = load_dataset(photos, DataSettings(), 0).photos
    tight = small(SmallMemory(5), tiny.network())
    roomy = Extractor(small(tiny.network()), Compute(), "it")
    torch.testing.assert_close(Extractor(tight, Compute(), "it")(listed), roomy(listed))
    assert tight.net[0].refused == 2
    tight.net[0].most = 0
    with pytest.raises(mcbm.McbmError, match="too little memory for even one photo"):
        encode_batch(tight, decode_batch(tight, listed.take(range(4))), ["features"])


def test_a_network_is_traced_on_the_device_that_it_will_run_on(monkeypatch):
    seen = []

    def stop(net, pixels, *_):
        seen.extend([next(net.parameters()).device.type, pixels.device.type])
        raise InterruptedError

    monkeypatch.setattr("mcbm.backbones.purpose.find_taps", stop)
    with pytest.raises(InterruptedError):
        load_backbone(BackboneSettings(), torch.device("meta"), tiny.network())
    assert seen == ["meta", "meta"]


class Offset(nn.Module):
    def __init__(self, by):
        super().__init__()
        self.by = by

    def forward(self, features):
        return features + self.by


@pytest.mark.parametrize(
    ("precision", "annotator", "used"),
    [("auto", False, "float32"), ("auto", True, "bfloat16"), ("bfloat16", False, "bfloat16")],
)
def test_only_the_annotator_is_rounded_unasked(precision, annotator, used, monkeypatch):
    monkeypatch.setattr("mcbm.backbones.backbone.has_fast_bfloat16", lambda _: True)
    monkeypatch.setattr("mcbm.backbones.backbone._LARGE", 0)
    extract = Extractor(small(tiny.network()), Compute(precision=precision), "it", annotator)
    assert extract.rounded.precision == used


def test_a_ray_client_address_is_refused_before_any_connection(photos):
    extract = Extractor(small(tiny.network(), Offset(7)), Compute(ray="ray://127.0.0.1:1"), "it")
    with pytest.raises(mcbm.McbmError, match="--ray auto"):
        extract(load_dataset(photos, DataSettings(), 0).photos)
