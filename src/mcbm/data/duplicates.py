"""Near-duplicate photos: resized, saved again or slightly cropped."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
import scipy
import torch
from PIL import Image
from torch import Tensor
from torch.nn import functional

from mcbm import maths, progress
from mcbm.data.photos import Photos
from mcbm.store.cache import VectorCache, scratch

_SIDE = 12  # pixels
_ALIKE = 0.75  # cosine of whitened miniatures
_BLOCK = 2048
_ALL_PAIRS_BELOW = 8 * _BLOCK
_ROUNDS = 3
_NEIGHBOURS = 32


@dataclass(frozen=True)
class Duplicate:
    rows: tuple[int, int]
    similarity: float


def miniature(photo: Image.Image) -> Tensor:
    """Return a few pixels of the photo, whatever its brightness and contrast."""
    pixels = torch.tensor(np.asarray(photo.resize((_SIDE, _SIDE), Image.Resampling.BOX))).float()
    return functional.normalize((pixels - pixels.mean()).flatten(), dim=0)


def miniatures(photos: Photos) -> Tensor:
    out, cache = scratch(len(photos), 3 * _SIDE**2), VectorCache("pixels", f"side-{_SIDE}")
    missing = cache.read(photos.ids, out)
    with ThreadPoolExecutor(4) as pool, progress.bar("Comparing photos", len(missing)) as advance:
        for rows in (missing[part] for part in maths.chunks(len(missing), _BLOCK)):
            small = pool.map(lambda row: miniature(photos.open(row, 8 * _SIDE)), rows)
            out[rows] = torch.stack(list(small))
            cache.add(photos.take(rows).ids, out[rows])
            advance(len(rows))
    return out


def near_duplicates(features: Tensor, groups: Tensor, rows: Tensor) -> list[Duplicate]:
    """Return each of `rows` that has a near copy in another group, with it; the closest first."""
    likeness: dict[tuple[int, int], float] = {}
    for part, bucket, cosines in _compared(features, rows):
        best, partner = cosines.masked_fill_(groups[part, None] == groups[bucket], -1).max(1)
        for k in (best > _ALIKE).nonzero()[:, 0].tolist():
            first, second = sorted([int(part[k]), int(bucket[partner[k]])])
            likeness[first, second] = min(float(best[k]), 1)
    return [
        Duplicate(pair, likeness[pair])
        for pair in sorted(likeness, key=lambda pair: -likeness[pair])
    ]


def near_copy_sets(features: Tensor) -> Iterator[np.ndarray]:
    """Number the photos so that chains of near copies share a number; then ever more strictly."""
    edges = []
    for part, bucket, cosines in _compared(features, torch.arange(len(features))):
        best, partner = cosines.topk(min(_NEIGHBOURS, len(bucket)))
        row, rank = (best > _ALIKE).nonzero().T
        edges.append((part[row], bucket[partner[row, rank]], best[row, rank]))
    first, second, cosine = (torch.cat(column).numpy() for column in zip(*edges, strict=True))
    for least in (_ALIKE, 0.9, 0.98):
        kept = cosine > least
        graph = scipy.sparse.coo_array(
            (cosine[kept], (first[kept], second[kept])), (len(features),) * 2
        )
        yield scipy.sparse.csgraph.connected_components(graph, directed=False)[1]


def _compared(features: Tensor, rows: Tensor) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """Yield some rows, the rows that they are compared with, and their cosines.

    Whitening makes photos of one subject look unrelated, unless they share their details. In a
    large set only photos that are nearest to the same random photo are compared, several times.
    """
    sample = features[rows[maths.sample_rows(len(rows), 4 * maths.CHUNK)]]
    variances, axes = torch.linalg.eigh(sample.T.cov())
    mean, whiten = sample.mean(0), axes * (variances + variances.mean() + 1e-12).rsqrt()
    units = scratch(len(rows), features.shape[1])
    for block in maths.chunks(len(rows), _BLOCK):
        units[block] = functional.normalize((features[rows[block]] - mean) @ whiten)
    for bucket in _buckets(units):
        for part in bucket.split(_BLOCK):
            yield rows[part], rows[bucket], units[part] @ units[bucket].T


def _buckets(units: Tensor) -> list[Tensor]:
    if len(units) < _ALL_PAIRS_BELOW:
        return [torch.arange(len(units))]
    buckets: list[Tensor] = []
    for seed in range(_ROUNDS):
        anchors = units[maths.sample_rows(len(units), len(units) // _BLOCK, seed)]
        nearest = torch.cat([(part @ anchors.T).argmax(1) for part in units.split(_BLOCK)])
        buckets += nearest.argsort().split(nearest.unique(return_counts=True)[1].tolist())
    return buckets
