"""Ways to run SigLIP's image encoder on a CPU: their time, and how far they move its embeddings."""

import copy
import os
import sys
import tempfile
from pathlib import Path

import onnxruntime
import torch

from benchmarks.timing import timed
from mcbm import maths
from mcbm.annotators.embedding.clip import Clip
from mcbm.backbones.batches import decode_batch
from mcbm.backbones.devices import has_fast_bfloat16
from mcbm.backbones.int8 import Int8Backbone
from mcbm.backbones.tracing import to_onnx
from mcbm.config import SIGLIP, Compute, DataSettings
from mcbm.data.dataset import load_dataset
from mcbm.features.precision import centred_cosine

PHOTOS, CALIBRATION = 16, 8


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


def ways(exact, calibration, folder):
    """Yield names, and functions from one photo's pixels to its embedding."""
    os.environ["CI"] = os.environ["NNCF_CI"] = "true"  # or the next two send usage statistics
    import nncf
    import openvino
    from onnxruntime.quantization import quantize_dynamic
    from torchao.quantization import Int8DynamicActivationInt8WeightConfig, quantize_

    yield "PyTorch, float32", exact
    if has_fast_bfloat16(exact.device):
        yield "PyTorch, bfloat16", exact.at_precision("bfloat16")
    yield "mcbm's int8", Int8Backbone(exact)
    to_onnx(exact, calibration[:1], ["features"]).save(plain := folder / "plain.onnx")
    yield "ONNX Runtime, float32", on_onnx_runtime(plain)
    quantize_dynamic(plain, folder / "int8.onnx", ["MatMul"], per_channel=True)
    yield "ONNX Runtime, plain dynamic int8", on_onnx_runtime(folder / "int8.onnx")
    yield "OpenVINO, float32", on_openvino(model := openvino.Core().read_model(plain))
    photos = nncf.Dataset([photo.numpy() for photo in calibration.split(1)])
    options = {"model_type": nncf.ModelType.TRANSFORMER, "subset_size": len(calibration)}
    yield "OpenVINO, calibrated int8", on_openvino(nncf.quantize(model, photos, **options))
    rough = copy.deepcopy(exact)
    quantize_(rough.net.vision_model.encoder, Int8DynamicActivationInt8WeightConfig())
    yield "torchao, dynamic int8", rough


@torch.no_grad()
def run(cub, _work):
    dataset, exact = (
        load_dataset(cub, DataSettings(), 0),
        Clip(SIGLIP, Compute(device="cpu")).backbone,
    )
    rows = maths.sample_rows(dataset.n_train, PHOTOS + CALIBRATION).tolist()
    pixels = exact.spec.preprocess.normalise(decode_batch(exact, dataset.photos.take(rows)))
    photos, calibration = pixels.contiguous().split(PHOTOS)
    figures, first = {}, None
    with tempfile.TemporaryDirectory() as folder:
        for name, encode in ways(exact, calibration, Path(folder)):
            encode(photos[:1])
            seconds, parts = timed(list, map(encode, photos.split(1)))
            first = first or (seconds, torch.cat(parts))
            cosine = centred_cosine(first[1], torch.cat(parts).float())
            figures[name] = {"time": seconds / first[0], "centred_cosine": cosine}
            print(name, figures[name], file=sys.stderr, flush=True)
    return figures
