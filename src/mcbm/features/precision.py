"""Whether the annotator's features in int8 can stand in for those in float32."""

import torch
from torch import Tensor

from mcbm import progress
from mcbm.backbones.int8 import Int8Backbone
from mcbm.data.dataset import Dataset
from mcbm.data.sampling import training_sample
from mcbm.features.extract import Extractor
from mcbm.runtime.errors import McbmError

_PHOTOS, _PAYS_FROM = 12, 200
_LEAST_COSINE = 0.98


def try_int8(extract: Extractor, dataset: Dataset) -> None:
    """On a CPU, take int8 if it hardly moves the features. It is faster than bfloat16 too."""
    compute, exact = extract.compute, extract.backbone
    possible = compute.precision == "auto" and not compute.ray and exact.device.type == "cpu"
    if not (possible and exact.is_large and dataset.n_train >= _PAYS_FROM):
        return
    try:
        int8 = Int8Backbone(exact)
    except McbmError:  # Not every model can be exported.
        return
    photos = dataset.photos.take(training_sample(dataset, _PHOTOS).tolist())
    extract.rounded = extract.fast = exact  # So few photos are not worth an export.
    expected = extract(photos)
    extract.round_as(int8)
    if not (cosine := centred_cosine(expected, extract(photos))) >= _LEAST_COSINE:
        progress.say(f"int8 keeps a cosine of only {cosine:.3f}, so it is not used.")
        extract.round_as(exact.at_precision("auto"))


def centred_cosine(exact: Tensor, rough: Tensor) -> float:
    """Compare what tells photos apart, and not the large part that all of them share."""
    mean = exact.mean(0)
    return float(torch.cosine_similarity(exact - mean, rough - mean).mean())
