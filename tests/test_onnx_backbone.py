"""A user's ONNX file as the black box, and the files of other frameworks."""

import zipfile
from functools import partial

import onnx
import pytest
import torch
from onnxruntime.quantization import QuantType, quantize_dynamic, quantize_static
from onnxruntime.transformers.float16 import convert_float_to_float16
from PIL import Image
from torch import nn
from torch.nn import functional
from transformers import ViTImageProcessor

import mcbm
from mcbm import McbmError
from mcbm import runtime as mcbm_runtime
from mcbm.backbones.own_head import head_order
from mcbm.backbones.preprocess import Preprocess
from mcbm.config import PreprocessOverrides
from tests.support import tiny
from tests.test_architectures import load

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")


class Net(nn.Module):
    def __init__(self, form="plain"):
        super().__init__()
        torch.manual_seed(0)
        self.form, self.first = form, nn.Conv2d(3, 8, 3, 2, 1)
        self.second, self.head = nn.Conv2d(8, 24, 3, 2, 1), nn.Linear(24, 4)

    def maps(self, x):
        x = x.permute(0, 3, 1, 2) if self.form == "channels last" else x
        return self.second(self.first(x).relu()).relu()

    def forward(self, x):
        maps = self.maps(x)
        if self.form == "channels last":
            return self.head(maps.permute(0, 2, 3, 1).mean((1, 2))).softmax(1)
        if self.form == "tokens":
            return self.head(maps.flatten(2).transpose(1, 2).mean(1))
        if self.form == "convolution":
            scores = functional.conv2d(maps, self.head.weight[..., None, None], self.head.bias)
            return scores.relu().mean((2, 3))
        return maps.mean((2, 3)) if self.form == "headless" else self.head(maps.mean((2, 3)))


def export(net, path, opset=13, dynamic=False):
    shape = (1, 32, 32, 3) if net.form == "channels last" else (1, 3, 32, 32)
    axes = {"input_names": ["x"], "dynamic_axes": {"x": [0]} if dynamic else None}
    torch.onnx.export(
        net.eval(), (torch.zeros(shape),), path, dynamo=False, opset_version=opset, **axes
    )
    return str(path)


@pytest.mark.parametrize("form", ["plain", "channels last", "tokens", "convolution", "headless"])
def test_its_features_maps_and_outputs_are_the_networks_own(form, tmp_path):
    net, pixels = Net(form), torch.randn(3, 3, 32, 32)
    backbone, _ = load(backbone=export(net, tmp_path / "m.onnx", dynamic=form == "tokens"))
    given = pixels.permute(0, 2, 3, 1) if form == "channels last" else pixels
    encoded, maps = backbone.encode(pixels, backbone.finer), net.maps(given).permute(0, 2, 3, 1)
    torch.testing.assert_close(encoded["maps"], maps)
    torch.testing.assert_close(encoded["features"], maps.mean((1, 2)))
    assert encoded["finer"].shape == (3, 16, 16, 8)
    if form in ("convolution", "headless"):
        assert backbone.head is None
        torch.testing.assert_close(encoded["outputs"], net(given))
    else:
        torch.testing.assert_close(backbone.head, (net.head.weight, net.head.bias))


def trained(net, photos, steps):
    files = sorted(photos.glob("train/*/*"))
    pixels = steps.normalise(steps.stack(list(map(Image.open, files))))
    pixels = pixels.permute(0, 2, 3, 1) if net.form == "channels last" else pixels
    labels = torch.tensor([list(tiny.CLASSES).index(file.parent.name) for file in files])
    optimiser = torch.optim.Adam(net.parameters(), 0.01)
    for _ in range(60):
        optimiser.zero_grad()
        functional.cross_entropy(net.head(net.maps(pixels).mean((2, 3))), labels).backward()
        optimiser.step()
    return net


@pytest.mark.slow
def test_a_fit_explains_it_without_the_file_and_exports(photos, by_default, tmp_path):
    net = trained(Net("channels last"), photos, Preprocess((32, 32), 37))
    file, run = export(net, tmp_path / "m.onnx", opset=11), tmp_path / "run"
    metrics = mcbm.fit(photos, out=run, **by_default | {"backbone": file}).metrics
    assert metrics["grounded"] and mcbm.load(run)._backbone.head[0].shape == (4, 24)
    assert metrics["accuracy"] > 0.9 and metrics["black_box"]["accuracy"] > 0.9
    (tmp_path / "m.onnx").unlink()
    mcbm.Run(run).export_onnx(tmp_path / "out.onnx")
    photo = photos / "test/bravo/bravo-test0.png"
    ours, shipped = (
        loaded.explain(photo)
        for loaded in (mcbm.load(run), mcbm_runtime.load(tmp_path / "out.onnx"))
    )
    assert ours.label == shipped.label == "bravo"
    sizes = ([c.contribution for c in why.contributions] for why in (ours, shipped))
    assert next(sizes) == pytest.approx(next(sizes), abs=0.02)


class Distilled(Net):
    def __init__(self):
        super().__init__()
        self.other = nn.Linear(24, 4)

    def halves(self, x):
        return self.maps(x).mean((2, 3)), self.maps(x).amax((2, 3))

    def forward(self, x):
        first, second = self.halves(x)
        return (self.head(first) + self.other(second)) / 2


@pytest.mark.parametrize("opset", [13, 18])
def test_both_heads_of_a_distilled_model_are_read(opset, tmp_path):
    net, pixels = Distilled(), torch.randn(3, 3, 32, 32)
    backbone, _ = load(backbone=export(net, tmp_path / "m.onnx", opset))
    torch.testing.assert_close(features := backbone(pixels), torch.cat(net.halves(pixels), 1))
    torch.testing.assert_close(functional.linear(features, *backbone.head), net(pixels))


class Calibration:
    def __init__(self):
        self.left = iter(torch.randn(20, 1, 3, 32, 32).numpy())

    def get_next(self):
        return next(({"x": pixels} for pixels in self.left), None)


def in_float16(file, out):
    model = convert_float_to_float16(onnx.load(file), keep_io_types=True)
    onnx.save(model, out)


ROUNDED = {
    "dynamic": partial(quantize_dynamic, weight_type=QuantType.QUInt8),
    "static": lambda file, out: quantize_static(file, out, Calibration()),
    "float16": in_float16,
}


@pytest.mark.parametrize("how", ROUNDED)
def test_a_rounded_model_gives_the_features_before_its_head(how, tmp_path):
    net, pixels = Net(), torch.randn(3, 3, 32, 32)
    ROUNDED[how](export(net, tmp_path / "m.onnx"), tmp_path / "r.onnx")
    backbone, _ = load(backbone=str(tmp_path / "r.onnx"))
    torch.testing.assert_close(backbone(pixels), net.maps(pixels).mean((2, 3)), atol=0.02, rtol=0)
    assert head_order(backbone, [*"abcd"], None) == [0, 1, 2, 3]


class Labelling(Net):
    def forward(self, x):
        scores = super().forward(x)
        return scores.argmax(1) if self.form == "label" else (scores.argmax(1), scores)


def test_an_integer_output_is_passed_over_or_refused(tmp_path):
    assert load(backbone=export(Labelling(), tmp_path / "m.onnx"))[0].head[0].shape == (4, 24)
    with pytest.raises(McbmError, match="outputs are integers"):
        load(backbone=export(Labelling("label"), tmp_path / "m.onnx"))


def test_an_open_size_is_read_or_asked_for(tmp_path):
    file, axes = tmp_path / "m.onnx", {"input_names": ["x"], "dynamic_axes": {"x": [0, 2, 3]}}
    torch.onnx.export(Net(), (torch.zeros(1, 3, 32, 32),), file, dynamo=False, **axes)

    def steps(**given):
        return load(backbone=str(file), preprocess=PreprocessOverrides(**given))[0].spec.preprocess

    with pytest.raises(McbmError, match=r"any size.*--preprocess\.size"):
        steps()
    assert steps(size=40).size == (40, 40) and steps(size=(48, 24)).size == (48, 24)
    (tmp_path / "config.json").write_text('{"pretrained_cfg": {"input_size": [3, 56, 56]}}')
    assert steps().size == (56, 56)
    (tmp_path / "config.json").write_text('{"model_type": "vit", "image_size": 44}')
    assert steps().size == (44, 44)
    ViTImageProcessor(size={"height": 36, "width": 36}).save_pretrained(tmp_path)
    assert steps() == Preprocess((36, 36), 0, (0.5,) * 3, (0.5,) * 3)
    onnx.helper.set_model_props(model := onnx.load(file), {"imgsz": "[64, 64]"})
    onnx.save(model, file)
    assert steps().size == (64, 64)


@pytest.mark.parametrize("as_file", [False, True])
def test_a_dense_layer_on_a_large_map_is_not_taken_for_features(as_file, tmp_path):
    net = nn.Sequential(nn.Conv2d(3, 40, 3, 2, 1), nn.ReLU(), nn.Flatten(), nn.Linear(10240, 3))
    net.form, pixels = "plain", torch.randn(2, 3, 32, 32)
    given = {"backbone": export(net, tmp_path / "m.onnx")} if as_file else {"module": net}
    encoded = load(**given, preprocess=PreprocessOverrides(size=32))[0].encode(pixels)
    torch.testing.assert_close(encoded["features"], net[:2](pixels).mean((2, 3)))
    torch.testing.assert_close(encoded["outputs"], net(pixels))


def test_ultralytics_states_its_classes_and_its_task(tmp_path):
    model = onnx.load(file := export(Net(), tmp_path / "m.onnx"))
    said = {"author": "Ultralytics", "task": "classify", "names": str(dict(enumerate("dcba")))}
    onnx.helper.set_model_props(model, said), onnx.save(model, file)
    spec = load(backbone=file)[0].spec
    assert spec.classes == [*"dcba"] and spec.preprocess == Preprocess(
        (32, 32), 32, (0,) * 3, (1,) * 3
    )
    onnx.helper.set_model_props(model, said | {"task": "detect"}), onnx.save(model, file)
    with pytest.raises(McbmError, match="trained to detect"):
        load(backbone=file)


def zipped(path, files):
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in files.items():
            archive.writestr(name, content)


def program():
    return torch.export.export(tiny.network(4), (torch.zeros(1, 3, 32, 32),))


FOREIGN = {
    "TorchScript": ("m.pt", lambda path: torch.jit.script(tiny.network(4)).save(path)),
    "torch.export": ("m.pt2", lambda path: torch.export.save(program(), path)),
    "Keras": ("m.keras", lambda path: zipped(path, {"config.json": "{}"})),
    "Ultralytics": ("b.pt", lambda path: zipped(path, {"b/data.pkl": "cultralytics.nn.tasks\n"})),
}


@pytest.mark.parametrize("kind", FOREIGN)
def test_another_frameworks_file_is_named_with_the_line_that_exports_it(kind, tmp_path):
    name, save = FOREIGN[kind]
    save(path := tmp_path / name)
    for given in ({"backbone": str(path)}, {"backbone": "torchvision:resnet18", "weights": path}):
        with pytest.raises(McbmError, match=rf"(?s)is a {kind} model.*\n.*{name}.*onnx") as raised:
            load(**given)
    if kind.lower().startswith("torch"):
        line = str(raised.value).split("\n")[1].replace("model.onnx", str(tmp_path / "m.onnx"))
        eval(line.strip())
        assert load(backbone=str(tmp_path / "m.onnx"))[0].head[0].shape == (4, 24)


def test_such_an_object_is_named_too_and_so_is_a_damaged_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for model in (program().module(), torch.jit.script(tiny.network(4))):
        with pytest.raises(McbmError, match=r"is a (torch\.export|TorchScript) model") as raised:
            load(model)
        line = str(raised.value).split("\n")[1].strip()
        eval(line, {"torch": torch, "model": model, "exported_program": program()})
        assert load(backbone="model.onnx")[0].head[0].shape == (4, 24)
    (tmp_path / "m.onnx").write_text("version https://git-lfs")
    with pytest.raises(McbmError, match=r"m\.onnx cannot be used as an ONNX model"):
        load(backbone=str(tmp_path / "m.onnx"))


@pytest.mark.parametrize("library", ["keras", "ultralytics"])
def test_another_frameworks_model_is_named_although_it_is_a_torch_module(library):
    base = type("Model", (torch.nn.Module,), {"__module__": f"{library}.model", "predictor": None})
    with pytest.raises(McbmError, match=rf"(?s)is a {library.title()} model.*model\.export"):
        load(type("Mine", (base,), {})())
