"""Near copies of photos: resized, saved again, slightly cropped or shifted, mirrored or turned."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import scipy
import torch
from PIL import Image
from torch import Tensor
from torch.nn import functional

from mcbm import maths, progress
from mcbm.data import overlay
from mcbm.data.photos import Photos
from mcbm.store.cache import VectorCache, scratch

_SIDE = 12  # pixels
_ALIKE, _SAME = 0.75, 0.975  # cosines of whitened miniatures
_SHARED = 0.85  # of their detail; neighbouring wafers of one ingot reach 0.8
_MIXED = 0.05  # of the photos that have a like one; if it is of another class, things look alike
_BLOCK = 2048
_EVERY_VIEW_BELOW, _ALL_PAIRS_BELOW = 2 * _BLOCK, 8 * _BLOCK  # photos
_ROUNDS = 3
_NEIGHBOURS, _OVERLAID = 32, 3
_CROP = 0.94
_OFFSETS = [(x, y) for x in (0, -1, 1) for y in (0, -1, 1)]


@dataclass(frozen=True)
class Duplicate:
    rows: tuple[int, int]
    similarity: float


class _Pairs(NamedTuple):
    first: Tensor
    second: Tensor
    cosine: Tensor
    affine: Tensor
    """(pairs, 2, 3), which lays the second photo over the first."""

    def take(self, rows: Tensor) -> "_Pairs":
        return _Pairs(*(column[rows] for column in self))


def near_duplicates(photos: Photos, labels: Tensor, groups: Tensor) -> list[Duplicate]:
    """Return each photo that has a near copy in another group, with it; the closest first."""
    pairs, likeness, done = _near_copies(photos, labels), dict[tuple[int, int], float](), set[int]()
    pairs = pairs.take(groups[pairs.first] != groups[pairs.second])
    for first, second, cosine in zip(*(column.tolist() for column in pairs[:3]), strict=True):
        if not {first, second} <= done:
            likeness[first, second] = min(cosine, 1)
            done |= {first, second}
    return [Duplicate(*found) for found in likeness.items()]


def near_copy_sets(photos: Photos, labels: Tensor) -> Iterator[np.ndarray]:
    """Number the photos so that chains of near copies share a number; then ever more strictly."""
    pairs = _near_copies(photos, labels)
    for least in (_ALIKE, 0.9, 0.98):
        first, second, cosine, _ = (column.numpy() for column in pairs.take(pairs.cosine > least))
        graph = scipy.sparse.coo_array((cosine, (first, second)), (len(photos),) * 2)
        yield scipy.sparse.csgraph.connected_components(graph, directed=False)[1]


def _near_copies(photos: Photos, labels: Tensor) -> _Pairs:
    """Return the pairs whose miniatures are alike, the closest first.

    A pair must also share its fine detail if the likeness may be chance: if it took a turn or a
    crop to find, or if photos of different classes are alike too, as products off a line are.
    """
    pairs = _Pairs(*map(torch.cat, zip(*_alike(photos), strict=True)))
    pairs = pairs.take(pairs.cosine.argsort(descending=True, stable=True))
    plain = (pairs.affine == torch.eye(2, 3)).flatten(1).all(1)
    both = torch.stack(pairs[:2])
    mixed = both[:, plain & (labels[pairs.first] != labels[pairs.second])].unique()
    look_alike = len(mixed) > max(_MIXED * len(both[:, plain].unique()), 2 * _OVERLAID)
    same = pairs.cosine > _SAME
    kept = plain & same if look_alike else plain | same
    doubted, tries, done = list[int](), [0] * len(photos), set(map(tuple, both.T[kept].tolist()))
    for k, (first, second) in enumerate(both.T.tolist()):
        if (first, second) not in done and min(tries[first], tries[second]) < _OVERLAID:
            doubted.append(k)
            done.add((first, second))
            tries[first], tries[second] = tries[first] + 1, tries[second] + 1
    grey = lru_cache(_EVERY_VIEW_BELOW)(lambda row: overlay.grey(photos.open(row, overlay.SIDE)))
    with progress.bar("Laying like photos over each other", len(doubted)) as advance:
        for part in maths.chunks(len(doubted), 32):
            some = pairs.take(torch.tensor(doubted[part]))
            stacks = (torch.stack([grey(row) for row in rows.tolist()]) for rows in some[:2])
            kept[doubted[part]] = (
                overlay.shared_detail(next(stacks), next(stacks), some.affine) > _SHARED
            )
            advance(len(some.first))
    return pairs.take(kept)


def _alike(photos: Photos) -> Iterator[_Pairs]:
    """Compare miniatures as they are, and in further views.

    In a large set the only further view is each photo's standard orientation.
    """
    few = len(photos) < _EVERY_VIEW_BELOW
    views = _miniatures(photos, [None, *_OFFSETS * few])
    whole, same = views[:, 0], torch.eye(3).expand(len(photos), 3, 3)
    units = _whitener(whole)
    plain = units(whole)
    yield from _compared(plain, plain, same, same)
    if not few:
        turns = torch.cat([_standard_turns(part) for part in whole.split(_BLOCK)])
        upright = scratch(*whole.shape)
        for rows in maths.chunks(len(whole), _BLOCK):
            upright[rows] = _turned(whole[rows], turns[rows])
        upright = _whitener(upright)(upright)
        for pairs in _compared(upright, upright, turns, turns):
            yield pairs.take((turns[pairs.first] != turns[pairs.second]).flatten(1).any(1))
        return
    for turn in _turns()[1:]:
        turns = turn.expand_as(same)
        yield from _compared(plain, units(_turned(whole, turns)), same, turns)
    crops = [_crop(offset).expand_as(same) for offset in _OFFSETS]
    units = _whitener(views[:, 1])
    for k, crop in enumerate(crops, start=1):
        yield from _compared(units(whole), cropped := units(views[:, k]), same, crop)
        yield from _compared(units(views[:, 1]), cropped, crops[0], crop) if k > 1 else ()


def _turns() -> Tensor:
    """Return the eight ways to mirror and turn a square, as maps (8, 3, 3). The first is none."""
    flips = [torch.tensor([x, y, 1.0]).diag() for x in (1, -1) for y in (1, -1)]
    return torch.stack([*flips, *(flip[[1, 0, 2]] for flip in flips)])


def _crop(offset: tuple[int, int]) -> Tensor:
    x, y = ((1 - _CROP) * step for step in offset)
    return torch.tensor([[_CROP, 0, x], [0, _CROP, y], [0, 0, 1]])


def _turned(miniatures: Tensor, turns: Tensor) -> Tensor:
    pictures = miniatures.unflatten(1, (_SIDE, _SIDE, 3)).permute(0, 3, 1, 2)
    grid = functional.affine_grid(turns[:, :2], list(pictures.shape), align_corners=False)
    turned = functional.grid_sample(pictures, grid, "nearest", align_corners=False)
    return turned.permute(0, 2, 3, 1).flatten(1)


def _standard_turns(miniatures: Tensor) -> Tensor:
    """Choose the turn under which each is most like one fixed pattern, as its copies will."""
    pattern = torch.randn(1, miniatures.shape[1], generator=maths.generator(0)).expand(8, -1)
    return _turns()[(miniatures @ _turned(pattern, _turns().mT).T).argmax(1)]


def _miniatures(photos: Photos, offsets: list[tuple[int, int] | None]) -> Tensor:
    """Return a few pixels of each photo and its crops, whatever their brightness and contrast."""
    crops = torch.stack([_crop(offset) if offset else torch.eye(3) for offset in offsets])
    corners = torch.tensor([[-1.0, -1, 1], [1, 1, 1]]) @ crops.mT
    boxes = ((corners[..., :2] + 1).clamp(0, 2) * 8 * _SIDE).flatten(1).tolist()

    def views(row: int) -> np.ndarray:
        photo = photos.open(row, 8 * _SIDE).resize((16 * _SIDE,) * 2, Image.Resampling.BOX)
        return np.stack([photo.resize((_SIDE,) * 2, Image.Resampling.BOX, box) for box in boxes])

    out = scratch(len(photos), len(offsets), 3 * _SIDE**2)
    cache = VectorCache("pixels", f"side-{_SIDE}-views-{len(offsets)}")
    missing = cache.read(photos.ids, out)
    with ThreadPoolExecutor(4) as pool, progress.bar("Comparing photos", len(missing)) as advance:
        for rows in (missing[part] for part in maths.chunks(len(missing), _BLOCK)):
            pixels = torch.from_numpy(np.stack(list(pool.map(views, rows)))).flatten(2).float()
            out[rows] = functional.normalize(pixels - pixels.mean(2, keepdim=True), dim=2)
            cache.add(photos.take(rows).ids, out[rows])
            advance(len(rows))
    return out


def _whitener(features: Tensor) -> Callable[[Tensor], Tensor]:
    """Whitening makes photos of one subject look unrelated, unless they share their details."""
    sample = features[maths.sample_rows(len(features), 4 * maths.CHUNK)]
    variances, axes = torch.linalg.eigh(sample.T.cov())
    mean, whiten = sample.mean(0), axes * (variances + variances.mean() + 1e-12).rsqrt()

    def units(rows: Tensor) -> Tensor:
        out = scratch(*rows.shape)
        for block in maths.chunks(len(rows), _BLOCK):
            out[block] = functional.normalize((rows[block] - mean) @ whiten)
        return out

    return units


def _compared(
    units: Tensor, others: Tensor, views: Tensor, other_views: Tensor
) -> Iterator[_Pairs]:
    """Yield the like pairs. Each row was seen through its view, a map (3, 3) into its photo."""
    for bucket in _buckets(units):
        for part in bucket.split(_BLOCK):
            cosines = (units[part] @ others[bucket].T).masked_fill_(part[:, None] == bucket, -1)
            best, partner = cosines.topk(min(_NEIGHBOURS, len(bucket)))
            row, rank = (best > _ALIKE).nonzero().T
            first, second = part[row], bucket[partner[row, rank]]
            affine = other_views[second] @ views[first].inverse()
            affine = affine.where((first < second)[:, None, None], affine.inverse())
            yield _Pairs(
                first.minimum(second), first.maximum(second), best[row, rank], affine[:, :2]
            )


def _buckets(units: Tensor) -> list[Tensor]:
    """In a large set, only photos that are nearest to the same random photo meet, several times."""
    if len(units) < _ALL_PAIRS_BELOW:
        return [torch.arange(len(units))]
    buckets: list[Tensor] = []
    for seed in range(_ROUNDS):
        anchors = units[maths.sample_rows(len(units), len(units) // _BLOCK, seed)]
        nearest = torch.cat([(part @ anchors.T).argmax(1) for part in units.split(_BLOCK)])
        buckets += nearest.argsort().split(nearest.unique(return_counts=True)[1].tolist())
    return buckets
