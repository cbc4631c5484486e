"""Finding marks: cells that find a close match in one class's photos, and in few others."""

from dataclasses import dataclass

import torch
from scipy import ndimage
from torch import Tensor
from torch.nn import functional

from mcbm import maths
from mcbm.features.cells import COLOURS

_AXES = 192
_MOST_TOKENS = 40_000
_SEED_PHOTOS = 6
_REFINED = 96
_ELSEWHERE = 0.95  # the quantile, of other classes' photos, that a match must beat
_COMPARED = 24  # photos of other classes, for a mark's extent
_FEWEST_PHOTOS = 3
_SAME = 0.5  # of the photos, for two marks to be one
_EXTENT = 0.4  # of the peak's margin, for a cell to belong to the mark
_STAYS = 0.75  # of the peak's margin, which a mark in a fixed place keeps without alignment


@dataclass(frozen=True)
class Matches:
    """One mark, in the photos of its class that show it, the clearest first."""

    photos: Tensor
    peaks: Tensor
    """(photos, 2): the row and column of its best cell."""
    masks: Tensor
    """(photos, H, W): its cells."""
    margin: float
    """By how much cosine the class's photos match it better than other photos, on average."""
    elsewhere: Tensor
    """Flags the other classes' photos that show it too."""
    fixed: bool
    """Whether it keeps to its place in the photo."""


class Tokens:
    """Turns cells into unit vectors, half whitened, so that a rare look stands out."""

    def __init__(self, cells: Tensor, last_channels: int) -> None:
        flat = cells.flatten(0, 2)
        sample = flat[maths.sample_rows(len(flat), _MOST_TOKENS)]
        self._mean = sample.mean(0)
        last, finer, colours = sample.var(0).tensor_split([last_channels, -len(COLOURS)])
        # A coarse last map blurs small things, so it counts little beside a finer one.
        shares = ((last, 0.2 if len(finer) else 1), (finer, 1), (colours, 0.1))
        scale = torch.cat([(s / v.sum().clamp_min(1e-12)).sqrt().expand(len(v)) for v, s in shares])
        variances, axes = (x[..., -_AXES:] for x in torch.linalg.eigh((sample * scale).T.cov()))
        self._projection = scale[:, None] * axes * (variances + variances.mean() + 1e-12).rsqrt()

    def __call__(self, cells: Tensor) -> Tensor:
        return functional.normalize((cells - self._mean) @ self._projection, dim=-1)


def find_marks(in_class: Tensor, others: Tensor, count: int) -> list[Matches]:
    """Return up to `count` different marks of a class's tokens (N, H, W, E), the best first."""
    if len(in_class) < _FEWEST_PHOTOS or not len(others):
        return []
    seeds = in_class[:_SEED_PHOTOS].flatten(0, 2)
    best = _best(seeds, in_class)[0]
    best[torch.arange(len(seeds)), torch.arange(len(seeds)) // in_class[0, ..., 0].numel()] = -1
    margins = (best - _floor(seeds, others)).relu().mean(1)
    # Each seed photo gives its share, so that one large mark cannot take all places.
    by_photo = margins.view(-1, in_class[0, ..., 0].numel())
    top = by_photo.topk(min(_REFINED // _SEED_PHOTOS, by_photo.shape[1])).indices
    centres = seeds[(top + by_photo.shape[1] * torch.arange(len(top))[:, None]).flatten()]
    for _ in range(2):
        best, places = _best(centres, in_class)
        weights = (best - _floor(centres, others)).relu() + 1e-6
        matched = in_class.flatten(1, 2)[torch.arange(len(in_class)), places]
        centres = functional.normalize((weights[..., None] * matched).sum(1))
    (best, places), rest = _best(centres, in_class), _best(centres, others)[0]
    floors = rest.quantile(_ELSEWHERE, dim=1)
    margins, marks = (best - floors[:, None]).relu().mean(1), list[Matches]()
    for k in margins.argsort(descending=True).tolist():
        clear = best[k].topk(max(_FEWEST_PHOTOS, len(in_class) // 8)).values.mean()
        threshold = floors[k] + 0.35 * (clear - floors[k]).relu()
        photos = best[k].argsort(descending=True)[: int((best[k] > threshold).sum())]
        peaks = torch.stack(torch.unravel_index(places[k, photos], in_class.shape[1:3]), dim=1)
        if len(photos) >= _FEWEST_PHOTOS and not any(_within(f, photos, peaks) for f in marks):
            masks, fixed = _extent(in_class[photos], peaks, centres[k], threshold, others)
            also = rest[k] > threshold
            marks.append(Matches(photos, peaks, masks, float(margins[k]), also, fixed))
            if len(marks) == count:
                break
    return marks


def _best(centres: Tensor, tokens: Tensor) -> tuple[Tensor, Tensor]:
    """Return each centre's best cosine in each photo, and that cell: both (centres, photos)."""
    cosines, cells = zip(*((t.flatten(0, 1) @ centres.T).max(0) for t in tokens), strict=True)
    return torch.stack(cosines, dim=1), torch.stack(cells, dim=1)


def _floor(centres: Tensor, others: Tensor) -> Tensor:
    return _best(centres, others)[0].quantile(_ELSEWHERE, dim=1, keepdim=True)


def _within(earlier: Matches, photos: Tensor, peaks: Tensor) -> bool:
    there, here = (earlier.photos[:, None] == photos).nonzero().T
    near = functional.max_pool2d(earlier.masks[there].float(), 3, 1, 1) if len(there) else None
    inside = 0 if near is None else near[torch.arange(len(here)), *peaks[here].T].sum()
    return bool(inside > _SAME * len(photos))


def _extent(
    tokens: Tensor, peaks: Tensor, centre: Tensor, threshold: Tensor, others: Tensor
) -> tuple[Tensor, bool]:
    """Grow each peak to the whole mark, and say whether that has a fixed place.

    The mark is what the photos agree on, and other classes lack: when they are laid peak on
    peak, or, if that is about as good, edge on edge.
    """
    count, height, width, _ = tokens.shape
    windows = [
        (slice(height - 1 - y, 2 * height - 1 - y), slice(width - 1 - x, 2 * width - 1 - x))
        for y, x in peaks.tolist()
    ]
    total = tokens.new_zeros(2 * height - 1, 2 * width - 1, tokens.shape[3])
    photos = tokens.new_zeros(total.shape[:2])
    for window, photo in zip(windows, tokens, strict=True):
        total[window] += photo
        photos[window] += 1
    moving = _shared(total, photos, others) * (photos >= count / 2)
    still = _shared(tokens.sum(0), torch.tensor(count), others)
    peak, still_peak = moving[height - 1, width - 1], still[*peaks.T].median()
    if fixed := bool(still_peak > _STAYS * peak.clamp_min(1e-6)):
        masks, cores = (still > _EXTENT * still_peak).repeat(count, 1, 1), still > still_peak * 0.9
    else:
        shared = moving > _EXTENT * peak.clamp_min(1e-6)
        masks, cores = torch.stack([shared[window] for window in windows]), still > 2
    masks |= tokens @ centre > threshold
    for mask, (y, x) in zip(masks, peaks.tolist(), strict=True):
        mask[y, x] = True
        parts = torch.from_numpy(ndimage.label(mask.numpy(), torch.ones(3, 3).numpy())[0])
        mask &= (parts == parts[y, x]) | torch.isin(parts, parts[cores])
    return masks, fixed


def _shared(total: Tensor, photos: Tensor, others: Tensor) -> Tensor:
    """From sums of tokens (H, W, E), say how much better each cell fits them than other photos."""
    means = (total / photos.clamp_min(1)[..., None]).flatten(0, 1)
    elsewhere = _best(functional.normalize(means), others[:_COMPARED])[0].quantile(0.75, dim=1)
    return (means.norm(dim=1) - elsewhere).view(total.shape[:2])
