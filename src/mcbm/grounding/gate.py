"""Which windows matter to the black box: those where a blur changes what it says."""

import numpy as np
import torch
from PIL import Image, ImageFilter
from torch import Tensor
from torch.nn import functional

from mcbm import maths, progress
from mcbm.backbones.batches import batch_size, decode_batch
from mcbm.backbones.black_box import BlackBox
from mcbm.concepts.sampling import training_sample
from mcbm.data.dataset import Dataset
from mcbm.features.extract import encode_batch
from mcbm.features.feature_set import FeatureSet
from mcbm.features.place import WINDOWS, Place
from mcbm.features.regions import window_centres
from mcbm.store.cache import VectorCache
from mcbm.store.records import key
from mcbm.store.stages import stage

_SQUARES, _PER_PHOTO = 400, 4
_SIDE, _RADIUS = 1 / 4, 1 / 20  # of the crop
_RIDGE = 1.5
_TRUSTED = 0.4  # the correlation on squares that were left out; a poorer guess shuts no window


def blurred_count(dataset: Dataset) -> int:
    """Return how many squares are blurred, each in a copy of a training photo."""
    return min(_SQUARES, _PER_PHOTO * dataset.n_train)


@stage("gate", version=1)
def learn_gate(seen: FeatureSet, black_box: BlackBox) -> Place:
    """Return the windows with their gate, or with none if no look tells what matters."""
    progress.say("Finding what matters to the black box.")
    count = blurred_count(seen.dataset)
    sample, random = training_sample(seen.dataset, count), maths.generator(0)
    rows = sample[torch.arange(count) % len(sample)]
    starts = (1 - _SIDE) * torch.rand(count, 2, generator=random)
    aimed = slice(count // 2, None)  # Squares at random would seldom hit a small thing.
    starts[aimed] = (_most_telling(seen, rows)[aimed] - _SIDE / 2).clamp(0, 1 - _SIDE)
    boxes = torch.cat([starts, starts + _SIDE], dim=1)
    change = black_box.logits(_blurred(seen, rows, boxes)) - black_box.logits(seen.pooled[rows])
    effect = (change - change.mean(1, keepdim=True)).norm(dim=1, keepdim=True).sqrt()
    x = seen.inside(rows, boxes + torch.tensor([1, 1, -1, -1]) * _SIDE / 8)  # a window's size
    weight, left_out = maths.ridge(x, effect, torch.tensor([1e-6, *[_RIDGE] * (x.shape[1] - 1)]))
    if not torch.cat([left_out, effect], dim=1).T.corrcoef()[0, 1] > _TRUSTED:
        return WINDOWS
    return Place("windows", gate=tuple((weight[:, 0] / effect.std()).tolist()))


def _most_telling(seen: FeatureSet, rows: Tensor) -> Tensor:
    """Return the centre (rows, 2) of the window that speaks most for each photo's class."""
    windows, classes = (
        seen.read(rows, WINDOWS),
        seen.dataset.labels[rows].unique(return_inverse=True)[1],
    )
    members = functional.one_hot(classes).float().repeat_interleave(windows.shape[1], dim=0)
    weight = maths.ridge(windows.flatten(0, 1), members, _RIDGE).weight
    return window_centres()[torch.einsum("nwf,fn->nw", windows, weight[:, classes]).argmax(1)]


def _blurred(seen: FeatureSet, rows: Tensor, boxes: Tensor) -> Tensor:
    """Return the pooled features of these photos, each with its box blurred."""
    extract, photos = seen.extractor(), seen.dataset.photos.take(rows.tolist())
    backbone, out = extract.fast, torch.zeros(len(rows), seen.ids.width)
    ids = [key(*both, _RADIUS) for both in zip(photos.ids, boxes.tolist(), strict=True)]
    cache = VectorCache(backbone.identity, "blurred")
    missing = cache.read(ids, out)
    with progress.bar(extract.task(), len(missing)) as advance:
        for part in maths.chunks(len(missing), batch_size(backbone.device)):
            wanted = missing[part]
            crops = map(_blur, decode_batch(backbone, photos.take(wanted)), boxes[wanted])
            out[wanted] = encode_batch(backbone, torch.stack([*crops]), ["features"])["features"]
            advance(len(wanted))
    if missing:
        cache.add([ids[row] for row in missing], out[missing])
    return out


def _blur(crop: Tensor, box: Tensor) -> Tensor:
    photo = Image.fromarray(crop.numpy())
    left, top, right, bottom = (box * torch.tensor(photo.size * 2)).round().long().tolist()
    soft = photo.filter(ImageFilter.GaussianBlur(_RADIUS * min(photo.size)))
    photo.paste(soft.crop((left, top, right, bottom)), (left, top))
    return torch.from_numpy(np.array(photo))
