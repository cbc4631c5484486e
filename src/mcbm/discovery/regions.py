"""Finding regions: clusters of patch tokens, which tend to be the same parts in every photo."""

from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from mcbm import maths
from mcbm.features.cells import COLOURS
from mcbm.features.regions import RegionPool, Regions, visibility
from mcbm.recipe import RECIPE

_MOST_TOKENS = 40_000


class Layout(NamedTuple):
    """Where J clusters lie, on average, in the photos that show them."""

    rate: Tensor
    """(J,) the share of photos that show each."""
    distance: Tensor
    """(J, J) between a point of one and a point of the other. The diagonal is their spread."""
    below: Tensor
    """(J, J) from -1, if the first is straight above the second, to 1."""


def layout(masks: Tensor) -> Layout:
    """Measure masks (N, J, H, W)."""
    rows, columns = ((torch.arange(n) + 0.5) / n for n in masks.shape[2:])
    points, masks = torch.cartesian_prod(rows, columns), masks.flatten(2)
    shown = (visibility(masks) > 0.25).float()
    both = shown[:, :, None] * shown[:, None]
    weights = masks / masks.sum(2, keepdim=True).clamp_min(1e-9)
    distance = (weights @ torch.cdist(points, points) @ weights.mT).clamp_min(1e-3)
    height = weights @ points[:, 0]
    below = (height[:, :, None] - height[:, None]) / distance
    means = ((x * both).sum(0) / both.sum(0).clamp_min(1) for x in (distance, below))
    return Layout(shown.mean(0), *means)


def typical_photos(masks: Tensor, count: int) -> Tensor:
    """Choose from masks (N, H, W) that show a region well. The very largest are odd ones."""
    areas, order = masks.mean((1, 2)).sort(descending=True, stable=True)
    order = order[visibility(areas[:, None]) > 0.5]
    return order[len(order) // 8 :][:count]


def find_clusters(cells: Tensor, last_channels: int, seed: int) -> tuple[Regions, int]:
    """Return one region per cluster, and how many of the first are on the photos' subject.

    Clusters that most photos have, and that lie in one place, are the subject. It is clustered
    again more finely, so that small parts get a cluster of their own.
    """
    random, flat = maths.generator(seed), cells.flatten(0, 2)[:, : -len(COLOURS)]
    sample = flat[torch.randperm(len(flat), generator=random)[: 3 * _MOST_TOKENS]]
    mean = sample.mean(0)
    sample -= mean
    stages = sample[:_MOST_TOKENS].var(0).tensor_split([last_channels])
    scale = torch.cat([v.sum().clamp_min(1e-12).rsqrt().expand(len(v)) for v in stages])
    projection = scale.diag()
    if len(scale) > RECIPE.regions.axes:
        covariance = (sample[:_MOST_TOKENS] * scale).T.cov()
        projection = (
            projection @ torch.linalg.eigh(covariance).eigenvectors[:, -RECIPE.regions.axes :]
        )
    tokens = functional.normalize(sample @ projection)

    regions = partial(one_each, mean, projection)
    centres = spherical_kmeans(tokens[:_MOST_TOKENS], RECIPE.regions.clusters, random)
    placement = layout(RegionPool(regions(centres)).masks_of(cells))
    spread, common = placement.distance.diag(), placement.rate > RECIPE.regions.common
    subject = common & (
        spread < RECIPE.regions.compact * spread.masked_fill(~common, torch.inf).min()
    )
    if subject.sum() < 3:
        return regions(centres), 0
    inside = tokens[subject[(tokens @ centres.T).argmax(1)]][:_MOST_TOKENS]
    finer = spherical_kmeans(
        inside, min(RECIPE.regions.subject_clusters, 3 * int(subject.sum())), random
    )
    return regions(torch.cat([finer, centres[~subject]])), len(finer)


def one_each(mean: Tensor, projection: Tensor, centres: Tensor) -> Regions:
    """Make each cluster a region of its own."""
    return Regions(mean, projection, centres, torch.eye(len(centres)), 0 * centres)


def united(clusters: Regions, groups: list[list[int]], cells: Tensor) -> Regions:
    """Make a region of each group of clusters."""
    members = torch.stack([clusters.members[group].sum(0) for group in groups])
    regions = replace(clusters, members=members, typical=members @ clusters.typical)
    pool, total, weight = RegionPool(regions), torch.zeros(1), torch.zeros(1)
    for part in cells.split(64):
        masks = pool.masks(part)
        weights = masks * (visibility(masks) / masks.sum(2).clamp_min(1e-9))[..., None]
        total, weight = total + (weights @ pool.tokens(part)).sum(0), weight + weights.sum((0, 2))
    return replace(regions, typical=total / weight[:, None].clamp_min(1e-9))


def spherical_kmeans(units: Tensor, count: int, random: torch.Generator) -> Tensor:
    """Return up to `count` unit centres, from a k-means++ start."""
    centres = units[torch.randint(len(units), (1,), generator=random)]
    nearest = units @ centres[0]
    while len(centres) < count and nearest.min() < 0.999:
        far = (1 - nearest).clamp_min(0).square()
        centres = torch.cat([centres, units[torch.multinomial(far, 1, generator=random)]])
        nearest = nearest.maximum(units @ centres[-1])
    for _ in range(25):
        owners = (units @ centres.T).argmax(1)
        centres = functional.normalize((1e-6 * centres).index_add_(0, owners, units))
    return centres
