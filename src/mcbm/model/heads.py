"""Sparse heads at several levels, with calibrated probabilities."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import scipy
import torch
from torch import Tensor, nn
from torch.nn import functional

from mcbm import maths, progress
from mcbm.config import HeadSettings
from mcbm.data.dataset import Dataset
from mcbm.features.feature_set import FeatureSet
from mcbm.fields import added
from mcbm.model.layer import Layer
from mcbm.recipe import RECIPE
from mcbm.sparse import measures
from mcbm.sparse.problem import Problem
from mcbm.sparse.search import fit_near, fit_path
from mcbm.sparse.solver import Head as Solution
from mcbm.sparse.solver import solve_from
from mcbm.store.cache import scratch
from mcbm.store.records import key
from mcbm.store.stages import Stages, stage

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


def concept_values(layer: Layer, features: maths.Rows) -> Tensor:
    values = scratch(len(features), len(layer.bias))
    for rows in maths.chunks(len(features)):
        values[rows] = layer(features[rows])
    return values


def only_for(concepts: int, classes: int, cost: float) -> Tensor:
    """Return costs under which concepts may count for any class, and against none."""
    return torch.tensor([cost, torch.inf])[None, :, None].repeat(concepts, 1, classes)


@dataclass(frozen=True)
class Copies:
    """The features of edited copies of some training photos, which heads also learn from."""

    rows: Tensor
    vectors: Tensor


@dataclass(frozen=True)
class Followed:
    """What heads learn in place of the labels: some classes for each photo, and their shares."""

    classes: Tensor
    """(photos, a few), the likeliest first."""
    shares: Tensor


@dataclass(frozen=True)
class HeadFitter:
    """Fits heads to the first `n_train` rows, or those in `keep`, and calibrates on the others."""

    values: Tensor
    labels: Tensor
    n_train: int
    settings: HeadSettings
    device: str
    keep: Tensor | None = None
    costs: Tensor | None = None
    rounds: int = 60
    """The most that the solver takes for one penalty."""
    ridge: float = 0
    """As in the recipe. The paper's head has none."""
    normal: int | None = added(None)
    """The class that gets no weight of its own, but the negative of the others' weights."""

    def for_layer(self, layer: Layer, data: Dataset) -> "HeadFitter":
        """Take the penalties that suit the layer whose values these are."""
        ridge = 0 if layer.softness is None else RECIPE.prices.ridge
        if data.normal is not None and layer.costs is None:
            layer = replace(layer, costs=only_for(len(layer.bias), len(data.classes), 1))
        return replace(self, costs=layer.costs, ridge=ridge, normal=data.normal)

    @cached_property
    def _balance(self) -> bool:
        given = self.settings.balance
        return maths.is_imbalanced(self.labels[: self.n_train]) if given is None else given

    @cached_property
    def _weights(self) -> Tensor:
        y = self.labels[: self.n_train]
        weight = maths.class_weights(y) if self._balance else torch.ones(len(y))
        return weight if self.keep is None else weight * self.keep

    @cached_property
    def _problem(self) -> Problem:
        x, y, weight = self.values[: self.n_train], self.labels[: self.n_train], self._weights
        signed = None if self.costs is None else self.costs.transpose(0, 1)
        if signed is not None and self.normal is not None:
            signed = signed.index_fill(2, torch.tensor(self.normal), torch.inf)
        ridge = self.ridge / float(weight.sum() * (y.max() + 1))
        return Problem(x, y, weight, torch.device(self.device), signed, ridge, scratch)

    @property
    def _search(self) -> tuple[float | None, float, int]:
        settings = self.settings
        return settings.tau if settings.measure == "ncc" else None, settings.alpha, self.rounds

    def fit(self, level: float, sparser: LevelHead | None = None) -> LevelHead:
        """Fit a head, going on from that of a lower level if there is one."""
        if sparser and not sparser.reached:
            return replace(sparser, level=level)
        start = self._solution(sparser) if sparser else None
        found = fit_path(self._problem, level / self._sides, *self._search, start)
        return self._finished(level, found)

    def fit_each(self, levels: Iterable[float]) -> list[LevelHead]:
        """Fit a head for each of some ascending levels."""
        heads: list[LevelHead] = []
        for level in levels:
            heads.append(self.fit(float(level), heads[-1] if heads else None))
        return heads

    def refit(self, near: LevelHead) -> LevelHead:
        """Fit a head, starting from that of the same level in a similar problem."""
        found = fit_near(
            self._problem, near.level / self._sides, self._solution(near), *self._search
        )
        return self._finished(near.level, found)

    def at_penalty(self, near: LevelHead) -> LevelHead:
        """Fit a head under another's penalty, so that the logits of both have one scale."""
        how = near.lam, self.settings.alpha, 1e-3, self.rounds
        return self._finished(near.level, solve_from(self._problem, self._solution(near), *how))

    @property
    def _sides(self) -> int:
        """A weight that is mirrored into the normal class counts twice towards the level."""
        return 1 if self.normal is None else 2

    def _solution(self, head: LevelHead) -> Solution:
        return Solution(
            self._sides * head.weight, head.bias, head.lam, head.converged, 0, head.reached
        )

    def _mirrored(self, weight: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
        """Give the normal class the negative of every weight, and fit one scale and the biases.

        The penalty shrinks all weights, which would leave faint defects on the normal side.
        """
        weight = weight / 2
        weight[:, self.normal] = -weight.relu().sum(1)
        rows = maths.sample_rows(self.n_train, 4 * maths.CHUNK)
        logits, counts = self.values[rows] @ weight, self._weights[rows]
        doubt = RECIPE.prices.doubt
        truth = functional.one_hot(self.labels[rows], len(bias)) * (1 - doubt) + doubt / len(bias)
        shares = (counts / counts.sum())[:, None]

        def loss(point: Tensor) -> tuple[Tensor, Tensor]:
            logs = (point[0].exp() * logits + point[1:]).log_softmax(1)
            slopes = shares * (logs.exp() - truth)
            by_scale = (slopes * logits).sum()[None] * point[0].exp()
            return -(shares * truth * logs).sum(), torch.cat([by_scale, slopes.sum(0)])

        point = maths.minimise(torch.cat([torch.zeros(1), bias]), loss, 50)
        return weight * point[0].exp(), point[1:]

    def _finished(self, level: float, solution: Solution) -> LevelHead:
        x, tau, truth = self._problem.x, self.settings.tau, self.labels[self.n_train :]
        weight, bias = solution.weight.cpu(), solution.bias.cpu()
        if self.normal is not None:
            weight, bias = self._mirrored(weight, bias)
        logits = self.values[self.n_train :] @ weight + bias
        right = (logits.argmax(1) == truth).float()
        return LevelHead(
            level,
            weight,
            bias,
            fit_temperature(logits, truth),
            solution.lam,
            measures.ncc(x, weight.to(solution.weight), tau),
            measures.ncc_of_predictions(x, weight, bias, tau),
            measures.nec(weight),
            solution.converged,
            solution.reached,
            float((right * maths.class_weights(truth) if self._balance else right).mean()),
        )


@dataclass(frozen=True)
class HeadTask:
    """All that a run's heads are fitted to."""

    seen: FeatureSet
    layer: Layer
    settings: HeadSettings
    keep: Tensor | None
    copies: Copies | None = None
    followed: Followed | None = None

    @cached_property
    def cache_key(self) -> str:
        return key(self.seen, self.layer, self.settings, self.keep, self.copies, self.followed)

    @cached_property
    def fitter(self) -> HeadFitter:
        seen, layer, settings, keep = self.seen, self.layer, self.settings, self.keep
        values, data = concept_values(layer, seen.vectors), seen.dataset
        labels, n_train, source = data.labels, data.n_train, torch.arange(len(values))

        def room(rows: Tensor) -> Tensor:
            return scratch(len(rows), len(layer.bias))

        if copies := self.copies:
            source = torch.cat([copies.rows, source])
            values = torch.cat([layer(copies.vectors), values], out=room(source))
        if copies or data.excluded:
            rows = data.used[source].nonzero()[:, 0]
            values, source = torch.index_select(values, 0, rows, out=room(rows)), source[rows]
            labels, n_train = labels[source], int((source < n_train).sum())
            keep = None if keep is None else keep[source[:n_train]]
        if followed := self.followed:
            # A training photo stands once for each of its classes, with that one's weight.
            classes, shares = followed.classes[source], followed.shares[source]
            rows, ranks = (shares[:n_train] >= _LEAST_SHARE).nonzero().T
            keep = shares[rows, ranks] * (1 if keep is None else keep[rows])
            every = torch.cat([rows, torch.arange(n_train, len(values))])
            values = torch.index_select(values, 0, every, out=room(every))
            labels, n_train = torch.cat([classes[rows, ranks], classes[n_train:, 0]]), len(rows)
            settings = replace(settings, balance=False)  # The black box has its own balance.
        fitter = HeadFitter(values, labels, n_train, settings, str(seen.device), keep)
        return fitter.for_layer(layer, data)


@stage("head")
def learn_head(task: HeadTask, level: float, sparser: LevelHead | None) -> LevelHead:
    return task.fitter.fit(level, sparser)


@stage("head")
def relearn_head(task: HeadTask, near: LevelHead) -> LevelHead:
    return task.fitter.refit(near)


def learn_heads(task: HeadTask, levels: Sequence[float], cached: Stages) -> list[LevelHead]:
    """Fit a head for each of some ascending levels. Each is a stage, and starts from the last."""
    heads: list[LevelHead] = []
    for level in progress.track(levels, FITTING_HEADS, len(levels) * (len(levels) > 1)):
        heads.append(cached(learn_head)(task, float(level), heads[-1] if heads else None))
    return heads


def fit_temperature(logits: Tensor, labels: Tensor) -> float:
    rows = maths.sample_rows(len(labels), 4 * maths.CHUNK)
    logits, labels = logits[rows].double(), labels[rows]
    # As in Platt scaling, a little smoothing keeps a faultless split from proving certainty.
    doubt = 1 / (len(labels) + 2)

    def loss(log_temperature: float) -> float:
        scaled = logits / math.exp(log_temperature)
        return float(functional.cross_entropy(scaled, labels, label_smoothing=doubt))

    return math.exp(scipy.optimize.minimize_scalar(loss, bounds=(-4, 4), method="bounded").x)
