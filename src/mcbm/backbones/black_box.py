"""The classifier that is to be explained: the backbone's own head, or a probe."""

from dataclasses import dataclass
from pathlib import Path

import torch
from scipy.optimize import linear_sum_assignment
from torch import Tensor
from torch.nn import functional

from mcbm import maths, progress
from mcbm.backbones.backbone import Backbone
from mcbm.data.text import fold, read_lines
from mcbm.errors import McbmError, nearest

_RIDGES = (1e-2, 3e-3, 1e-3, 3e-4, 1e-4, 3e-5, 1e-5, 3e-6)
_FOLDS_BELOW = 20_000  # training photos; above, the validation split alone is steady enough


@dataclass(frozen=True)
class BlackBox:
    weight: Tensor
    """(C, D). If the model's own head is not linear in the features, a probe that mimics it."""
    bias: Tensor
    own_head: bool
    outputs: list[int] | None = None
    """Where each class is among the network's outputs, if predictions must come from those."""

    def logits(self, features: Tensor) -> Tensor:
        return functional.linear(features, self.weight.to(features), self.bias.to(features))

    def predict(self, features: Tensor) -> Tensor:
        return torch.cat([self.logits(features[r]).argmax(1) for r in maths.chunks(len(features))])

    def predict_outputs(self, outputs: Tensor) -> Tensor:
        return select_outputs(outputs, self.outputs or []).argmax(1)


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


def select_outputs(values: Tensor, order: list[int]) -> Tensor:
    """Pick the classes from the last axis; a single logit z stands for (0, z)."""
    if values.shape[-1] == 1:
        values = torch.cat([torch.zeros_like(values), values], dim=-1)
    return values[..., order]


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


def fit_probe(
    features: Tensor,
    labels: Tensor,
    whitener: maths.Whitener,
    n_train: int,
    balance: bool,
    passes: int,
) -> BlackBox:
    """Fit logistic regression to the first `n_train` rows; the rest are validation rows.

    The ridge strength is the one with the best held-out accuracy. A small validation split is
    too noisy for that choice, so small sets add three folds of their training rows.
    """
    classes = int(labels.max()) + 1
    device = whitener.mean.device

    def weights(y: Tensor) -> Tensor:
        return maths.class_weights(y) if balance else torch.ones(len(y))

    def fit(x: Tensor, y: Tensor, ridge: float) -> BlackBox:
        weight, y = weights(y).to(device), y.to(device)

        def loss(rows: slice, logits: Tensor) -> tuple[Tensor, Tensor]:
            value = functional.cross_entropy(logits, y[rows], reduction="none") @ weight[rows]
            residual = logits.softmax(1) - functional.one_hot(y[rows], classes)
            return value, residual * weight[rows, None]

        return BlackBox(*whitener.fit(x, classes, loss, ridge, passes, 0.2 / classes), False)

    best: tuple[float, BlackBox] | None = None
    for ridge in _RIDGES:
        probe = fit(features[:n_train], labels[:n_train], ridge)
        predicted = torch.cat([labels[:n_train], probe.predict(features[n_train:])])
        for fold_number in range(3 if n_train < _FOLDS_BELOW else 0):
            held = torch.arange(n_train) % 3 == fold_number
            part = fit(features[:n_train][~held], labels[:n_train][~held], ridge)
            predicted[:n_train][held] = part.predict(features[:n_train][held])
        score = float(((predicted == labels) * weights(labels)).mean())
        if best is None or score >= best[0]:
            best = score, probe
        elif score < best[0] - 0.01:
            break
    assert best is not None
    return best[1]
