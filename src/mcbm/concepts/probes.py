"""Ridge regressions from one region's features, of which grounded concepts are made."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from mcbm import maths
from mcbm.concepts.labels import Labels
from mcbm.features.feature_set import FeatureSet
from mcbm.model.layer import Layer, Probes

_RIDGE = 2.5  # for features of about unit length
_MOST_ROWS = 8192
_HIDDEN = 0.2  # A region that is out of sight counts as this many deviations below average.
_THRESHOLD = 0.5  # deviations, below which a latent's probe is silent


def inputs(features: FeatureSet, rows: Tensor, region: int | None) -> Tensor:
    """Return a region's features. The whole photo's are given the same form, always in sight."""
    if region is not None:
        return features.region(rows, region)
    mean, scale = features.pooled_moments
    return torch.cat([torch.ones(len(rows), 1), (features.pooled[rows] - mean) / scale], dim=1)


def regress(x: Tensor, y: Tensor, strength: float = 1.0) -> maths.Ridge:
    """The first feature stands for the intercept, and is hardly penalised."""
    penalty = torch.full(x.shape[1:], strength * _RIDGE, dtype=torch.float64)
    penalty[0] /= 100
    return maths.ridge(x, y, penalty)


def explained(x: Tensor, y: Tensor) -> Tensor:
    """Return the share of each column's variance that a ridge probe predicts, cross-validated."""
    error = (regress(x, y).left_out - y).square().mean(0)
    return 1 - error / y.var(0, correction=0).clamp_min(1e-12)


def standard_probes(x: Tensor, y: Tensor) -> Tensor:
    """Fit y where the region is in sight; return weights whose outputs there are standardised."""
    visible = x[:, :1]
    weight, mass = (
        regress(x, visible * maths.standardise(y)).weight.T,
        visible.square().sum().clamp_min(1e-9),
    )
    weight[:, 0] -= (x @ weight.T * visible).sum(0) / mass
    return weight / ((x @ weight.T).square().sum(0) / mass).sqrt().clamp_min(1e-6)[:, None]


def look_and_latent(
    seen: FeatureSet,
    regions: Sequence[int | None],
    looks: tuple[Tensor, Tensor],
    latents: tuple[Tensor, Tensor],
    shares: Tensor,
) -> Layer:
    """Make each concept a mix of two probes on its region: one for its look, one for its latent.

    `looks` and `latents` are each some rows and their targets (rows, K). The latent's probe is
    rectified, as the latent is, so on photos without the latent the look alone sets the order.
    A concept with a share of 1 has no look, and stays linear.
    """
    parts, order = [], []
    for region in dict.fromkeys(regions):
        own = torch.tensor([k for k, other in enumerate(regions) if other == region])
        look = standard_probes(inputs(seen, looks[0], region), looks[1][:, own])
        x = inputs(seen, latents[0], region)
        latent, share = standard_probes(x, latents[1][:, own]), shares[own]
        if region is None:
            part = layer_of(seen, None, torch.lerp(look, latent, share[:, None] * 2 / 3))
        else:
            look[:, 0] += _HIDDEN / (1 - share).clamp_min(0.25)
            latent[:, 0] += torch.where(share < 1, -_THRESHOLD, _HIDDEN)
            spread = (x @ latent.T).relu().square().sum(0) / x[:, 0].square().sum().clamp_min(1e-9)
            part = layer_of(seen, region, look * (1 - share[:, None]))
            second = layer_of(
                seen, region, latent * (share / spread.sqrt().clamp_min(1e-3))[:, None]
            )
            assert part.probes and second.probes
            rectified = replace(second.probes, rectified=share < 1)
            part = replace(part, probes=part.probes.beside(rectified, 0))
        parts.append(part)
        order.append(own)
    return Layer.joined(parts).take(torch.cat(order).argsort())


def layer_of(features: FeatureSet, region: int | None, weight: Tensor) -> Layer:
    """Return the concepts that are linear in a region's `inputs`, with the weight (K, F)."""
    count, one = len(weight), torch.ones(len(weight))
    if region is None:
        mean, scale = features.pooled_moments
        own = weight[:, 1:] / scale
        return Layer(own, weight[:, 0] - own @ mean, one, -one, one)
    where = torch.full((count,), region)
    probes = Probes(torch.arange(count), where, weight, one < 0, one)
    return Layer(torch.zeros(count, features.ids.width), 0 * one, one, -one, one, probes=probes)


def learn_in_regions(
    seen: FeatureSet, labels: Labels, given: Sequence[int | None], keep: Tensor | None
) -> tuple[Layer, list[int | None]]:
    """Fit each concept to its labels, in its `given` region or else where that works best.

    A region that is out of sight gives 0, which is "absent".
    """
    assert seen.regions is not None
    everywhere, parts, chosen = [None, *range(seen.regions.shape[0])], [], []
    answers = [(rows, y) for _, rows, y in labels.answers()]
    if keep is not None:
        answers = [(rows[keep[rows]], y[keep[rows]]) for rows, y in answers]
    quality: dict[int, Tensor] = {}
    for k, (rows, present) in enumerate(answers):
        if given[k] is None and k not in quality:
            # A table labels many concepts on the same photos, and they share the work.
            alike = [j for j in range(k, len(answers)) if torch.equal(answers[j][0], rows)]
            some = maths.sample_rows(len(rows), _MOST_ROWS // 4)
            y = torch.stack([answers[j][1][some] for j in alike], dim=1)
            fits = torch.stack([explained(inputs(seen, rows[some], r), y) for r in everywhere])
            quality |= dict(zip(alike, fits.T, strict=True))
        chosen.append(everywhere[int(quality[k].argmax())] if given[k] is None else given[k])
        some = maths.sample_rows(len(rows), _MOST_ROWS)
        x = inputs(seen, rows[some], chosen[-1])
        parts.append(layer_of(seen, chosen[-1], regress(x, present[some, None], 0.5).weight.T))
    return Layer.joined(parts), chosen
