"""Matching a backbone's own head to the data set's classes."""

from pathlib import Path

import torch
from scipy.optimize import linear_sum_assignment
from torch import Tensor

from mcbm import maths, progress
from mcbm.backbones.backbone import Backbone
from mcbm.backbones.black_box import BlackBox, select_outputs
from mcbm.data.text import fold, read_lines
from mcbm.errors import McbmError, nearest


def head_order(backbone: Backbone, classes: list[str], file: Path | None) -> list[int] | None:
    """Return each class's position among the network's outputs; None if they do not fit."""
    head = backbone.head
    width = len(head[0]) if head else backbone.shapes.get("outputs", (0,))[0]
    width = 2 if width == 1 else width  # One logit decides between two classes.
    names = read_lines(file) if file else backbone.spec.classes or []
    position = {fold(name): i for i, name in enumerate(names)}
    position |= {name: i for i, name in enumerate(names)}
    order = [position.get(name, position.get(fold(name), -1)) for name in classes]
    if file and len(names) != width:
        raise McbmError(
            f"{file} names {len(names)} classes, but the backbone's head has {width} outputs. "
            "List one class for each output, or leave --classes out to fit a probe."
        )
    if file and -1 in order:
        lacking = classes[order.index(-1)]
        raise McbmError(f"{file} lacks the class {lacking!r}.{nearest(lacking, names)}")
    if -1 not in order and len(names) == width:
        return order
    if width == len(classes):
        return list(range(width))
    if not width and backbone.shapes["features"] == (len(classes),):
        progress.warn(
            "The backbone's output has one value per class, but no linear head was found, so it "
            "is taken as the features. Name the real feature layer with --layer."
        )
    return None


def own_black_box(head: tuple[Tensor, Tensor], order: list[int]) -> BlackBox:
    return BlackBox(select_outputs(head[0].T, order).T, select_outputs(head[1], order), True)


def check_above_chance(predicted: Tensor, labels: Tensor) -> None:
    """Stop if the model's own head seems to mean other classes than the data set does."""
    weight = maths.class_weights(labels)
    score, chance = float(((predicted == labels) * weight).mean()), 1 / len(labels.unique())
    # A head that is right under another order of classes is wrong under this one.
    counts = torch.zeros(2 * (int(max(predicted.max(), labels.max())) + 1,))
    counts.index_put_((labels, predicted), weight, accumulate=True)
    rows, columns = linear_sum_assignment(counts.numpy(), maximize=True)
    reordered = float(counts[rows, columns].sum()) / len(labels)
    misordered = reordered > score + 0.25 and len(labels) >= 10 * len(counts)
    if score < chance + 0.15 * (1 - chance) or misordered:
        raise McbmError(
            f"The backbone's own head scores {score:.0%} on the training photos, where chance is "
            f"{chance:.0%} and the best order of its outputs gives {reordered:.0%}. Its classes "
            "are probably in another order: list them with --classes FILE. Otherwise check "
            "--weights and --preprocess, or pass --probe to fit a new head."
        )
