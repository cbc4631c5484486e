import pytest
import safetensors.torch
import timm
import torch
import torchvision
import transformers
from pytorchcv.model_provider import get_model
from torch import nn

import mcbm
from mcbm.backbones.loading import load_backbone, open_backbone, save_backbone
from mcbm.config import BackboneSettings, Compute, DataSettings, PreprocessOverrides
from mcbm.data.dataset import load_dataset
from mcbm.features.extract import Extractor
from tests.support import tiny

CPU = torch.device("cpu")
SMALL = {
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}


def load(module=None, **settings):
    return load_backbone(BackboneSettings(**settings), CPU, module)


def check(backbone, reference, tmp_path):
    """Features and head give the network's own logits, also after saving; and there is a map."""
    pixels = torch.randn(2, 3, *backbone.spec.preprocess.size)
    save_backbone(backbone, tmp_path / "saved")
    for loaded in (backbone, open_backbone(tmp_path / "saved")):
        logits = nn.functional.linear(loaded(pixels), *loaded.head)
        torch.testing.assert_close(logits, reference(pixels), atol=1e-3, rtol=1e-3)
        assert loaded.shapes["maps"][0] == loaded.shapes["maps"][1] > 1
        assert loaded.fingerprint == backbone.fingerprint


@pytest.mark.parametrize(
    ("name", "build"),
    [
        ("torchvision:resnet18", lambda: torchvision.models.resnet18(num_classes=3)),
        ("mobilenet_v3_small", lambda: torchvision.models.mobilenet_v3_small(num_classes=3)),
        ("pytorchcv:resnet18_cub", lambda: get_model("resnet18_cub")),
        ("timm:test_vit", lambda: timm.create_model("test_vit", num_classes=3)),
    ],
)
def test_library_models_with_the_users_weights(name, build, tmp_path):
    net = build().eval()
    torch.save(
        {"state_dict": {f"module.{k}": v for k, v in net.state_dict().items()}}, tmp_path / "w.pt"
    )
    check(load(backbone=name, weights=tmp_path / "w.pt"), net, tmp_path)


def test_a_timm_folder(tmp_path):
    net = timm.create_model("test_convnext", num_classes=5).eval()
    timm.models._hub.save_for_hf(net, tmp_path / "m", safe_serialization=True)
    check(load(backbone=str(tmp_path / "m")), net, tmp_path)


def test_a_transformers_folder_and_other_weights_for_it(tmp_path):
    def vit(labels):
        config = transformers.ViTConfig(
            **SMALL, image_size=32, patch_size=8, id2label=dict(enumerate(labels))
        )
        return transformers.ViTForImageClassification(config).eval()

    first, second = vit("xy"), vit("abc")
    first.save_pretrained(tmp_path / "m")
    transformers.ViTImageProcessor(size={"height": 32, "width": 32}).save_pretrained(tmp_path / "m")
    assert load(backbone=str(tmp_path / "m")).spec.classes == ["x", "y"]
    safetensors.torch.save_file(second.state_dict(), tmp_path / "w.safetensors")
    backbone = load(backbone=str(tmp_path / "m"), weights=tmp_path / "w.safetensors")
    check(backbone, lambda pixels: second(pixels).logits, tmp_path)


def test_the_layer_and_preprocessing_are_settable():
    net = torchvision.models.resnet18()
    early = load(net, layer="layer2", preprocess=PreprocessOverrides(size=64))
    assert early.shapes == {"features": (128,), "outputs": (1000,), "maps": (8, 8, 128)}
    assert early.head is None and load(net, layer="avgpool").head is not None
    assert net.training, "the user's module is left as it was"


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"backbone": "resnet81"}, "Unknown backbone 'resnet81'"),
        ({"backbone": "torchvision:resnet81"}, "no backbone 'resnet81'"),
        ({"backbone": "tests.support.tiny:nothing"}, "could not be built"),
        ({"backbone": "tests.support.tiny:network", "layer": "9"}, "no layer '9'"),
        ({"backbone": "someone/model"}, "could not be downloaded"),
    ],
)
def test_mistakes_are_named(settings, cause, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    with pytest.raises(mcbm.McbmError, match=cause):
        load(**settings)


def test_pickled_models_and_foreign_weights_are_refused(tmp_path):
    torch.save(tiny.network(), tmp_path / "whole.pt")
    torch.save(nn.Linear(2, 2).state_dict(), tmp_path / "other.pt")
    for name, cause in (("whole.pt", "state_dict"), ("other.pt", "do not fit")):
        with pytest.raises(mcbm.McbmError, match=cause):
            load(tiny.network(), weights=tmp_path / name)


def trained(photos, order):
    """A classifier whose outputs are the classes in the given order."""
    net, dataset = tiny.network(4), load_dataset(photos, DataSettings(), 0)
    features = Extractor(load(net), Compute(), "it")(dataset.photos)
    means = torch.stack(
        [features[dataset.labels == dataset.classes.index(c)].mean(0) for c in order]
    )
    net[-1].load_state_dict({"weight": 20 * means, "bias": -10 * means.square().sum(1)})
    return net


@pytest.mark.parametrize(
    "order", [["bravo", "charlie", "delta", "alfa"], ["bravo", "alfa", "charlie", "delta"]]
)
def test_an_own_head_in_another_order_stops_until_the_order_is_given(
    order, photos, quick, tmp_path
):
    settings = quick | {"backbone": trained(photos, order), "out": tmp_path / "run"}
    with pytest.raises(mcbm.McbmError, match="--classes"):
        mcbm.fit(photos, **settings)
    (tmp_path / "order.txt").write_text("\n".join(order))
    metrics = mcbm.fit(photos, **settings, classes=tmp_path / "order.txt").metrics
    assert metrics["black_box_kind"] == "own head" and metrics["black_box"]["accuracy"] > 0.9


def test_an_earlier_layer_still_compares_with_the_whole_model(photos, quick, tmp_path):
    settings = quick | {"backbone": trained(photos, tiny.CLASSES), "layer": "0"}
    metrics = mcbm.fit(photos, out=tmp_path / "run", **settings).metrics
    assert metrics["black_box_kind"] == "own head" and metrics["black_box"]["accuracy"] > 0.9


def test_bfloat16_features_stay_close(photos):
    dataset, backbone = load_dataset(photos, DataSettings(), 0), load(tiny.network())
    exact, rough = (
        Extractor(backbone, Compute(precision=p), "it")(dataset.photos)
        for p in ("auto", "bfloat16")
    )
    assert 0 < (exact - rough).norm() < 0.02 * exact.norm()
