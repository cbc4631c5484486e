"""The classifier that is to be explained: the backbone's own head, or a probe."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from mcbm import maths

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
        return decide(outputs, self.outputs or [])


def decide(outputs: Tensor, order: list[int]) -> Tensor:
    """Return the classes that a network's outputs choose. A single one may be a probability."""
    probability = outputs.shape[1] == 1 and bool(((outputs >= 0) & (outputs <= 1)).all())
    return select_outputs(outputs - 0.5 * probability, order).argmax(1)


def select_outputs(values: Tensor, order: list[int]) -> Tensor:
    """Pick the classes from the last axis; a single logit z stands for (0, z)."""
    if values.shape[-1] == 1:
        values = torch.cat([torch.zeros_like(values), values], dim=-1)
    return values[..., order]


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
