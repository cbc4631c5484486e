"""Whether features in a lower precision can stand in for those in float32."""

import torch
from torch import Tensor
from torch.nn import functional

from mcbm import maths, progress
from mcbm.backbones.int8 import Int8Backbone
from mcbm.data.dataset import Dataset
from mcbm.data.photos import Photos
from mcbm.features.extract import Extractor, FeatureIds
from mcbm.runtime.errors import McbmError

_CLASSES, _PHOTOS = 8, 128
_FOLDS = 4
_MOST_CHANGED = 0.01
_INT8_PHOTOS, _INT8_PAYS_FROM = 12, 200
_INT8_LEAST_COSINE = 0.98


def settle_precision(
    extract: Extractor, dataset: Dataset, earlier: FeatureIds | None = None
) -> None:
    """Give up an automatic bfloat16 if it changes decisions on some of the training photos.

    A run that has such features from an `earlier` fit keeps them.
    """
    extract.settled |= earlier is not None and earlier.first == extract.fast.identity
    automatic = extract.compute.precision == "auto" and dataset.n_train > 0
    if extract.settled or not automatic or extract.fast is extract.backbone:
        return
    rows = trial_rows(dataset.labels[dataset.train])
    was_rough = earlier is not None and earlier.first != earlier.rest
    if 3 * len(rows) > 2 * dataset.n_train and not was_rough:  # The trial costs more than it saves.
        extract.fast = extract.backbone
        return
    photos, extract.settled = dataset.photos.take(rows.tolist()), True
    exact, rough = extract(photos, exact_from=0), extract(photos)
    changed = changed_share(exact, rough, dataset.labels[rows])
    if changed > _MOST_CHANGED:
        progress.say(
            f"bfloat16 changes {changed:.0%} of decisions, so {extract.name} uses float32."
        )
        extract.fast = extract.backbone


def try_int8(extract: Extractor, training: Photos) -> None:
    """On a CPU, take int8 if it hardly moves the features. It is faster than bfloat16 too."""
    compute, exact = extract.compute, extract.backbone
    possible = compute.precision == "auto" and not compute.ray and exact.device.type == "cpu"
    if not (possible and exact.worth_rounding and len(training) >= _INT8_PAYS_FROM):
        return
    try:
        extract.fast = Int8Backbone(exact)
    except McbmError:  # Not every model can be exported.
        return
    photos = training.take(maths.sample_rows(len(training), _INT8_PHOTOS).tolist())
    cosine = centred_cosine(extract(photos, exact_from=0), extract(photos))
    if not cosine >= _INT8_LEAST_COSINE:
        progress.say(f"int8 keeps a cosine of only {cosine:.3f}, so it is not used.")
        extract.fast = exact.at_precision("auto")


def trial_rows(labels: Tensor) -> Tensor:
    """Choose photos from a few classes, so that each has enough for a probe to be sure of it."""
    classes = labels.unique()
    few = classes[maths.sample_rows(len(classes), _CLASSES)]
    by_class = [(labels == label).nonzero()[:, 0] for label in few]
    return torch.cat([rows[maths.sample_rows(len(rows), _PHOTOS // len(few))] for rows in by_class])


def changed_share(exact: Tensor, rough: Tensor, labels: Tensor) -> float:
    """Return the share of held-out decisions of a ridge probe that `rough` features change."""
    mean, targets, changed = exact.mean(0), functional.one_hot(labels).double(), 0
    exact, rough = (exact - mean).double(), (rough - mean).double()
    for fold in range(_FOLDS):
        held = torch.arange(len(labels)) % _FOLDS == fold
        penalty = 0.1 * float(exact[~held].square().sum(1).mean()) + 1e-30
        weight = maths.ridge(exact[~held], targets[~held], penalty).weight
        changed += int(((exact[held] @ weight).argmax(1) != (rough[held] @ weight).argmax(1)).sum())
    return changed / len(labels)


def centred_cosine(exact: Tensor, rough: Tensor) -> float:
    """Compare what tells photos apart, and not the large part that all of them share."""
    mean = exact.mean(0)
    return float(torch.cosine_similarity(exact - mean, rough - mean).mean())
