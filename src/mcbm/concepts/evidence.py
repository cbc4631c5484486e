"""Testing names on photos that had no part in choosing them.

A latent's strongest training photos choose its name. Its next strongest, validation photos
included, are dealt into two hands: one tries names out, and the other is the evidence.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from mcbm import maths
from mcbm.annotators.embedding import RANDOM_WORDS, EmbeddingAnnotator
from mcbm.annotators.protocol import Annotator, Examples, Question
from mcbm.bottleneck.parts import Evidence
from mcbm.concepts.examples import without
from mcbm.discovery.codes import Codes

_ACTIVE = 30
_INACTIVE = 400
_FEWEST = 2
_PER_CALL = (12, 13)  # one grid


class Hand(NamedTuple):
    active: Tensor
    inactive: Tensor

    @property
    def rows(self) -> Tensor:
        return torch.cat([self.active, self.inactive])

    def aucs(self, scores: Tensor) -> Tensor | None:
        """Return the ROC-AUC of each column of scores for `rows`; None if they are too few."""
        known = scores[:, 0].isfinite()
        flags = (torch.arange(len(scores)) < len(self.active))[known]
        if min(int(flags.sum()), int((~flags).sum())) < _FEWEST:
            return None
        return maths.auc(scores[known], flags[:, None])


class HeldOut:
    def __init__(self, codes: Codes, examples: Sequence[Examples], seen: slice, seed: int) -> None:
        self.examples = examples
        self._active = [codes.active(latent, seen)[0] for latent in range(codes.units)]
        self._others = torch.randperm(seen.stop, generator=maths.generator(seed))[: 8 * _INACTIVE]

    def _hand(self, latent: int, side: int) -> Tensor:
        return without(self._active[latent], self.examples[latent].top)[:_ACTIVE][side::2]

    def _inactive(self, latents: Sequence[int], side: int) -> Tensor:
        banned = [rows for j in latents for rows in (self._active[j], self.examples[j].nearest)]
        return without(self._others[side::2], torch.cat(banned))[: _INACTIVE // 2]

    def trial(self, latent: int) -> Hand:
        return Hand(self._hand(latent, 1), self._inactive([latent], 1))

    def final(self, latents: Sequence[int]) -> Hand:
        used = torch.cat(
            [rows for j in latents for rows in (self.examples[j].top, self._hand(j, 1))]
        )
        active = torch.cat([self._hand(latent, 0) for latent in latents]).unique()
        return Hand(without(active, used), self._inactive(latents, 0))


def gather_evidence(
    judge: Annotator, independent: bool, groups: dict[str, list[int]], held_out: HeldOut
) -> dict[str, Evidence]:
    hands = [held_out.final(latents) for latents in groups.values()]
    if isinstance(judge, EmbeddingAnnotator):
        named, random = judge.scorer(list(groups)), judge.random_scorer(RANDOM_WORDS, 0)
        scores = []
        for k, (latents, hand) in enumerate(zip(groups.values(), hands, strict=True)):
            wanted = torch.stack([judge.contrast(held_out.examples[j]) for j in latents]).mean(0)
            both = named.take(torch.tensor([k])).beside(random.take(random(wanted).argmax()[None]))
            scores.append(both(judge.embeddings[hand.rows]))
    else:
        hands = [Hand(h.active[: _PER_CALL[0]], h.inactive[: _PER_CALL[1]]) for h in hands]
        orders = [
            torch.randperm(len(h.rows), generator=maths.generator(k)) for k, h in enumerate(hands)
        ]
        asked = zip(groups, hands, orders, strict=True)
        answers = judge.answer(
            [Question(name, h.rows[order], order[:0]) for name, h, order in asked]
        )
        scores = [a[order.argsort(), None] for a, order in zip(answers, orders, strict=True)]
    evidence = {}
    for name, hand, columns in zip(groups, hands, scores, strict=True):
        aucs = hand.aucs(columns)
        found: list[float | None] = [*([] if aucs is None else aucs.tolist()), None, None]
        evidence[name] = Evidence(found[0], found[1], independent)
    return evidence
