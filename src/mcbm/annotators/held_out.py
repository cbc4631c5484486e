"""Photos of a latent that had no part in choosing its name.

A latent's strongest training photos choose its name. Its next strongest, validation photos
included, are split into two samples: one tries names out, and the other is for a judge.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from mcbm import maths
from mcbm.concepts.examples import without
from mcbm.concepts.latents import Looks

_ACTIVE = 30
_INACTIVE = 400


class Sample(NamedTuple):
    """Photos on which a concept's latents fire, and photos on which they do not."""

    active: Tensor
    inactive: Tensor

    @property
    def rows(self) -> Tensor:
        return torch.cat([self.active, self.inactive])

    def aucs(self, scores: Tensor) -> list[float]:
        """Return the ROC-AUC of each column of scores for `rows`; none if they are too few."""
        known = scores[:, 0].isfinite()
        flags = (torch.arange(len(scores)) < len(self.active))[known]
        if min(int(flags.sum()), int((~flags).sum())) < 2:
            return []
        return maths.auc(scores[known], flags[:, None]).tolist()


class HeldOut:
    def __init__(self, latents: Looks) -> None:
        self.examples, codes, seen = latents.examples, latents.codes, latents.features.dataset.seen
        self._active = [codes.active(latent, seen)[0] for latent in range(codes.units)]
        order = torch.randperm(seen.stop, generator=maths.generator(latents.seed))
        self._others = order[latents.features.dataset.used[order]][: 8 * _INACTIVE]

    def _sample(self, latent: int, side: int) -> Tensor:
        return without(self._active[latent], self.examples[latent].top)[:_ACTIVE][side::2]

    def _inactive(self, latents: Sequence[int], side: int) -> Tensor:
        banned = [rows for j in latents for rows in (self._active[j], self.examples[j].nearest)]
        return without(self._others[side::2], torch.cat(banned))[: _INACTIVE // 2]

    def trial(self, latent: int) -> Sample:
        return Sample(self._sample(latent, 1), self._inactive([latent], 1))

    def final(self, latents: Sequence[int]) -> Sample:
        used = torch.cat(
            [rows for j in latents for rows in (self.examples[j].top, self._sample(j, 1))]
        )
        active = torch.cat([self._sample(latent, 0) for latent in latents]).unique()
        return Sample(without(active, used), self._inactive(latents, 0))
