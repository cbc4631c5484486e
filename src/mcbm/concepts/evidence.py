"""Testing names on photos that had no part in choosing them.

A latent's strongest training photos choose its name. Its next strongest, validation photos
included, are split into two samples: one tries names out, and the other is the evidence.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from mcbm import maths
from mcbm.annotators.roles import Judge, Sample
from mcbm.concepts.examples import without
from mcbm.concepts.latents import Groups, Latents
from mcbm.model.bottleneck import Evidence
from mcbm.store.stages import stage

_ACTIVE = 30
_INACTIVE = 400


class HeldOut:
    def __init__(self, latents: Latents) -> None:
        self.examples, codes, seen = latents.examples, latents.codes, latents.features.dataset.seen
        self._active = [codes.active(latent, seen)[0] for latent in range(codes.units)]
        order = torch.randperm(seen.stop, generator=maths.generator(latents.seed))
        self._others = order[: 8 * _INACTIVE]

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


@stage("evidence", version=1)
def gather_evidence(
    latents: Latents, groups: Groups, judge: Judge, independent: bool
) -> dict[str, Evidence]:
    groups, held_out = {name: own for name, own in groups.items() if own}, HeldOut(latents)
    samples = [held_out.final(own) for own in groups.values()]
    shown = [[latents.examples[j] for j in own] for own in groups.values()]
    return {
        name: Evidence(aucs[0] if aucs else None, aucs[1] if aucs[1:] else None, independent)
        for name, aucs in zip(groups, judge.judge(list(groups), samples, shown), strict=True)
    }
