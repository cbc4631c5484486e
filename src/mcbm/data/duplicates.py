"""Near copies of photos: resized, saved again, slightly cropped or shifted, mirrored or turned."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache, lru_cache, partial, reduce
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
from mcbm.store.records import key

_SIDE = 12  # pixels
_ALIKE, _SAME = 0.75, 0.975  # cosines of whitened miniatures
_SHARED = 0.85  # of their detail; neighbouring wafers of one ingot reach 0.8
_MIXED = 0.05  # of the photos that have a like one; if it is of another class, things look alike
_BLOCK = 2048
_EVERY_VIEW_BELOW, _ALL_PAIRS_BELOW = 2 * _BLOCK, 8 * _BLOCK  # photos
_ROUNDS = 3
_NEIGHBOURS, _OVERLAID = 32, 3
_CROP = 0.94
_TURNS, _CROPS = 8, [*range(8, 17)]  # among the views


@dataclass(frozen=True)
class Duplicate:
    rows: tuple[int, int]
    similarity: float


class _Pairs(NamedTuple):
    """Look-alike photos make millions, so the types are small."""

    rows: Tensor
    """(pairs, 2), the lower first."""
    views: Tensor
    """(pairs, 2): in which of `_views` each was seen."""
    cosine: Tensor

    @classmethod
    def joined(cls, *parts: "_Pairs") -> "_Pairs":
        """Keep each pair once as it is and once in its best other view; the closest first."""
        pairs = cls(*map(torch.cat, zip(*parts, strict=True)))
        pairs = pairs.take(pairs.cosine.argsort(descending=True, stable=True))
        return pairs.take(maths.times_before(2 * pairs.keys + pairs.plain) == 0)

    @property
    def keys(self) -> Tensor:
        return (self.rows[:, 0].long() << 31) + self.rows[:, 1]

    @property
    def plain(self) -> Tensor:
        return self.views[:, 0] == self.views[:, 1]

    def take(self, rows: Tensor) -> "_Pairs":
        return _Pairs(*(column[rows] for column in self))


def near_duplicates(photos: Photos, labels: Tensor, groups: Tensor) -> list[Duplicate]:
    """Return each photo that has a near copy in another group, with it; the closest first."""
    pairs = _near_copies(photos, labels, groups)
    pairs = pairs.take((maths.times_before(pairs.rows.flatten()).view(-1, 2) == 0).any(1))
    found = zip(pairs.rows.tolist(), pairs.cosine.clamp(max=1).tolist(), strict=True)
    return [Duplicate((first, second), cosine) for (first, second), cosine in found]


def near_copy_sets(photos: Photos, labels: Tensor) -> Iterator[np.ndarray]:
    """Number the photos so that chains of near copies share a number; then ever more strictly."""
    pairs = _near_copies(photos, labels, torch.arange(len(photos)))
    for least in (_ALIKE, 0.9, 0.98):
        rows, _, cosine = (column.numpy() for column in pairs.take(pairs.cosine > least))
        graph = scipy.sparse.coo_array((cosine, rows.T), (len(photos),) * 2)
        yield scipy.sparse.csgraph.connected_components(graph, directed=False)[1]


def _near_copies(photos: Photos, labels: Tensor, groups: Tensor) -> _Pairs:
    """Return the pairs of two groups whose miniatures are alike, the closest first.

    A pair must also share its fine detail if the likeness may be chance: if it took a turn or a
    crop to find, or if photos of different classes are alike too, as products off a line are.
    """
    pairs = reduce(_Pairs.joined, _alike(photos))
    plain, same = pairs.plain, pairs.cosine > _SAME
    mixed = pairs.rows[plain & (labels[pairs.rows].diff()[:, 0] != 0)].unique()
    look_alike = len(mixed) > max(_MIXED * len(pairs.rows[plain].unique()), 2 * _OVERLAID)
    kept, keys = plain & same if look_alike else plain | same, pairs.keys
    doubted = ((maths.times_before(keys) == 0) & ~torch.isin(keys, keys[kept])).nonzero()[:, 0]
    turns = maths.times_before(pairs.rows[doubted].flatten()).view(-1, 2)
    across = groups[pairs.rows].diff()[:, 0] != 0
    doubted = doubted[(turns.amin(1) < _OVERLAID) & across[doubted]]
    kept[doubted] = _shared_detail(photos, pairs.take(doubted)) > _SHARED
    return pairs.take(kept & across)


def _shared_detail(photos: Photos, pairs: _Pairs) -> Tensor:
    grey = lru_cache(_EVERY_VIEW_BELOW)(lambda row: overlay.grey(photos.open(row, overlay.SIDE)))

    def overlaid(block: _Pairs, part: list[int]) -> Tensor:
        sides = block.rows[part].T.tolist()
        first, second = (torch.from_numpy(np.stack(list(map(grey, side)))) for side in sides)
        back, forth = _views()[block.views[part].T.long()]
        return overlay.shared_detail(first, second, (forth @ back.inverse())[:, :2])

    stored, shared = VectorCache("pixels", f"overlay-{overlay.SIDE}"), torch.zeros(len(pairs.rows))
    names = photos.ids
    with progress.bar("Laying like photos over each other", len(shared)) as advance:
        for rows in pairs.keys.argsort().split(2 * _BLOCK):  # So a photo is opened less often.
            block = pairs.take(rows)
            both = zip(block.rows.tolist(), block.views.tolist(), strict=True)
            ids = [key(names[first], names[second], views) for (first, second), views in both]
            shared[rows] = stored.fill(ids, shared[rows], partial(overlaid, block), 32)
            grey.cache_clear()  # Small arrays that stay would fragment the heap.
            advance(len(rows))
    return shared


def _alike(photos: Photos) -> Iterator[_Pairs]:
    """Compare miniatures as they are, and in further views.

    In a large set the only further view is each photo's standard orientation.
    """
    few = len(photos) < _EVERY_VIEW_BELOW
    miniatures = _miniatures(photos, _views()[[0, *_CROPS * few]])
    whole, units = miniatures[:, 0], _whitener(miniatures[:, 0])
    plain = units(whole)
    yield from _compared(plain, plain, 0, 0)
    if not few:
        turns = torch.cat([_standard_turns(part) for part in whole.split(_BLOCK)])
        upright = scratch(*whole.shape)
        for rows in maths.chunks(len(whole), _BLOCK):
            upright[rows] = _turned(whole[rows], _views()[turns[rows]])
        upright = _whitener(upright)(upright)
        for pairs in _compared(upright, upright, turns, turns):
            yield pairs.take(~pairs.plain)
        return
    for turn in range(1, _TURNS):
        turned = _turned(whole, _views()[[turn] * len(whole)])
        yield from _compared(plain, units(turned), 0, turn)
    units = _whitener(miniatures[:, 1])
    for k, crop in enumerate(_CROPS, start=1):
        yield from _compared(units(whole), cropped := units(miniatures[:, k]), 0, crop)
        yield from _compared(units(miniatures[:, 1]), cropped, _CROPS[0], crop) if k > 1 else ()


@cache
def _views() -> Tensor:
    """Return maps (17, 3, 3) into a photo: eight ways to mirror and turn it, then nine crops.

    The first leaves it as it is.
    """
    flips = [torch.tensor([x, y, 1.0]).diag() for x in (1, -1) for y in (1, -1)]
    shifts = [(1 - _CROP) * step for step in (0, -1, 1)]
    crops = [
        torch.tensor([[_CROP, 0, x], [0, _CROP, y], [0, 0, 1]]) for x in shifts for y in shifts
    ]
    return torch.stack([*flips, *(flip[[1, 0, 2]] for flip in flips), *crops])


def _turned(miniatures: Tensor, turns: Tensor) -> Tensor:
    pictures = miniatures.unflatten(1, (_SIDE, _SIDE, 3)).permute(0, 3, 1, 2)
    grid = functional.affine_grid(turns[:, :2], list(pictures.shape), align_corners=False)
    turned = functional.grid_sample(pictures, grid, "nearest", align_corners=False)
    return turned.permute(0, 2, 3, 1).flatten(1)


def _standard_turns(miniatures: Tensor) -> Tensor:
    """Choose the turn under which each is most like one fixed pattern, as its copies will."""
    pattern = torch.randn(1, miniatures.shape[1], generator=maths.generator(0)).expand(_TURNS, -1)
    return (miniatures @ _turned(pattern, _views()[:_TURNS].mT).T).argmax(1)


def _miniatures(photos: Photos, crops: Tensor) -> Tensor:
    """Return a few pixels of each photo and its crops, whatever their brightness and contrast."""
    corners = torch.tensor([[-1.0, -1, 1], [1, 1, 1]]) @ crops.mT
    boxes = ((corners[..., :2] + 1).clamp(0, 2) * 8 * _SIDE).flatten(1).tolist()

    def views(row: int) -> np.ndarray:
        photo = photos.open(row, 8 * _SIDE).resize((16 * _SIDE,) * 2, Image.Resampling.BOX)
        return np.array([photo.resize((_SIDE,) * 2, Image.Resampling.BOX, box) for box in boxes])

    def normalised(rows: list[int]) -> Tensor:
        pixels = torch.from_numpy(np.stack(list(pool.map(views, rows)))).flatten(2).float()
        return functional.normalize(pixels - pixels.mean(2, keepdim=True), dim=2)

    out = scratch(len(photos), len(crops), 3 * _SIDE**2)
    stored = VectorCache("pixels", f"side-{_SIDE}-views-{len(crops)}")
    with ThreadPoolExecutor(4) as pool:
        return stored.fill(photos.ids, out, normalised, 64, "Comparing photos")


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
    units: Tensor, others: Tensor, views: Tensor | int, other_views: Tensor | int
) -> Iterator[_Pairs]:
    """Yield the like pairs. Each row was seen in its view, or all in the same."""
    seen = torch.stack([torch.as_tensor(v).byte().expand(len(units)) for v in (views, other_views)])

    def among(part: Tensor, bucket: Tensor) -> _Pairs:
        cosines = (units[part] @ others[bucket].T).masked_fill_(part[:, None] == bucket, -1)
        best, partner = cosines.topk(min(_NEIGHBOURS, len(bucket)))
        row, rank = (best > _ALIKE).nonzero().T
        rows, sides = torch.stack([part[row], bucket[partner[row, rank]]], 1).sort()
        return _Pairs(rows.int(), seen[sides, rows], best[row, rank])

    for buckets in _rounds(units):
        yield _Pairs.joined(*(among(part, b) for b in buckets for part in b.split(_BLOCK)))


def _rounds(units: Tensor) -> Iterator[Sequence[Tensor]]:
    """In a large set, only photos that are nearest to the same random photo meet, several times."""
    if len(units) < _ALL_PAIRS_BELOW:
        yield [torch.arange(len(units))]
        return
    for seed in range(_ROUNDS):
        anchors = units[maths.sample_rows(len(units), len(units) // _BLOCK, seed)]
        nearest = torch.cat([(part @ anchors.T).argmax(1) for part in units.split(_BLOCK)])
        yield nearest.argsort().split(nearest.unique(return_counts=True)[1].tolist())
