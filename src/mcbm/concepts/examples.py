"""Choosing the photos that stand for a latent, and those that stand against it."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor
from torch.nn import functional

from mcbm import maths
from mcbm.discovery.codes import Codes
from mcbm.features.feature_set import FeatureSet

NAMING_PHOTOS = 10
_POOL = 20_000  # photos searched for near misses, so that the cost does not grow with the data


@dataclass(frozen=True)
class Examples:
    """One look, as it is shown to be named."""

    top: Tensor
    """The photos on which it fires most."""
    random: Tensor
    nearest: Tensor
    """Like `random`, photos on which it does not fire; but these are most like `top`."""
    active: Tensor
    """All training photos on which it fires, strongest first."""
    heat: Callable[[], Tensor | None] = lambda: None
    """Returns the saliency maps of `top`."""
    rejected: list[str] = field(default_factory=list)
    """Names that were tried and did not fit."""
    patches: Tensor | None = None
    """Of a pattern: where it is in each of `top`, as boxes (N, 4) in fractions of the crop.
    Several short names are then wanted, or none, and not the paper's one description."""
    region_name: str | None = None
    """Of the region that the pattern lies in."""
    classes: list[str] = field(default_factory=list)


class Neighbours:
    """Ranks the photos of one split by their likeness to a few others."""

    def __init__(self, features: FeatureSet, split: slice, seed: int) -> None:
        rows = split.start + maths.sample_rows(split.stop - split.start, _POOL, seed)
        self._features, self.rows = features.pooled, rows[features.dataset.used[rows]]
        pool = self._features[self.rows]
        self._mean = pool.mean(0)
        self._pool = functional.normalize(pool - self._mean)

    def outside(self, likes: Sequence[Tensor], excluded: Sequence[Tensor]) -> Iterator[Tensor]:
        """Yield for each set of rows the pool's rows that are not excluded, most alike first."""
        for part in maths.chunks(len(likes), 128):
            centres = [
                functional.normalize(self._features[rows] - self._mean).sum(0)
                for rows in likes[part]
            ]
            order = (torch.stack(centres) @ self._pool.T).argsort(
                dim=1, descending=True, stable=True
            )
            for ranked, banned in zip(self.rows[order], excluded[part], strict=True):
                yield without(ranked, banned)


def without(rows: Tensor, banned: Tensor) -> Tensor:
    if not len(rows) or not len(banned):
        return rows
    allowed = torch.ones(int(max(rows.max(), banned.max())) + 1, dtype=torch.bool)
    allowed[banned] = False
    return rows[allowed[rows]]


def shuffled(rows: Tensor, random: torch.Generator) -> Tensor:
    return rows[torch.randperm(len(rows), generator=random)]


def naming_examples(codes: Codes, features: FeatureSet, seed: int) -> list[Examples]:
    """Return the paper's ten activating and ten non-activating photos for every latent."""
    train = features.dataset.train
    actives = [codes.active(latent, train)[0] for latent in range(codes.units)]
    tops = [active[:NAMING_PHOTOS] for active in actives]
    random, half = maths.generator(seed), NAMING_PHOTOS // 2
    examples = []
    for latent, inactive in enumerate(Neighbours(features, train, seed).outside(tops, actives)):
        drawn, nearest = shuffled(inactive[half:], random)[:half].clone(), inactive[:half].clone()
        examples.append(Examples(tops[latent], drawn, nearest, actives[latent]))
    return examples
