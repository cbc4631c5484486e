"""Swapped labels, near duplicates and unfamiliar photos, on training photos.

It reads `flowers`, `blood/photos`, `things/photos` and `isic2018` beside the bird photos.
"""

from dataclasses import replace

import torch

from benchmarks.shortcuts import BACKBONES, SETS
from mcbm import maths
from mcbm.backbones.loading import load_backbone
from mcbm.config import Settings
from mcbm.data.dataset import load_dataset
from mcbm.features.extract import Extractor
from mcbm.features.feature_set import FeatureSet
from mcbm.inspection.labels import doubtful_labels
from mcbm.model.familiarity import learn_familiarity, unfamiliar_share

SWAPPED, SEEDS, SKIN = 0.05, 5, 150


def training_features(source, backbone, count=None):
    settings = Settings(backbone=backbone, device="cpu")
    data = load_dataset(source, settings, 0)
    rows = maths.sample_rows(data.seen.stop, count) if count else torch.arange(data.seen.stop)
    data = replace(data, photos=data.photos.take(rows), labels=data.labels[rows])
    network = load_backbone(settings, torch.device("cpu"), None, [])
    return FeatureSet.of(Extractor(network, settings, "the backbone"), data)


def swaps_found(features, seed):
    labels, classes = features.dataset.labels.clone(), len(features.dataset.classes)
    rows = maths.sample_rows(len(labels), round(SWAPPED * len(labels)), seed)
    shifts = torch.randint(1, classes, rows.shape, generator=maths.generator(seed))
    labels[rows] = (labels[rows] + shifts) % classes
    listed = doubtful_labels(features.pooled, labels, torch.arange(len(labels)))
    return len({doubt.row for doubt in listed[: int(1.5 * len(rows))]} & {*rows.tolist()}) / len(
        rows
    )


def flagged(features, others, classes=None):
    """A fifth of the photos stand in for test photos. Only the first `classes` are known."""
    data = features.dataset
    rows = torch.randperm(len(data.labels), generator=maths.generator(0))
    known = data.labels[rows] < (classes or len(data.classes))
    test, validation, train = rows[known].tensor_split([int(s * known.sum()) for s in (0.2, 0.28)])
    familiarity = learn_familiarity(features, train, validation)
    shown = {"own": features.pooled[test], **{name: other.pooled for name, other in others.items()}}
    shown |= {"other_classes": features.pooled[rows[~known]]} if classes else {}
    return {name: unfamiliar_share(familiarity, pooled) for name, pooled in shown.items()}


def run(cub, _work):
    sources, results = {name: cub.parent / path for name, path in SETS.items()} | {"birds": cub}, {}
    sources["things"] = cub.parent / "things/photos"
    for short, backbone in BACKBONES.items():
        sets = {name: training_features(source, backbone) for name, source in sources.items()}
        skin = {"skin": training_features(cub.parent / "isic2018", backbone, SKIN)}
        for name, features in sets.items():
            others = {k: other for k, other in sets.items() if k != name} | skin
            results[f"{short} {name}"] = {
                "swaps_found": sum(swaps_found(features, seed) for seed in range(SEEDS)) / SEEDS,
                "unfamiliar": flagged(features, others),
            }
        results[f"{short} half of the bird species"] = flagged(sets["birds"], {}, 25)
    return results
