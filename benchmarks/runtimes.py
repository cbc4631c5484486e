"""Ways to run the two encoders on a CPU: their time, and how far they move the embeddings."""

import os
import tempfile
from collections import defaultdict
from pathlib import Path

import onnxruntime
import torch

from benchmarks.timing import timed
from mcbm import maths
from mcbm.backbones.backbone import Backbone
from mcbm.backbones.batches import decode_batch
from mcbm.backbones.devices import has_fast_bfloat16
from mcbm.backbones.int8 import Int8Backbone
from mcbm.backbones.loading import load_backbone
from mcbm.backbones.tracing import to_onnx
from mcbm.config import SIGLIP, BackboneSettings, DataSettings
from mcbm.data.dataset import load_dataset
from mcbm.features.precision import centred_cosine

PHOTOS, BATCH, ROUNDS = 16, 8, 3
CPU, PLAIN = torch.device("cpu"), "PyTorch, float32"


def on_onnx_runtime(file):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    session = onnxruntime.InferenceSession(file, options)
    return lambda photo: torch.from_numpy(session.run(None, {"image": photo.numpy()})[0])


def on_openvino(model):
    import openvino

    options = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": torch.get_num_threads()}
    compiled = openvino.compile_model(model, "CPU", options)
    return lambda photo: torch.from_numpy(compiled(photo.numpy())[0].copy())


def ways(exact, example, folder):
    """Yield names, and functions from one photo's pixels to its embedding."""
    os.environ["CI"] = "true"  # or OpenVINO sends usage statistics
    import openvino

    yield PLAIN, exact
    if has_fast_bfloat16(exact.device):
        yield "PyTorch, bfloat16", exact.at_precision("bfloat16")
    yield "mcbm's int8", Int8Backbone(exact)
    to_onnx(exact, example, ["features"]).save(plain := folder / "plain.onnx")
    yield "ONNX Runtime, float32", on_onnx_runtime(plain)
    yield "OpenVINO, float32", on_openvino(openvino.Core().read_model(plain))


@torch.no_grad()
def compare(model, dataset):
    exact = load_backbone(BackboneSettings(backbone=model), CPU)
    photos = dataset.photos.take(maths.sample_rows(dataset.n_train, PHOTOS).tolist())
    pixels = exact.spec.preprocess.normalise(decode_batch(exact, photos)).contiguous()
    seconds, embeddings = defaultdict(list), {}
    with tempfile.TemporaryDirectory() as folder:
        # They take turns, and the best time counts, since a shared machine's speed drifts.
        for name, encode in list(ways(exact, pixels[:1], Path(folder))) * ROUNDS:
            batches = pixels.split(BATCH if isinstance(encode, Backbone) else 1)
            took, parts = timed(list, map(encode, batches))
            seconds[name].append(took)
            embeddings[name] = torch.cat(parts).float()
    return {
        name: {
            "time": min(seconds[name]) / min(seconds[PLAIN]),
            "centred_cosine": centred_cosine(embeddings[PLAIN], embeddings[name]),
        }
        for name in seconds
    }


def run(cub, _work):
    dataset = load_dataset(cub, DataSettings(), 0)
    return {model: compare(model, dataset) for model in (BackboneSettings.backbone, SIGLIP)}
