"""Matching a backbone's own head to the data set's classes."""

from pathlib import Path

import scipy
import torch
from torch import Tensor

from mcbm import maths, progress
from mcbm.backbones.backbone import Backbone
from mcbm.backbones.black_box import BlackBox, select_outputs
from mcbm.data.text import read_lines
from mcbm.errors import some
from mcbm.runtime.errors import McbmError, nearest
from mcbm.runtime.names import fold


def head_order(backbone: Backbone, classes: list[str], file: Path | None) -> list[int] | None:
    """Return each class's position among the network's outputs; None if they do not fit."""
    width = _width(backbone)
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
    return list(range(width)) if width == len(classes) else None


def _width(backbone: Backbone) -> int:
    head = backbone.head
    width = len(head[0]) if head else backbone.shapes.get("outputs", (0,))[0]
    return 2 if width == 1 else width  # One logit decides between two classes.


def explain_probe(backbone: Backbone, classes: list[str]) -> None:
    """Say why no head of the network's is used, and stop if its logits pass for features."""
    if width := _width(backbone):
        progress.warn(
            f"The backbone's own head is not used: it tells {width} classes apart, and the data "
            f"has {len(classes)}. The black box is a new linear probe. If the head has these "
            "classes among its own, list all of those with --classes FILE. If a probe is what "
            "you want, pass --probe."
        )
    elif backbone.shapes["features"][0] in (len(classes), 1):
        raise McbmError(
            "The backbone's output has one value per class, but no linear head was found. Name "
            "the real feature layer with --layer; or, if that output is it, pass --probe."
        )


def own_black_box(head: tuple[Tensor, Tensor], order: list[int]) -> BlackBox:
    return BlackBox(select_outputs(head[0].T, order).T, select_outputs(head[1], order), True)


def check_order(predicted: Tensor, labels: Tensor, classes: list[str], stated: bool) -> None:
    """Stop if the model's own head seems to mean other classes.

    If only a few outputs do, and the user has `stated` their order, the labels are in doubt.
    """
    weight = maths.class_weights(labels)
    score, chance = float(((predicted == labels) * weight).mean()), 1 / len(labels.unique())
    # A head that is right under another order of classes is wrong under this one.
    counts = torch.zeros(2 * (int(max(predicted.max(), labels.max())) + 1,))
    counts.index_put_((labels, predicted), weight, accumulate=True)
    rows, columns = scipy.optimize.linear_sum_assignment(counts.numpy(), maximize=True)
    reordered = float(counts[rows, columns].sum()) / len(labels)
    misordered = reordered > score + 0.25 and len(labels) >= 10 * len(counts)
    if score < chance + 0.15 * (1 - chance) or misordered:
        raise McbmError(
            f"The backbone's own head scores {score:.0%} on the training photos, where chance is "
            f"{chance:.0%} and the best order of its outputs gives {reordered:.0%}. Its classes "
            "are probably in another order: list them with --classes FILE. Otherwise check "
            "--weights and --preprocess, or pass --probe to fit a new head."
        )
    # A sign test: confusion between two classes goes both ways, and leaves their own hits ahead.
    best = torch.from_numpy(columns)[labels]
    gained, lost = (
        int(((predicted == answers) & (best != labels)).sum()) for answers in (best, labels)
    )
    if scipy.stats.binom.sf(gained - 1, gained + lost, 0.5) < 0.005:
        moved = labels[(predicted == best) & (best != labels)].unique().tolist()
        pairs = (
            f"{classes[moved_class]} as {classes[columns[moved_class]]}" for moved_class in moved
        )
        finding = (
            f"The backbone's own head seems partly out of order: it reads {some(pairs)}. It scores "
            f"{score:.0%} on the training photos, and {reordered:.0%} in the best order."
        )
        if not stated:
            raise McbmError(f"{finding} List its classes with --classes FILE, or pass --probe.")
        progress.warn(f"{finding} Check --classes, and the labels.")
