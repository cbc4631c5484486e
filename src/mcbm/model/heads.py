"""Sparse heads at several levels, with calibrated probabilities."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import scipy
import torch
from torch import Tensor, nn
from torch.nn import functional

from mcbm import maths, progress
from mcbm.config import HeadSettings
from mcbm.features.feature_set import FeatureSet
from mcbm.model.layer import Layer
from mcbm.sparse import measures
from mcbm.sparse.problem import Problem
from mcbm.sparse.search import fit_near, fit_path
from mcbm.sparse.solver import Head as Solution
from mcbm.store.cache import scratch
from mcbm.store.stages import stage

FITTING_HEADS = "Fitting sparse heads"
_LEAST_SHARE = 1e-3


@dataclass(frozen=True)
class LevelHead:
    level: float
    """The NCC, or the NEC, that was aimed at."""
    weight: Tensor
    """(K, C)"""
    bias: Tensor
    temperature: float
    """Probabilities are softmax(logits / temperature)."""
    lam: float
    ncc: float
    ncc_predicted: float
    nec: float
    converged: bool
    reached: bool
    validation_accuracy: float
    """Balanced, if the head's loss is."""


class Head(nn.Module):
    """Maps concept values (N, K) to calibrated class logits (N, C)."""

    temperature: Tensor

    def __init__(self, head: LevelHead) -> None:
        super().__init__()
        self.weight = nn.Parameter((head.weight.T / head.temperature).contiguous(), False)
        self.bias = nn.Parameter(head.bias / head.temperature, False)
        self.register_buffer("temperature", torch.tensor(head.temperature))

    def forward(self, values: Tensor) -> Tensor:
        return functional.linear(values, self.weight, self.bias)


def concept_values(layer: Layer, features: Tensor) -> Tensor:
    values = scratch(len(features), len(layer.bias))
    for rows in maths.chunks(len(features)):
        values[rows] = layer(features[rows])
    return values


@dataclass(frozen=True)
class Rows:
    """How edits change the photos that heads learn from."""

    used: Tensor
    """Flags training and validation photos."""
    copies_of: Tensor
    copies: Tensor
    """The features of edited copies of those training photos."""


@dataclass(frozen=True)
class Followed:
    """What heads learn in place of the labels: some classes for each photo, and their shares."""

    classes: Tensor
    """(photos, a few), the likeliest first."""
    shares: Tensor


@stage("heads", version=1)
def learn_heads(
    seen: FeatureSet,
    layer: Layer,
    levels: list[float],
    settings: HeadSettings,
    keep: Tensor | None,
    changed: Rows | None = None,
    near: list[LevelHead] | None = None,
    followed: Followed | None = None,
) -> list[LevelHead]:
    """The search starts from the heads `near`, one for each level, if there are any."""
    values, data = concept_values(layer, seen.vectors), seen.dataset
    labels, n_train, source = data.labels, data.n_train, torch.arange(len(values))
    if changed:
        source = torch.cat([changed.copies_of, torch.arange(len(labels))])
        used = changed.used[source]
        values, source = torch.cat([layer(changed.copies), values])[used], source[used]
        labels, n_train = labels[source], int((source < n_train).sum())
        keep = None if keep is None else keep[source[:n_train]]
    if followed:  # A training photo stands once for each of its classes, with that one's weight.
        classes, shares = followed.classes[source], followed.shares[source]
        rows, ranks = (shares[:n_train] >= _LEAST_SHARE).nonzero().T
        keep = shares[rows, ranks] * (1 if keep is None else keep[rows])
        values = torch.cat([values[rows], values[n_train:]])
        labels, n_train = torch.cat([classes[rows, ranks], classes[n_train:, 0]]), len(rows)
        settings = replace(settings, balance=False)  # The black box has its own balance.
    heads = fit_heads(
        values, labels, n_train, levels, settings, seen.device, keep, layer.costs, near
    )
    return list(progress.track(heads, FITTING_HEADS, len(levels) * (len(levels) > 1)))


def fit_heads(
    values: Tensor,
    labels: Tensor,
    n_train: int,
    levels: Sequence[float],
    settings: HeadSettings,
    device: torch.device,
    keep: Tensor | None = None,
    costs: Tensor | None = None,
    near: Sequence[LevelHead] | None = None,
    max_rounds: int = 60,
) -> Iterator[LevelHead]:
    """Fit to the first `n_train` rows, or those of them in `keep`; calibrate on the other rows."""
    x, y = values[:n_train], labels[:n_train]
    held, truth = values[n_train:], labels[n_train:]
    balance = maths.is_imbalanced(y) if settings.balance is None else settings.balance
    weight = maths.class_weights(y) if balance else torch.ones(n_train)
    # MPS has neither float64 nor the sparse products that the solver uses.
    solver_device = device if device.type == "cuda" else torch.device("cpu")
    signed = None if costs is None else costs.transpose(0, 1)
    problem = Problem(x, y, weight if keep is None else weight * keep, solver_device, signed)
    tau = settings.tau if settings.measure == "ncc" else None
    heads = fit_path(problem, levels, tau, settings.alpha, max_rounds)
    if near:
        starts = [
            (Solution(h.weight, h.bias, h.lam, True, 0, h.reached), h.nec if tau is None else h.ncc)
            for h in near
        ]
        heads = fit_near(problem, levels, starts, tau, settings.alpha, max_rounds)
    for level, head in zip(levels, heads, strict=True):
        w, b = head.weight.cpu(), head.bias.cpu()
        logits = held @ w + b
        right = (logits.argmax(1) == truth).float()
        yield LevelHead(
            level,
            w,
            b,
            fit_temperature(logits, truth),
            head.lam,
            measures.ncc(x, head.weight, settings.tau),
            measures.ncc_of_predictions(x, w, b, settings.tau),
            measures.nec(w),
            head.converged,
            head.reached,
            float((right * maths.class_weights(truth) if balance else right).mean()),
        )


def fit_temperature(logits: Tensor, labels: Tensor) -> float:
    rows = maths.sample_rows(len(labels), 4 * maths.CHUNK)
    logits, labels = logits[rows].double(), labels[rows]
    # As in Platt scaling, a little smoothing keeps a faultless split from proving certainty.
    doubt = 1 / (len(labels) + 2)

    def loss(log_temperature: float) -> float:
        scaled = logits / math.exp(log_temperature)
        return float(functional.cross_entropy(scaled, labels, label_smoothing=doubt))

    return math.exp(scipy.optimize.minimize_scalar(loss, bounds=(-4, 4), method="bounded").x)
