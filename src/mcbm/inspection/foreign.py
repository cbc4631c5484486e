"""Whether a mark looks put on the photos, and not like a part of their subject."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from mcbm.inspection.marks import Matches

COMPARED = 8  # photos
_SIDE = 160  # pixels, at which photos are compared
_TEMPLATE, _SEARCH = 10, 26  # pixels each way from the peak
_IDENTICAL = 0.17
_MIDDLE = 0.3  # of the side, from the centre


class Foreignness(NamedTuple):
    likeness: float
    """The correlation of its fine detail from photo to photo, less that with other classes."""
    fixed: bool
    outside: bool
    enough: bool
    """Whether it is in enough photos to tell. A few share details or a place by chance."""

    @property
    def signs(self) -> list[str]:
        """List the signs that a mark is foreign. A centred subject also has a fixed place."""
        tests = {
            "nearly identical from photo to photo": self.likeness > _IDENTICAL,
            "in a fixed place": self.fixed and (self.outside or self.likeness > _IDENTICAL),
            "away from the middle": self.outside,
        }
        return [sign for sign, holds in tests.items() if holds and self.enough]

    @property
    def is_firm(self) -> bool:
        """Whether the signs are firm. A subject can lie off the middle, but not in one place."""
        return self.enough and (self.likeness > _IDENTICAL or (self.fixed and self.outside))

    @property
    def score(self) -> float:
        """From 0 to 1."""
        identical = torch.tensor((self.likeness - _IDENTICAL) / 0.03).sigmoid()
        by_place = 0.15 * self.outside + 0.45 * (self.outside and self.fixed)
        return max(float(identical), by_place) * self.enough


def foreignness(matches: Matches, crops: Tensor, picks: Tensor, others: Tensor) -> Foreignness:
    """`crops` (N, H, W, 3) are the photos `found.photos[picks]`; `others` are of other classes."""
    points = (matches.peaks + 0.5) / torch.tensor(matches.masks.shape[1:])
    _, height, width = matches.masks.shape
    away = ((points - 0.5).abs().amax(1) > _MIDDLE) & ~matches.masks[:, height // 2, width // 2]
    likeness, outside = _likeness(crops, others, points[picks]), bool(away.float().mean() > 0.7)
    return Foreignness(likeness, matches.fixed, outside, len(points) >= COMPARED)


def _likeness(crops: Tensor, others: Tensor, points: Tensor) -> float:
    """Match each photo's detail at its point against every other photo's, near its own."""
    details, theirs = _details(crops, points), _details(others, points)
    inner = slice(_SEARCH - _TEMPLATE, _SEARCH + _TEMPLATE)
    templates = details[..., inner, inner]
    units = functional.normalize(templates.flatten(1)).view_as(templates)

    def best(areas: Tensor) -> Tensor:
        energy = functional.conv2d(areas.square(), torch.ones_like(templates[:1])).clamp_min(1e-6)
        return (functional.conv2d(areas, units) / energy.sqrt()).amax((2, 3))

    among = best(details)[~torch.eye(len(details), dtype=torch.bool)]
    return float(among.median() - best(theirs).median())


def _details(crops: Tensor, points: Tensor) -> Tensor:
    pixels = functional.interpolate(
        crops.permute(0, 3, 1, 2).float(), (_SIDE, _SIDE), mode="bilinear", antialias=True
    )
    near = ((torch.arange(_SIDE)[:, None] - torch.arange(_SIDE)).abs() <= 2).float()
    blur = functional.normalize(near, p=1)  # As two products, this is far faster than pooling.
    detail = pixels - blur @ pixels @ blur.T
    padded, side = functional.pad(detail, (_SEARCH,) * 4), 2 * _SEARCH
    corners = zip(padded, (points * _SIDE).long().tolist(), strict=False)
    return torch.stack([photo[:, y : y + side, x : x + side] for photo, (y, x) in corners])
