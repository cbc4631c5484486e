"""Learning a concept from a few answers, by Gaussian process regression on region features.

Each region has a linear kernel. The answers' marginal likelihood says how much each counts, which
is how a concept finds its region, and the result is again a sum of linear detectors.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from mcbm import maths, progress
from mcbm.backbones.preprocess import Preprocess
from mcbm.concepts import detectors
from mcbm.concepts.calibration import calibrated
from mcbm.concepts.concept_set import Answers, Aucs, Held, Quality, Rounds
from mcbm.concepts.evidence import class_shares
from mcbm.concepts.verdict import Verdict, verdict
from mcbm.data.sampling import training_sample
from mcbm.features.feature_set import FeatureSet
from mcbm.features.place import PHOTO, WINDOWS, Place
from mcbm.model.concept import GOOD, Evidence
from mcbm.model.layer import Layer
from mcbm.store.stages import stage

NOISE = 0.3
_POOL, _WINDOWED = 1500, 300
_SHRINK = 1.0  # of the windows' mean variance, added along every axis
_MOST_WEIGHED, _MOST_ANSWERS = 400, 4096
_PRIOR_SHARE = 0.25  # of the regions' weights, whatever the answers say
_KEPT_WEIGHT = 0.9
_BASE_SLOPE, _BASE_VARIANCE = 0.2, 0.02  # of the answer, per deviation of a discovered concept
_INSIDE = 0.6  # of the weight, for a region to count as the concept's own
_PAGE, _SETTLED = 15, 0.985
_MOST_CHECKED = 200  # answers of each kind
_NEARLY_PERFECT = 0.8, 0.95  # the low end of the ROC-AUC's interval, and itself
_CLASS_AXES, _STRETCH = 32, 0.5
_TEMPERATURE = 2  # of the marginal likelihood, which so few answers make too sure of itself


class Posterior(NamedTuple):
    weights: Tensor
    """(regions,) how much each region counts."""
    linear: Tensor
    """(regions, F), on the standardised features."""
    offset: float
    slope: float
    """On the discovered concept's value."""
    left_out: Tensor
    """Each answer, as the others predict it."""


Learned = tuple[Layer, int | None, Quality, Evidence]
"""A concept, its region, and how well it follows the answers."""


class _Standard(NamedTuple):
    pool: Tensor
    """(regions, P, F), the pool's standardised and stretched features."""
    mean: Tensor
    scale: Tensor
    axes: Tensor
    """(regions, A, F), along which the classes differ, as most of what an expert looks for does."""
    prior: Tensor
    """Favours regions that are usually in sight, and that differ between classes."""


class Learner:
    """What all taught concepts of a feature set share. Only training and validation rows count."""

    def __init__(self, features: FeatureSet, view: Callable[[], Preprocess] | None = None) -> None:
        self.seen, dataset = features.seen, features.dataset
        self.view = view or (lambda: features.extractor().backbone.spec.preprocess)
        self.test_digests = set(dataset.photos.digests[dataset.test])
        self._excluded = set(dataset.excluded)
        digests = enumerate(self.seen.dataset.photos.digests)
        self.row_of = {d: row for row, d in reversed(list(digests)) if d not in self.test_digests}

    @cached_property
    def order(self) -> Tensor:
        """The training rows that may be asked about, with the classes in turn."""
        rows = training_sample(self.seen.dataset, self.seen.dataset.n_train)
        return rows[torch.isin(rows, torch.tensor(list(self.row_of.values())))]

    @property
    def pool(self) -> Tensor:
        return self.order[:_POOL]

    def _raw(self, rows: Tensor) -> Tensor:
        if self.seen.regions is None:
            return self.seen.read(rows, PHOTO)[None]
        return self.seen.by_region(rows).transpose(0, 1)

    @cached_property
    def _standard(self) -> _Standard:
        x, labels = self._raw(self.pool), self.seen.dataset.labels[self.pool]
        mean, variance = x.mean(1, keepdim=True), x.var(1, correction=0)
        total = variance.sum(1).clamp_min(1e-9)
        telling = (torch.stack([class_shares(inputs, labels) for inputs in x]) * variance).sum(
            1
        ) / total
        prior, scale = mean[:, 0, 0] ** 2 * (telling + 1e-3) + 1e-9, total.sqrt()[:, None, None]
        x = (x - mean) / scale
        members = functional.one_hot(labels.unique(return_inverse=True)[1]).float()
        class_means = (members / members.sum(0)).T @ x
        _, sizes, axes = torch.linalg.svd(class_means, full_matrices=False)
        axes = (axes * (sizes > 1e-5)[..., None])[:, : min(members.shape[1] - 1, _CLASS_AXES)]
        return _Standard(_stretched(x, axes).contiguous(), mean, scale, axes, prior / prior.sum())

    @cached_property
    def window_spread(self) -> tuple[Tensor, Tensor]:
        """The windows' mean, and the matrix that whitens them."""
        x = self.seen.read(self.pool[:_WINDOWED], WINDOWS)[..., 1:].flatten(0, 1)
        sizes, axes = torch.linalg.eigh(x.T.cov())
        return x.mean(0), axes / (sizes + _SHRINK * sizes.mean()).clamp_min(1e-12).sqrt()

    def _inputs(self, rows: Tensor) -> Tensor:
        standard = self._standard
        return _stretched((self._raw(rows) - standard.mean) / standard.scale, standard.axes)

    def prior(self, held: Held) -> Tensor:
        prior = self._standard.prior
        if held is None:
            return prior
        return torch.zeros_like(prior).index_fill(0, torch.tensor(held), 1 / len(held))

    def kernel(self, rows: Tensor, weights: Tensor) -> Tensor:
        """Return the prior covariance of a concept among some rows."""
        x = _side_by_side(self._inputs(rows), _heaviest(weights))
        return x @ x.T + 1

    def known(self, answers: Answers) -> tuple[Tensor, Tensor]:
        """Return the rows that have a yes or a no, in the order given, and 1 or 0 for each."""
        given = ((self.row_of.get(digest), answer) for digest, answer in answers.items())
        pairs = [(row, a) for row, a in given if None not in (row, a) and row not in self._excluded]
        rows, present = torch.tensor(pairs[-_MOST_ANSWERS:], dtype=torch.long).view(-1, 2).T
        return rows, present.float()

    def posterior(self, rows: Tensor, present: Tensor, base: Layer | None, held: Held) -> Posterior:
        """`base` is the discovered concept that the answers correct, `held` in those regions."""
        x, z, n = self._inputs(rows), self._values(base, rows), len(rows)
        target = present - _BASE_SLOPE * z
        mean = float(target.mean()) if 0 < present.sum() < n else 0.5
        target, weights = target - mean, self.prior(held)
        if held is None and len(weights) > 1 and len(present.unique()) > 1:
            last = slice(-_MOST_WEIGHED, None)
            weights = _weigh(x[:, last], target[last], weights)
        weights = _heaviest(weights)
        weight, left_out = (result[:, 0] for result in _regress(x, weights, z, target[:, None]))
        linear, used = torch.zeros_like(x[:, 0]), weights > 0
        linear[used] = weight[:-2].view(-1, x.shape[2]) * weights[used, None].sqrt()
        offset, slope = mean + float(weight[-2]), _BASE_SLOPE + float(weight[-1])
        return Posterior(weights, linear, offset, slope, present - target + left_out)

    def _values(self, base: Layer | None, rows: Tensor) -> Tensor:
        return torch.zeros(len(rows)) if base is None else base(self.seen.vectors[rows])[:, 0]

    def check(self, answers: Answers, rounds: Rounds, base: Layer | None, held: Held) -> Verdict:
        """Say whether answers confirm a name, be they taught or from a table.

        The regions keep their prior weights here, since fitted ones have seen every answer.
        """
        sides = (sorted(d for d in answers if answers[d] == side) for side in (True, False))
        some = sorted(chain(*(side[:_MOST_CHECKED] for side in sides)))
        some.sort(key=lambda digest: rounds.get(digest, 0))
        rows, present = self.known({digest: answers[digest] for digest in some})
        if len(present.unique()) < 2:
            return Verdict(Aucs(), Evidence(None, None, False, by_people=True, confirmed=False))
        digests, x = self.seen.dataset.photos.digests, self._inputs(rows)
        x = _side_by_side(x, _heaviest(self.prior(held)))
        turns = torch.tensor([rounds.get(digests[row], 0) for row in rows.tolist()])
        covariance, start = (
            x @ x.T + NOISE * torch.eye(len(x)),
            _BASE_SLOPE * self._values(base, rows),
        )
        return verdict(covariance, start, present, turns, self.seen.dataset.labels[rows])

    def on_pool(self, posterior: Posterior, base: Layer | None) -> Tensor:
        """Return the predicted answer, from about 0 to 1, for each photo of the pool."""
        values = torch.einsum("rnf,rf->n", self._standard.pool, posterior.linear) + posterior.offset
        return (
            values
            if base is None
            else values + posterior.slope * base(self.seen.vectors[self.pool])[:, 0]
        )

    def learn(self, answers: Answers, rounds: Rounds, base: Layer | None, held: Held) -> Learned:
        rows, present = self.known(answers)
        posterior, seen = self.posterior(rows, present, base, held), self.seen
        values = self.on_pool(posterior, base)
        layer = self._layer(posterior, min(float(values.mean()), 0.0))
        if base is not None:
            layer = layer.minus(base, torch.tensor([[-posterior.slope]]))
        layer = calibrated(layer, posterior.left_out, present, seen.vectors[self.pool])
        layer = layer.standardised(seen.learned)
        home = self._home(posterior.weights) if held is None else held[0]
        found, settled = self.check(answers, rounds, base, held), False
        if found.evidence.confirmed and len(rows) >= 2 * _PAGE:
            earlier = self.posterior(rows[:-_PAGE], present[:-_PAGE], base, held)
            alike = torch.stack([values, self.on_pool(earlier, base)]).corrcoef()[0, 1]
            settled = bool(alike > _SETTLED)
        quality = quality_of(found, present, settled, bool(seen.regions and seen.regions.windows))
        return layer, home, quality, found.evidence

    def _layer(self, posterior: Posterior, absent: float) -> Layer:
        _, mean, scale, axes, _ = self._standard
        weight = _stretched(posterior.linear[:, None], axes)[:, 0] / scale[:, 0]
        bias = posterior.offset - float((weight * mean[:, 0]).sum())
        if self.seen.regions is None:
            weight[0, 0] += bias
            return detectors.layer_of(self.seen, PHOTO, weight)
        # With all its regions out of sight, the concept is absent.
        weight[int((posterior.weights * mean[:, 0, 0] ** 8).argmax()), 0] += max(bias - absent, 0)
        used = posterior.weights.nonzero()[:, 0].tolist()
        layer = detectors.summed(self.seen, list(map(Place.of, used)), weight[used].view(1, -1))
        return replace(layer, bias=torch.tensor([min(bias, absent)]))

    def _home(self, weights: Tensor) -> int | None:
        """Return the smallest region that holds most of the weight; else the heaviest."""
        if self.seen.regions is None:
            return None
        members = self.seen.regions.members
        holds = (members @ members.T == members.sum(1)).float() @ weights > _INSIDE
        sizes = members.sum(1).masked_fill(~holds, torch.inf)
        return int(sizes.argmin() if holds.any() else weights.argmax())


def quality_of(found: Verdict, present: Tensor, settled: bool, could_point: bool) -> Quality:
    """A concept is `settled` if the last page of answers has hardly changed it."""
    aucs, confirmed, ones = found.aucs, bool(found.evidence.confirmed), int(present.sum())
    low, high = aucs.auc_interval or (0, 1)
    perfect = low > _NEARLY_PERFECT[0] and (aucs.auc or 0) > _NEARLY_PERFECT[1]
    enough = confirmed and len(present) >= 2 * _PAGE and (perfect or settled)
    too_few = not confirmed and high >= GOOD
    counts: dict[str, Any] = {"answers": len(present), "present": ones}
    counts["absent"] = len(present) - ones
    quality = Quality(**vars(aucs), **counts, too_few=too_few, enough=enough)
    if found.evidence.weak or not (confirmed or too_few):
        return replace(quality, advice="place" if could_point else "backbone")
    return replace(quality, advice=None) if enough else quality


def _regress(x: Tensor, weights: Tensor, base: Tensor, targets: Tensor) -> maths.Ridge:
    """Compute the Gaussian process's mean, which for linear kernels is a ridge regression."""
    both = torch.cat([_side_by_side(x, weights), torch.ones(len(base), 1), base[:, None]], dim=1)
    penalty = torch.full(both.shape[1:], NOISE)
    penalty[-1] /= _BASE_VARIANCE
    return maths.ridge(both, targets, penalty)


def _weigh(x: Tensor, target: Tensor, prior: Tensor) -> Tensor:
    """Weigh regions by the marginal likelihood of a kernel that is half theirs."""
    kernels, n = (x @ x.mT).double(), len(target)
    shared = (prior[:, None, None] * kernels).sum(0)
    root = torch.linalg.cholesky((kernels + shared) / 2 + 1 + NOISE * torch.eye(n))
    misfit = torch.cholesky_solve(target.double()[:, None], root)[..., 0] @ target.double()
    likelihood = -n / 2 * misfit.clamp_min(1e-9).log() - root.diagonal(dim1=1, dim2=2).log().sum(1)
    weights = (likelihood / _TEMPERATURE + prior.log()).softmax(0).float()
    return torch.lerp(weights, prior, _PRIOR_SHARE)


def _stretched(x: Tensor, axes: Tensor) -> Tensor:
    """Lengthen (regions, N, F) along some axes, so that fewer answers are needed for those."""
    return x + _STRETCH * (x @ axes.mT) @ axes


def _side_by_side(x: Tensor, weights: Tensor) -> Tensor:
    """Return rows whose dot products are the weighted sum of the regions' kernels."""
    used = weights > 0
    return (x[used] * weights[used, None, None].sqrt()).transpose(0, 1).flatten(1)


def _heaviest(weights: Tensor) -> Tensor:
    """Drop the lightest regions, which would only blur the map."""
    sizes, order = weights.sort(descending=True, stable=True)
    kept = weights.index_fill(0, order[sizes.cumsum(0) - sizes >= _KEPT_WEIGHT], 0)
    return kept / kept.sum()


@stage("checked")
def check_columns(seen: FeatureSet, labels: Tensor, rounds: list[Rounds]) -> list[Evidence]:
    """Check each column of a table's labels (photos, K), which are 1, 0, or -1 if not known."""
    learner, digests = Learner(seen), seen.dataset.photos.digests

    def answers(column: Tensor) -> Answers:
        return {d: bool(x) for d, x in zip(digests, column.tolist(), strict=False) if x >= 0}

    columns = progress.track(zip(labels.T, rounds, strict=True), "Checking names", len(rounds))
    return [learner.check(answers(column), turns, None, None).evidence for column, turns in columns]
