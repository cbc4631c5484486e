"""Many architectures, with tiny random weights, against their own libraries."""

import json
from dataclasses import replace
from random import Random

import pytest
import timm
import torch
import torchvision
import transformers as hf
from pytorchcv.model_provider import get_model
from torch import nn

import mcbm
from mcbm import options, progress
from mcbm.backbones import agreement, zoo
from mcbm.backbones.backbone import Backbone
from mcbm.backbones.loading import load_backbone, open_backbone, save_backbone
from mcbm.backbones.preprocess import Preprocess
from mcbm.backbones.purpose import Purpose
from mcbm.config import BackboneSettings, PreprocessOverrides, Settings
from mcbm.store.run import Folder
from mcbm.workflows.inputs import load_inputs
from tests.support import tiny

# At these sizes every library cuts its crop at the same pixel.
PHOTOS = [
    tiny.picture(colour, Random(0)).resize(size)
    for colour, size in (("blue", (240, 80)), ("red", (70, 210)), ("yellow", (90, 90)))
]
VIT = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
VIT |= {"image_size": 32, "patch_size": 8, "initializer_range": 0.2}
STAGES = {"num_stages": 2, "hidden_sizes": [8, 16], "depths": [1, 1]}
SQUARE, SHORT = {"height": 32, "width": 32}, {"shortest_edge": 32}
CROPPED = {"size": {"shortest_edge": 40}, "crop_size": SQUARE}
DEIT = {"size": {"height": 40, "width": 40}, "crop_size": SQUARE}
LEVIT = {"image_size": 64, "hidden_sizes": [16, 32, 48], "depths": [1] * 3, "key_dim": [8] * 3}
LEVIT_STEPS = {"size": {"shortest_edge": 63}, "crop_size": {"height": 64, "width": 64}}
MOBILEVIT = {"hidden_sizes": [8] * 3, "neck_hidden_sizes": [8] * 6 + [16]}
MOBILEVIT_STEPS = {"size": {"shortest_edge": 144}, "crop_size": {"height": 128, "width": 128}}
POOLFORMER = {"num_encoder_blocks": 2, "hidden_sizes": [8, 16], "depths": [1, 1]}
EFFICIENTNET = {"width_coefficient": 0.1, "depth_coefficient": 0.1, "hidden_dim": 128}
SWIN = {"embed_dim": 8, "depths": [1, 1], "num_heads": [1, 2], "window_size": 4, "image_size": 32}
CLASSIFIER = "ForImageClassification"
TRANSFORMERS = {
    "vit": (f"ViT{CLASSIFIER}", VIT, "ViT", {"size": SQUARE}),
    "grey vit": (
        f"ViT{CLASSIFIER}",
        VIT | {"num_channels": 1},
        "ViT",
        {"size": SQUARE, "image_mean": [0.4], "image_std": [0.2]},
    ),
    "deit": (f"DeiT{CLASSIFIER}", VIT, "DeiT", DEIT),
    "distilled deit": (f"DeiT{CLASSIFIER}WithTeacher", VIT, "DeiT", DEIT),
    "distilled levit": (f"Levit{CLASSIFIER}WithTeacher", LEVIT, "Levit", LEVIT_STEPS),
    "mobilevit": (f"MobileViT{CLASSIFIER}", MOBILEVIT, "MobileViT", MOBILEVIT_STEPS),
    "poolformer": (
        f"PoolFormer{CLASSIFIER}",
        POOLFORMER,
        "PoolFormer",
        {"size": SHORT, "crop_size": SQUARE, "crop_pct": 0.8},
    ),
    "efficientnet": (
        f"EfficientNet{CLASSIFIER}",
        EFFICIENTNET,
        "EfficientNet",
        {
            "size": {"height": 128, "width": 128},
            "rescale_offset": True,
            "rescale_factor": 1 / 127.5,
        },
    ),
    "convnext": (f"ConvNext{CLASSIFIER}", STAGES, "ConvNext", {"size": SHORT, "crop_pct": 0.8}),
    "swin": (f"Swin{CLASSIFIER}", SWIN, "ViT", {"size": SQUARE}),
    "beit": (f"Beit{CLASSIFIER}", VIT, "Beit", {"size": SQUARE}),
    "dinov2": (f"Dinov2{CLASSIFIER}", VIT, "Bit", CROPPED),
}


def load(module=None, photos=PHOTOS, earlier=None, **settings):
    """Return the backbone and the warnings about it."""
    purpose = Purpose(photos, 3, earlier=earlier)
    with progress.collect_warnings() as warnings:
        backbone = load_backbone(
            BackboneSettings(**settings), torch.device("cpu"), module, (), purpose
        )
    return backbone, warnings


def settled(net, pixels):
    """Random weights lose the signal in a deep network, unless batch normalisation has seen it."""
    norms = [m for m in net.modules() if isinstance(m, nn.BatchNorm1d | nn.BatchNorm2d)]
    for module in net.modules():
        if module in norms or isinstance(module, nn.Conv2d):
            module.reset_parameters()
            module.momentum = 1.0
    with torch.no_grad():
        net.train()(pixels)
    for module in norms:  # Three photos understate the variance.
        module.running_var += module.running_var.mean()
    return net.eval().requires_grad_(False)


def save(folder, model, config, processor, steps):
    torch.manual_seed(0)
    kind, processor = getattr(hf, model), getattr(hf, f"{processor}ImageProcessor")(**steps)
    net = kind(kind.config_class(**config, num_labels=3))
    mode = "L" if config.get("num_channels") == 1 else "RGB"
    inputs = processor([photo.convert(mode) for photo in PHOTOS], return_tensors="pt")
    net = settled(net, inputs.pixel_values) if len(inputs) == 1 else net.eval()
    for part in (net, processor):
        part.save_pretrained(folder)
    return net, inputs


def encoded(backbone, photos=PHOTOS):
    return backbone.encode_crops(backbone.spec.preprocess.stack(photos))


def assert_agrees(actual, expected):
    """The error is small beside what tells the photos apart."""
    assert (actual - expected).norm() < 0.06 * (expected - expected.mean(0)).norm()


def assert_is_the_model(backbone, expected, tmp_path):
    save_backbone(backbone, tmp_path / "saved")
    for loaded in (backbone, open_backbone(tmp_path / "saved")):
        values = encoded(loaded)
        logits = nn.functional.linear(values["features"], *loaded.head) if loaded.head else None
        assert_agrees(values["outputs"] if logits is None else logits, expected)
        assert "maps" in values


@pytest.mark.parametrize("name", TRANSFORMERS)
def test_a_transformers_classifier_gives_its_librarys_logits(name, tmp_path):
    net, inputs = save(tmp_path / "m", *TRANSFORMERS[name])
    backbone, warnings = load(backbone=str(tmp_path / "m"))
    assert backbone.head and not warnings
    assert_is_the_model(backbone, net(**inputs).logits, tmp_path)


def test_vit_mae_sees_every_patch_in_its_place(tmp_path):
    net, inputs = save(tmp_path, "ViTMAEModel", VIT, "ViT", {"size": SQUARE})
    backbone, warnings = load(backbone=str(tmp_path))
    net.config.mask_ratio = 0.0
    output = net(**inputs)
    tokens = output.last_hidden_state[:, 1:].take_along_dim(output.ids_restore[..., None], 1)
    assert_agrees(encoded(backbone)["maps"].flatten(1, 2), tokens)
    assert not warnings


@pytest.mark.parametrize("model", ["Siglip2Model", "Siglip2VisionModel"])
def test_naflex_gives_its_librarys_embedding_of_a_square_photo(model, tmp_path):
    vision = {k: v for k, v in VIT.items() if k != "image_size"} | {"num_patches": 16}
    text = {k: v for k, v in VIT.items() if "image" not in k and "patch" not in k}
    both = {"vision_config": vision, "text_config": text | {"vocab_size": 9}}
    steps = {"patch_size": 8, "max_num_patches": 16}
    net, _ = save(tmp_path, model, vision if "Vision" in model else both, "Siglip2", steps)
    with pytest.raises(mcbm.McbmError, match="keeps each photo's shape"):
        load(backbone=str(tmp_path))
    squares = [photo.resize((50, 50)) for photo in PHOTOS]
    backbone, warnings = load(photos=squares, backbone=str(tmp_path))
    inputs = hf.Siglip2ImageProcessor(**steps)(squares, return_tensors="pt")
    expected = getattr(net, "get_image_features", net)(**inputs).pooler_output
    assert_agrees(encoded(backbone, squares)["features"], expected)
    assert backbone.shapes["maps"] == (4, 4, 16) and not warnings


def timm_pixels(net):
    steps = timm.data.create_transform(**timm.data.resolve_model_data_config(net))
    return torch.stack([steps(photo) for photo in PHOTOS])


TIMM_VIT = {"embed_dim": 12, "depth": 1, "img_size": 32}


@pytest.mark.parametrize(
    ("name", "arguments", "steps"),
    [
        ("test_resnet", {}, {}),
        ("test_efficientnet", {}, {"crop_mode": "squash"}),
        ("test_convnext", {}, {"crop_mode": "squash", "crop_pct": 1.0}),
        ("deit_tiny_distilled_patch16_224", TIMM_VIT, {"input_size": (3, 32, 32)}),
    ],
)
def test_a_timm_classifier_gives_its_librarys_logits(name, arguments, steps, tmp_path):
    torch.manual_seed(0)
    steps = {"input_size": (3, 64, 64), "crop_pct": 0.8} | steps
    net = timm.create_model(name, num_classes=3, pretrained_cfg_overlay=steps, **arguments)
    net = settled(net, pixels := timm_pixels(net))
    timm.models._hub.save_for_hf(net, tmp_path / "m", model_args=arguments, safe_serialization=True)
    backbone, warnings = load(backbone=str(tmp_path / "m"))
    assert backbone.head and not warnings
    assert_is_the_model(backbone, net(pixels), tmp_path)


def test_a_timm_model_that_transformers_saved(tmp_path):
    steps = {"input_size": (3, 64, 64), "crop_pct": 0.8}
    net = timm.create_model("test_resnet", num_classes=5, pretrained_cfg_overlay=steps)
    timm.models._hub.save_for_hf(net, tmp_path / "timm", safe_serialization=True)
    config = json.loads((tmp_path / "timm/config.json").read_text()) | {"model_args": None}
    (tmp_path / "timm/config.json").write_text(json.dumps(config))
    wrapped = hf.AutoModelForImageClassification.from_pretrained(
        tmp_path / "timm",
        id2label=dict(enumerate("abc")),
        num_labels=3,
        ignore_mismatched_sizes=True,
    )
    wrapped = settled(wrapped, pixels := timm_pixels(net))
    wrapped.save_pretrained(tmp_path / "m")
    assert json.loads((tmp_path / "m/config.json").read_text())["model_args"] is None
    backbone, warnings = load(backbone=str(tmp_path / "m"))
    assert backbone.spec.classes == list("abc") and not warnings
    assert_is_the_model(backbone, wrapped(pixels).logits, tmp_path)
    assert load(wrapped)[0].spec.preprocess == backbone.spec.preprocess


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("googlenet", {"transform_input": True, "aux_logits": False, "init_weights": False}),
        ("squeezenet1_1", {}),
    ],
)
def test_torchvision_with_the_users_weights(name, arguments, tmp_path):
    torch.manual_seed(0)
    steps = next(iter(torchvision.models.get_model_weights(name))).transforms()
    net = torchvision.models.get_model(name, num_classes=3, **arguments)
    net = settled(net, pixels := torch.stack([steps(photo) for photo in PHOTOS]))
    torch.save(net.state_dict(), tmp_path / "w.pt")
    backbone, _ = load(backbone=f"torchvision:{name}", weights=tmp_path / "w.pt", photos=())
    assert_is_the_model(backbone, net(pixels), tmp_path)


def test_pytorchcv_models_of_cifar_get_its_statistics_and_the_whole_photo(tmp_path):
    torch.save(get_model("resnet20_cifar10").state_dict(), tmp_path / "w.pt")
    backbone, _ = load(backbone="pytorchcv:resnet20_cifar10", weights=tmp_path / "w.pt")
    assert backbone.spec.preprocess == Preprocess(
        (32, 32), 0, (0.4914, 0.4822, 0.4465), (0.2023, 0.1994, 0.2010)
    )


@pytest.mark.parametrize(
    "slip", [{"resize": 34}, {"network_takes": "BGR"}, {"square": False}, {"std": (0.4,) * 3}]
)
def test_the_guard_sees_each_kind_of_slip(slip, tmp_path):
    save(tmp_path, *TRANSFORMERS["deit"])
    right, transform = load(backbone=str(tmp_path))[0], zoo.build(str(tmp_path), None).transform
    wrong = replace(right.spec, preprocess=replace(right.spec.preprocess, **slip))
    assert "pixels differ" in agreement.difference(Backbone(right.net, wrong), transform, PHOTOS)


def test_steps_that_cannot_be_followed_stop_the_fit_unless_they_are_overridden():
    overlay = {"input_size": (3, 64, 64), "crop_mode": "border"}
    net = timm.create_model("test_resnet", pretrained_cfg_overlay=overlay)
    with pytest.raises(mcbm.McbmError, match="prepares photos differently"):
        load(net)
    assert not load(net, preprocess=PreprocessOverrides(resize=0))[1]


def test_a_processor_that_pads_is_reproduced(tmp_path):
    tiny.save_backbone(tmp_path)
    (processor := hf.MobileViTImageProcessor()).save_pretrained(tmp_path)
    backbone, warnings = load(backbone=str(tmp_path))
    steps, photos = backbone.spec.preprocess, [*PHOTOS, PHOTOS[0].resize((300, 300))]
    ours = steps.for_network(steps.normalise(steps.stack(photos)))
    theirs = processor(photos, return_tensors="pt").pixel_values
    assert 255 * (ours - theirs).abs().mean() < 2 and not warnings
    assert not ours[-1, :, :16].any() and steps.box((300, 300))[0] == pytest.approx(-16 / 224)


def test_a_network_that_is_random_in_eval_mode_is_refused():
    class Noisy(nn.Module):
        def forward(self, features):
            return nn.functional.dropout(features, training=True)

    with pytest.raises(mcbm.McbmError, match="other features each time"):
        load(nn.Sequential(tiny.network(), Noisy()))


def test_a_refit_corrects_a_runs_preprocessing_unless_it_has_paid_answers(
    photos, quick, tmp_path, monkeypatch
):
    net, _ = save(tmp_path / "m", *TRANSFORMERS["deit"])
    settings = quick | {"backbone": str(tmp_path / "m"), "probe": True, "controls": False}
    released = Preprocess((32, 32), 32, (0.5,) * 3, (0.5,) * 3, "bicubic")
    with monkeypatch.context() as patch:
        patch.setattr("mcbm.backbones.processors.measure", lambda *_: released)
        patch.setattr(agreement, "check_same", lambda *_: None)
        mcbm.fit(photos, out=tmp_path / "run", **settings | {"sae": quick["sae"] | {"epochs": 5}})

    def again():
        given, run = options.resolve(Settings, settings), Folder(tmp_path / "run")
        with progress.collect_warnings() as warnings:
            return load_inputs(photos, given, run, torch.device("cpu"))[1].spec.preprocess, warnings

    assert again() == (replace(released, resize=40, square=True), [])
    tiny.pay_for_an_answer(tmp_path / "run")
    steps, warnings = again()
    assert steps == released and "fit to a new --out" in warnings[0]
    net.classifier.bias += 1
    net.save_pretrained(tmp_path / "m")
    assert again() == (replace(released, resize=40, square=True), [])
