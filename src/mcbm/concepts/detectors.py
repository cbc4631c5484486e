"""Learning detectors from labels and a place: for names, tables, baselines and `add`."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from mcbm import maths
from mcbm.config import Settings
from mcbm.features.feature_set import FeatureSet
from mcbm.features.place import PHOTO, WINDOWS, Place
from mcbm.model.layer import Layer, Probes, Targets, calibrated, described
from mcbm.recipe import RECIPE
from mcbm.store.stages import stage

MOST_COMPARED = 2048
"""Rows, on which regions are compared."""
_WINDOW_PASSES = 60
_RESIDENT_BELOW = 2**26  # labels; more are computed again on every pass


@dataclass(frozen=True)
class Labelled:
    """What some detectors learn from."""

    places: list[Place]
    labels: Targets
    """By ranges of `rows`. For the windows: (rows, windows, K), perhaps for the first rows only."""
    ridge: float
    rows: Tensor | None = None
    """If not all training photos."""
    known: Targets | None = None
    """Says which photos have each concept, if `labels` is too soft for that."""


@stage("layer")
def learn_detectors(
    seen: FeatureSet, labelled: Labelled, passes: int = Settings.layer_passes, rectify: bool = False
) -> Layer:
    """Learn a detector for each column of labels, from the photos that are not excluded.

    Without regions, this is the paper's logistic regression on the pooled features.
    """
    places, ridge, rows = labelled.places, labelled.ridge, labelled.rows
    x = seen.train if rows is None else seen.vectors[rows]
    rows = torch.arange(len(x)) if rows is None else rows
    used = seen.dataset.used[rows]

    def in_use(labels: Targets) -> Targets:
        return lambda part: labels(part).where(used[part, None], torch.nan)

    known = in_use(labelled.known or labelled.labels)
    if seen.regions is None:
        linear = fit_logits(x, in_use(labelled.labels), seen.whitener, ridge, passes)
        layer = calibrated(*linear, x, known, rectify)
        return layer if used.all() else layer.standardised(seen.learned)
    y = labelled.labels(slice(0, len(rows)))
    kept = used[: len(y)].nonzero()[:, 0]
    inputs = torch.cat([seen.read(rows[kept], place) for place in places], dim=-1)
    if places == [WINDOWS]:
        weight = _in_each_window(inputs, y[kept], ridge, seen.device)
    else:
        weight = regress(inputs, y[kept], ridge, len(places)).weight.T
    return described(summed(seen, places, weight), x, known)


def _in_each_window(windows: Tensor, chances: Tensor, ridge: float, device: torch.device) -> Tensor:
    """Fit a logistic regression, and return its weight (K, F)."""
    x, y = windows[..., 1:].flatten(0, 1), chances.flatten(0, 1).to(device)

    def loss(part: slice, logits: Tensor) -> tuple[Tensor, Tensor]:
        return (functional.softplus(logits) - y[part] * logits).sum(), logits.sigmoid() - y[part]

    whitener = maths.Whitener(x, device)
    weight, bias = whitener.fit(x, y.shape[1], loss, ridge, _WINDOW_PASSES, curvature=0.02)
    return torch.cat([bias[:, None], weight], dim=1)


def fit_logits(
    features: Tensor, targets: Targets, whitener: maths.Whitener, ridge: float, passes: int
) -> tuple[Tensor, Tensor]:
    """Minimise cross-entropy over the known labels; return the weight (K, D) and the bias.

    Within a concept, present and absent labels weigh the same in total. `ridge` is the penalty
    per label, so a concept with fewer labels is held closer to zero.
    """
    n, device = len(features), whitener.mean.device
    concepts = targets(slice(0, 1)).shape[1]
    ones, zeros = torch.zeros(2, concepts, device=device)
    for rows in maths.chunks(n):
        labels = targets(rows).to(device)
        ones += labels.nansum(0)
        zeros += (1 - labels).nansum(0)
    typical = float((ones + zeros).mean().clamp_min(1))
    each_side = (ones + zeros) / 2 * n / typical

    def weights(rows: slice) -> tuple[Tensor, Tensor]:
        labels = targets(rows).to(device)
        present = labels.nan_to_num(0) * (each_side / ones.clamp_min(1e-6))
        return present, present + (1 - labels).nan_to_num(0) * (each_side / zeros.clamp_min(1e-6))

    resident = {
        r.start: weights(r) for r in maths.chunks(n if n * concepts < _RESIDENT_BELOW else 0)
    }

    def loss(rows: slice, logits: Tensor) -> tuple[Tensor, Tensor]:
        present, known = resident.get(rows.start) or weights(rows)
        value = (known * functional.softplus(logits) - present * logits).sum()
        return value, known * logits.sigmoid() - present

    return whitener.fit(features, concepts, loss, ridge / typical, passes, curvature=0.2)


def regress(x: Tensor, y: Tensor, strength: float = 1.0, regions: int = 1) -> maths.Ridge:
    """Fit a ridge regression. Each region's first feature is an intercept, and hardly penalised."""
    penalty = torch.full(x.shape[1:], strength * RECIPE.detectors.ridge, dtype=torch.float64)
    penalty[:: len(penalty) // regions] /= 100
    return maths.ridge(x, y, penalty)


def regress_windows(x: Tensor, y: Tensor) -> maths.Ridge:
    """Like `regress`, for a window's or a square's features, whose intercept is free."""
    return maths.ridge(
        x, y, torch.tensor([1e-6, *[RECIPE.detectors.for_squares] * (x.shape[1] - 1)])
    )


def explained(x: Tensor, y: Tensor) -> Tensor:
    """Return the share of each column's variance that a ridge probe predicts, cross-validated."""
    error = (regress(x, y).left_out - y).square().mean(0)
    return 1 - error / y.var(0, correction=0).clamp_min(1e-12)


def layer_of(features: FeatureSet, place: Place, weight: Tensor) -> Layer:
    """Return the concepts that are probes of what a place reads, with the weight (K, F)."""
    one = torch.ones(len(weight))
    if place == PHOTO:
        mean, scale = features.pooled_moments
        slopes = weight[:, 1:] / scale
        return Layer(slopes, weight[:, 0] - slopes @ mean, one, -one, one)
    unused = torch.zeros(len(weight), features.ids.width)
    return Layer(unused, 0 * one, one, -one, one, probes=[Probes.of(place, weight)])


def best_places(seen: FeatureSet, rows: Tensor, y: Tensor) -> tuple[list[Place], Tensor]:
    """Return the region that predicts each column of y best, or else the whole photo.

    With them comes each row as that place's probe predicts it from the other rows.
    """
    places = seen.places
    left_out = torch.stack([regress(seen.read(rows, place), y).left_out for place in places])
    best = (left_out - y).square().sum(1).argmin(0)
    return [places[k] for k in best.tolist()], left_out.gather(0, best.expand(1, *y.shape))[0]


def summed(features: FeatureSet, places: Sequence[Place], weight: Tensor) -> Layer:
    """Return the concepts that are linear in what several places read, side by side."""
    blocks = weight.chunk(len(places), dim=1)
    layer = layer_of(features, places[0], blocks[0])
    for place, block in zip(places[1:], blocks[1:], strict=True):
        layer = layer.minus(layer_of(features, place, block), -torch.eye(len(weight)))
    return layer
