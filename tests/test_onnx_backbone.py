"""A user's ONNX file as the black box, and the files of other frameworks."""

import zipfile

import onnx
import pytest
import torch
from PIL import Image
from torch import nn
from torch.nn import functional

import mcbm
from mcbm import McbmError
from mcbm import runtime as mcbm_runtime
from mcbm.backbones.preprocess import Preprocess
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


def test_a_wrong_guess_at_the_scaling_stops_the_fit(photos, quick, tmp_path):
    net = trained(Net(), photos, Preprocess((32, 32), 37, (0.0,) * 3, (1.0,) * 3))
    with torch.no_grad():
        net.first.weight /= 255
    settings = quick | {"backbone": export(net, tmp_path / "m.onnx")}
    with pytest.raises(McbmError, match=r"0 to 255.*--preprocess.std 0.0039"):
        mcbm.fit(photos, out=tmp_path / "run", **settings)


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


def test_such_an_object_is_named_too_and_so_is_a_damaged_file(tmp_path):
    for model in (program().module(), torch.jit.script(tiny.network(4))):
        with pytest.raises(McbmError, match=r"is a (torch\.export|TorchScript) model"):
            load(model)
    (tmp_path / "m.onnx").write_text("version https://git-lfs")
    with pytest.raises(McbmError, match=r"m\.onnx cannot be used as an ONNX model"):
        load(backbone=str(tmp_path / "m.onnx"))
