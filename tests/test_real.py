"""Public pretrained models, which these tests download, and real photos."""

import math
import os
import shutil
import socket
import subprocess
import sys
import time
import urllib.request
from contextlib import suppress
from itertools import product
from pathlib import Path
from random import Random

import pytest
import timm
import torch
import transformers
from huggingface_hub import snapshot_download
from transformers.image_utils import load_image

import mcbm
from mcbm.annotators.llm import sentences
from mcbm.annotators.registry import Annotators
from mcbm.annotators.respondent import Question
from mcbm.backbones.loading import load_backbone
from mcbm.backbones.preprocess import Preprocess
from mcbm.config import SIGLIP, BackboneSettings, LlmSettings, Settings
from mcbm.data import drawn
from mcbm.data.dataset import load_dataset
from mcbm.errors import NO_FIT
from mcbm.words.vocabulary import general, load_vocabulary
from tests.support import clutter

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"


@pytest.fixture(autouse=True)
def all_threads():
    share = os.cpu_count() // int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", 1))
    torch.set_num_threads(int(os.environ.get("OMP_NUM_THREADS", max(1, min(4, share)))))
    yield
    torch.set_num_threads(1)


@pytest.mark.parametrize(
    "name",
    [
        "timm/resnet18.a1_in1k",
        "facebook/dinov2-small",
        pytest.param(SIGLIP, marks=pytest.mark.slow),
    ],
)
@torch.no_grad()
def test_features_equal_those_of_the_models_own_library(name):
    photo = load_image(drawn.draw("red", "round", "dotted", Random(0)).resize((400, 300)))
    if name.startswith("timm"):
        net = timm.create_model(f"hf-hub:{name}", pretrained=True, num_classes=0).eval()
        steps = timm.data.create_transform(**timm.data.resolve_model_data_config(net))
        expected = net(steps(photo)[None])
    else:
        net = transformers.AutoModel.from_pretrained(name)
        pixels = transformers.AutoImageProcessor.from_pretrained(name)(photo, return_tensors="pt")
        expected = getattr(net, "vision_model", net)(**pixels).pooler_output
    backbone = load_backbone(BackboneSettings(backbone=name), torch.device("cpu"))
    encoded = backbone.encode_crops(backbone.spec.preprocess.stack([photo]))
    assert torch.cosine_similarity(encoded["features"], expected) > 0.998 and "maps" in encoded


@pytest.mark.slow
@pytest.mark.parametrize("annotator", ["siglip", f"hf:{SMOLVLM}"])
def test_a_real_annotator_tells_red_from_blue(annotator, tmp_path):
    for number in range(24):
        (folder := tmp_path / ("blue", "red")[number % 2]).mkdir(exist_ok=True)
        drawn.draw(folder.name, "round", "plain", Random(number)).save(folder / f"{number}.png")
    settings = Settings(device="cpu")
    dataset = load_dataset(tmp_path, settings, 0)
    made = Annotators(settings, settings, dataset, load_vocabulary(None), Preprocess(), tmp_path)
    rows = torch.cat([(dataset.labels == label).nonzero()[:2, 0] for label in (0, 1)])
    (answers,) = made(annotator).answer([Question("red colour", rows, rows[:0])])
    assert (answers > 0.5).tolist() == [False, False, True, True]


def test_the_local_embedder_merges_rewordings_but_not_other_colours():
    names = ["grey back", "gray back", "brown back", "grey tail"]
    local = LlmSettings(embedder=sentences.LOCAL_EMBEDDER)
    vectors, threshold = sentences.embed_names(names, "bird species", local, client=None)
    assert (vectors[1:] @ vectors[0] > threshold).tolist() == [True, False, False]


def test_a_default_fit_gives_true_reasons_in_their_places(tmp_path):
    """DINOv2-small and SigLIP, with every safeguard. The class is the filling of a shape."""
    random, fillings = Random(0), {"alfa": "striped", "bravo": "dotted", "charlie": "checked"}
    for label, number in product(fillings, range(20)):
        folder = tmp_path / "photos" / ("train" if number < 16 else "test") / label
        folder.mkdir(parents=True, exist_ok=True)
        colour, shape = random.choice([*drawn.COLOURS]), random.choice(drawn.SHAPES)
        drawn.draw(colour, shape, fillings[label], random).save(
            folder / f"{colour}-{shape}-{number}.png"
        )
    model = mcbm.fit(tmp_path / "photos", out=tmp_path / "run")
    metrics, listed = model.metrics, mcbm.Run(tmp_path / "run").concepts()
    assert metrics["accuracy"] > 0.9 and metrics["located_share"] > 0.9
    assert metrics["vocabulary_fits"] and metrics["named_share"] > 0.5
    words = {concept["name"] for concept in listed if concept["kind"] == "named"}
    assert words <= {p.text for p in general().phrases if p.field in ("", "drawings")}
    for label, word in {"alfa": "stripes", "bravo": "dots", "charlie": "checks"}.items():
        for path in sorted(tmp_path.glob(f"photos/test/{label}/*"))[:2]:
            reasons = {c.concept: c for c in model.explain(path).contributions}
            assert all((c.peak is None) == (c.value <= 0) for c in reasons.values())
            assert reasons[word].contribution > 0
            assert math.dist(reasons[word].peak, (0.5, 0.5)) < 0.3  # The shape is in the middle.


@pytest.mark.slow
@pytest.mark.parametrize("backbone", ["facebook/dinov2-small", "timm/resnet18.a1_in1k"])
def test_the_top_reason_is_on_a_small_mark_in_clutter(backbone, tmp_path):
    photos = clutter.draw_set(tmp_path / "photos")
    model = mcbm.fit(photos, out=tmp_path / "run", backbone=backbone, controls=False)
    metrics = model.metrics
    assert metrics["accuracy"] >= 0.98 * metrics["black_box"]["accuracy"]
    assert metrics["located_share"] >= 0.9 and clutter.on_the_mark(model, photos) >= 0.9


def two_flowers(real_photos, folder, count):
    for name in ("daisy", "sunflowers"):
        (folder / name).mkdir(parents=True)
        for photo in sorted((real_photos / "flowers" / name).glob("*.jpg"))[:count]:
            shutil.copy(photo, folder / name)
    return folder


@pytest.mark.slow
def test_real_photos_get_names_that_fit(real_photos, tmp_path):
    """The wrong phrases share a noun with the subject, so they all match it well."""
    words = "woollen plastic concrete leather rusty electric frosted toothed armoured hinged"
    words += " tiled chequered numbered burnt rubber liquid brick glass woven metal"
    wrong = [f"{word} petals" for word in words.split()] + ["a vehicle", "a keyboard"]
    (tmp_path / "phrases.txt").write_text("\n".join(["white petals", "yellow petals", *wrong]))
    photos = two_flowers(real_photos, tmp_path / "flowers", 80)
    mcbm.fit(photos, out=tmp_path / "run", vocabulary=tmp_path / "phrases.txt", controls=False)
    run = mcbm.Run(tmp_path / "run")
    assert run.evaluate()["accuracy"] > 0.7 and NO_FIT not in run.evaluate()["warnings"]
    assert sum(concept["name"] in wrong for concept in run.concepts()) < 0.05 * len(wrong)
    for label, name in (("daisy", "white petals"), ("sunflowers", "yellow petals")):
        first = max(run.concepts(), key=lambda concept: concept["classes"].get(label, 0))
        assert first["name"].startswith(name)


@pytest.mark.slow
@pytest.mark.parametrize("domain", [None, "birds"])
@pytest.mark.parametrize("data", ["blood/photos/train", "isic2018"])
def test_no_word_of_another_field_is_a_reason(data, domain, real_photos, tmp_path):
    """The skin lesions are made grey. SigLIP then sees metal, fog and scratches in them."""
    dataset = load_dataset(real_photos / data, Settings(), 0)
    for label in (0, 1):
        (folder := tmp_path / "photos" / dataset.classes[label]).mkdir(parents=True)
        for row in (dataset.labels[dataset.train] == label).nonzero()[:25, 0].tolist():
            photo = dataset.photos.open(row)
            photo.convert("L" if data == "isic2018" else "RGB").save(folder / f"{row}.png")
    model = mcbm.fit(tmp_path / "photos", out=tmp_path / "run", domain=domain, controls=False)
    assert model.metrics["warnings"][bool(model.metrics["at_chance"])] == NO_FIT  # Chance is first.
    assert all(name.startswith(("pattern", "overall look")) for name in model.concepts)


@pytest.fixture
def real_server(real_photos, tmp_path):
    """`transformers serve` on loopback, with a copy of SmolVLM that sees a photo as one tile."""
    model = tmp_path / "smolvlm"
    shutil.copytree(snapshot_download(SMOLVLM, ignore_patterns="onnx/*"), model)
    processor = transformers.AutoProcessor.from_pretrained(model)
    processor.image_processor.do_image_splitting = False
    processor.save_pretrained(model)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    program = Path(sys.executable).with_name("transformers")
    options = ["--host", "127.0.0.1", "--port", str(port), "--device", "cpu", "--dtype", "float32"]
    with subprocess.Popen([program, "serve", *options]) as process:
        try:
            for _ in range(240):
                with suppress(OSError), urllib.request.urlopen(f"http://127.0.0.1:{port}/health"):
                    break
                time.sleep(0.5)
            yield {"annotator": f"openai:{model}", "base_url": f"http://127.0.0.1:{port}/v1"}
        finally:
            process.kill()


@pytest.mark.slow
def test_a_whole_fit_against_a_real_server(real_photos, real_server, tmp_path):
    """It is not grounded: that asks about each of some fifty regions, at seconds a picture."""
    model = mcbm.fit(
        two_flowers(real_photos, tmp_path / "flowers", 20),
        out=tmp_path / "run",
        max_concepts=2,
        grounding="off",
        questions={"grid": 1, "references": 0, "samples": 6},
        llm={"concurrency": 1, "max_tokens": 24},
        **real_server,
    )
    print(model.concepts, {key: model.metrics[key] for key in ("accuracy", "usage", "unanswered")})
    assert model.concepts and model.metrics["usage"]["calls"] > 10
    assert model.metrics["accuracy"] > 0.5
