"""Photos of 12 bits in 16, and photos that a centre crop would cut."""

import json
import shutil
import struct
import zlib
from functools import partialmethod
from random import Random

import numpy as np
import onnxruntime
import pytest
import torch
from PIL import Image

import mcbm
from mcbm import options, progress
from mcbm.config import DataSettings, Settings
from mcbm.data.dataset import load_dataset
from mcbm.data.scale import announce
from mcbm.features.extract import Extractor
from mcbm.runtime.images import open_image, traits
from mcbm.runtime.reading import depth_holding
from mcbm.store.run import Folder
from mcbm.workflows.inputs import load_inputs
from tests.support import tiny

CLEAN = tiny.picture("red", Random(0))


def widened(image, bits):
    return np.rint(np.asarray(image) * ((2**bits - 1) / 255)).astype(np.uint16)


def colour_png(values, path):
    """Pillow cannot write 16-bit colour."""

    def chunk(kind, body):
        return (
            struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))
        )

    header = struct.pack(">IIBBBBB", *values.shape[1::-1], 16, 2, 0, 0, 0)
    rows = zlib.compress(b"".join(b"\0" + row.astype(">u2").tobytes() for row in values))
    parts = (chunk(b"IHDR", header), chunk(b"IDAT", rows), chunk(b"IEND", b""))
    path.write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(parts))


def colour_tiff(values, path, order="<", deflate=False):
    pixels = values.astype(f"{order}u2").tobytes()
    pixels = zlib.compress(pixels) if deflate else pixels
    tags = {256: values.shape[1], 257: len(values), 258: 16, 259: 8 if deflate else 1, 262: 2}
    tags |= {273: 8 + 2 + 12 * 9 + 4, 277: 3, 278: len(values), 279: len(pixels)}
    table = b"".join(struct.pack(f"{order}HHIHH", tag, 3, 1, n, 0) for tag, n in tags.items())
    start = (b"II" if order == "<" else b"MM") + struct.pack(f"{order}HIH", 42, 8, len(tags))
    path.write_bytes(start + table + bytes(4) + pixels)


WRITERS = {
    "grey.png": lambda values, path: Image.fromarray(values).save(path),
    "grey.tif": lambda values, path: Image.fromarray(values).save(path, compression="tiff_lzw"),
    "grey-float.tif": lambda values, path: Image.fromarray(values.astype("f4")).save(path),
    "colour.png": colour_png,
    "colour.tif": colour_tiff,
    "big-endian.tif": lambda values, path: colour_tiff(values, path, ">"),
    "deflated.tif": lambda values, path: colour_tiff(values, path, ">", deflate=True),
}


@pytest.mark.parametrize("bits", [10, 12, 16])
@pytest.mark.parametrize("name", WRITERS)
def test_a_deep_photo_is_the_same_picture_as_its_8_bit_copy(name, bits, tmp_path):
    clean = CLEAN.convert("L") if "grey" in name else CLEAN
    clean = clean.point(lambda value: min(255, 2 * value))
    WRITERS[name](widened(clean, bits), tmp_path / name)
    assert depth_holding(traits(tmp_path / name).span[1]) == bits
    assert open_image(tmp_path / name, bits=bits).tobytes() == clean.convert("RGB").tobytes()


@pytest.fixture(scope="module")
def deep(photos, tmp_path_factory):
    root = tmp_path_factory.mktemp("deep")
    for path in photos.rglob("*.png"):
        (copy := root / path.relative_to(photos)).parent.mkdir(parents=True, exist_ok=True)
        colour_png(widened(Image.open(path), 12), copy)
    return root


def test_a_dark_photo_gets_the_scale_of_its_data_set(deep, tmp_path):
    root = shutil.copytree(deep, tmp_path / "photos")
    colour_png(np.full((8, 8, 3), 240), root / "train/alfa/dark.png")
    colour_png(np.full((8, 8, 3), 9000), root / "test/alfa/bright.png")
    loaded = load_dataset(root, DataSettings(), 0).photos
    dark = loaded.open(loaded.paths.index(str(root / "train/alfa/dark.png")))
    assert loaded.bits == 12 and dark.getpixel((0, 0)) == (15, 15, 15)
    with progress.collect_warnings() as warnings:
        announce(loaded, seen := len(list(root.glob("train/*/*"))), chosen=False)
        announce(load_dataset(root, DataSettings(bit_depth=16), 0).photos, seen, chosen=True)
    assert "1 photos have values above 4,095" in warnings[0] and "--bit-depth 12" in warnings[1]


def test_a_run_on_12_bits_is_the_run_on_8_and_keeps_its_scale(
    deep, photos, fitted, quick, cli, tmp_path
):
    run, photo = tmp_path / "run", "test/bravo/bravo-test0.png"
    status, _, err = cli("fit", deep, out=run, **quick)
    model, plain = mcbm.load(run), mcbm.load(fitted)
    assert status == 0 and "read as 12-bit" in err and model.concepts == plain.concepts
    expected = plain.predict(photos / photo)[0].concepts
    with progress.collect_warnings() as warnings:
        assert model.predict(deep / photo)[0].concepts == pytest.approx(expected, abs=1e-4)
        assert torch.equal(model.preprocess(deep / photo), plain.preprocess(photos / photo))
        assert model.explain(deep / photo).label == "bravo"
    assert mcbm.Run(run).evaluate(deep)["accuracy"] == plain.metrics["accuracy"] and not warnings
    colour_png(widened(CLEAN, 16), tmp_path / "16.png")
    assert "uses 16 bits, and the run reads 12" in cli("predict", run, tmp_path / "16.png")[2]
    assert "uses 8 bits" in cli("explain", run, photos / photo)[2]
    assert "uses 12 bits" in cli("predict", fitted, deep / photo)[2]


def test_a_run_without_a_depth_gets_one_unless_it_has_paid_answers(deep, run, quick):
    def read(**given):
        settings = options.resolve(Settings, quick | given)
        with progress.collect_warnings() as warnings:
            dataset, backbone = load_inputs(deep, settings, Folder(run), torch.device("cpu"))
        extract = Extractor(backbone, settings, "it", annotator=True)
        return np.max(dataset.photos.open(0)), extract(dataset.photos.take([0])), warnings

    assert read()[0] > 200
    tiny.pay_for_an_answer(run)
    with pytest.raises(mcbm.McbmError, match="Pass --bit-depth 12"):
        read()
    (dark, before, warnings), (bright, after, none) = read(bit_depth=16), read(bit_depth=12)
    assert dark == round(4095 / 257) < 200 < bright and not torch.allclose(before, after)
    assert "--bit-depth 12" in warnings[0] and not none


@pytest.mark.slow
def test_long_photos_are_kept_whole_also_in_onnx(photos, quick, tmp_path, monkeypatch):
    for path in photos.rglob("*.png"):
        (copy := tmp_path / "wide" / path.relative_to(photos)).parent.mkdir(
            parents=True, exist_ok=True
        )
        wide = Image.new("RGB", (192, 48), "grey")
        wide.paste(Image.open(path))
        wide.save(copy)
    settings = quick | {"preprocess": {"size": 32}, "controls": False}
    del settings["backbone"]

    def resize(data, **given):
        resolved = options.resolve(Settings, settings | {"preprocess": {"size": 32, **given}})
        inputs = load_inputs(data, resolved, Folder(tmp_path), torch.device("cpu"), tiny.network())
        return inputs[1].spec.preprocess.resize

    assert [resize(photos), resize(tmp_path / "wide", resize=40)] == [37, 40]
    model = mcbm.fit(tmp_path / "wide", out=tmp_path / "run", backbone=tiny.network(), **settings)
    assert model.metrics["accuracy"] > 0.9
    as_if_over_2_gb = partialmethod(torch.onnx.ONNXProgram.save, external_data=True)
    monkeypatch.setattr(torch.onnx.ONNXProgram, "save", as_if_over_2_gb)
    mcbm.Run(tmp_path / "run", backbone=tiny.network()).export_onnx(tmp_path / "out/m.onnx")
    shipped = (tmp_path / "out").rename(tmp_path / "shipped")
    assert sorted(file.name for file in shipped.iterdir()) == ["m.onnx", "m.onnx.data"]
    assert b"mcbm/model" not in (shipped / "m.onnx").read_bytes()
    session = onnxruntime.InferenceSession(shipped / "m.onnx")
    steps = json.loads(session.get_modelmeta().custom_metadata_map["preprocessing"])
    assert steps["crop"] == "none"
    pixels = np.asarray(wide.resize(steps["size"], Image.Resampling.BILINEAR)) * steps["scale"]
    image = ((pixels - steps["mean"]) / steps["std"]).astype("f4").transpose(2, 0, 1)[None]
    chances = session.run(["probabilities"], {"image": image})[0][0]
    assert chances.max() == pytest.approx(model.predict(wide)[0].probability, abs=1e-4)
