"""Which windows matter to the black box: those where a blur changes what it says."""

import numpy as np
import torch
from PIL import Image, ImageFilter
from torch import Tensor
from torch.nn import functional

from mcbm import maths, progress
from mcbm.backbones.black_box import BlackBox
from mcbm.concepts.detectors import regress_windows
from mcbm.data.dataset import Dataset
from mcbm.data.sampling import training_sample
from mcbm.features.feature_set import FeatureSet
from mcbm.features.place import WINDOWS, Place
from mcbm.features.regions import window_centres
from mcbm.recipe import RECIPE
from mcbm.store.records import key
from mcbm.store.stages import stage


def blurred_count(dataset: Dataset) -> int:
    """Return how many squares are blurred, each in a copy of a training photo."""
    return min(RECIPE.gate.squares, RECIPE.gate.per_photo * dataset.n_train)


@stage("gate")
def learn_gate(seen: FeatureSet, black_box: BlackBox) -> Place:
    """Return the windows with their gate, or with none if no look tells what matters."""
    progress.say("Finding what matters to the black box.")
    count = blurred_count(seen.dataset)
    sample, random = training_sample(seen.dataset, count), maths.generator(0)
    rows = sample[torch.arange(count) % len(sample)]
    starts = (1 - RECIPE.gate.side) * torch.rand(count, 2, generator=random)
    aimed = slice(count // 2, None)  # Squares at random would seldom hit a small thing.
    starts[aimed] = (_most_telling(seen, rows)[aimed] - RECIPE.gate.side / 2).clamp(
        0, 1 - RECIPE.gate.side
    )
    boxes = torch.cat([starts, starts + RECIPE.gate.side], dim=1)
    change = black_box.logits(_blurred(seen, rows, boxes)) - black_box.logits(seen.pooled[rows])
    effect = (change - change.mean(1, keepdim=True)).norm(dim=1, keepdim=True).sqrt()
    x = seen.inside(
        rows, boxes + torch.tensor([1, 1, -1, -1]) * RECIPE.gate.side / 8
    )  # a window's size
    weight, left_out = regress_windows(x, effect)
    if not torch.cat([left_out, effect], dim=1).T.corrcoef()[0, 1] > RECIPE.gate.trusted:
        return WINDOWS
    return Place("windows", gate=tuple((weight[:, 0] / effect.std()).tolist()))


def _most_telling(seen: FeatureSet, rows: Tensor) -> Tensor:
    """Return the centre (rows, 2) of the window that speaks most for each photo's class."""
    windows = seen.read(rows, WINDOWS)
    classes = seen.dataset.labels[rows].unique(return_inverse=True)[1]
    members = functional.one_hot(classes).float().repeat_interleave(windows.shape[1], dim=0)
    weight = maths.ridge(windows.flatten(0, 1), members, RECIPE.detectors.for_squares).weight
    return window_centres()[torch.einsum("nwf,fn->nw", windows, weight[:, classes]).argmax(1)]


def _blurred(seen: FeatureSet, rows: Tensor, boxes: Tensor) -> Tensor:
    """Return the pooled features of these photos, each with its box blurred."""
    extract, photos = seen.extractor(), seen.dataset.photos.take(rows.tolist())
    ids = [key(*both, RECIPE.gate.blur) for both in zip(photos.ids, boxes.tolist(), strict=True)]
    steps = extract.backbone.spec.preprocess
    return extract.drawn(
        "blurred", ids, lambda k: _blur(steps.stack([photos.open(k)])[0], boxes[k])
    )


def _blur(crop: Tensor, box: Tensor) -> Tensor:
    photo = Image.fromarray(crop.numpy())
    left, top, right, bottom = (box * torch.tensor(photo.size * 2)).round().long().tolist()
    soft = photo.filter(ImageFilter.GaussianBlur(RECIPE.gate.blur * min(photo.size)))
    photo.paste(soft.crop((left, top, right, bottom)), (left, top))
    return torch.from_numpy(np.array(photo))
