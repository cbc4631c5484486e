"""How much of the black box an SAE keeps, and which latents it can do without (appendix B)."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from mcbm import maths
from mcbm.backbones.black_box import BlackBox
from mcbm.discovery.sae import Sae

_FEWEST_PHOTOS = 3
_CURVE_POINTS = 48


@dataclass(frozen=True)
class Quality:
    l2: float
    """Squared reconstruction error, as a share of the features' variance."""
    l0: float
    recovered_loss: float
    recovered_accuracy: float
    recovered_balanced_accuracy: float


@dataclass(frozen=True)
class Cut:
    """What is left when latents that fire on fewer than `cutoff` photos are removed."""

    cutoff: int
    latents: int
    recovered_loss: float
    recovered_accuracy: float


class ReconstructionScorer:
    """Scores reconstructions of some photos by what the black box makes of them."""

    def __init__(
        self, features: Tensor, labels: Tensor, black_box: BlackBox, balance: bool
    ) -> None:
        self.features, self.labels, self.black_box = features, labels, black_box
        self._balanced = maths.class_weights(labels)
        self._weight = self._balanced if balance else torch.ones(len(labels))
        self._original = self._scores(black_box.logits(features))
        # The paper's floor is the loss at zero features. For a probe, zero can lie far outside
        # the data, where any reconstruction would look good; guessing is the honest floor then.
        zero = self._scores(black_box.bias.expand(len(labels), -1))[0]
        self._floor = min(zero, math.log(len(black_box.bias)))

    def _scores(self, logits: Tensor) -> tuple[float, float, float]:
        loss = functional.cross_entropy(logits, self.labels, reduction="none")
        right = (logits.argmax(1) == self.labels).float()
        means = (loss * self._weight, right, right * self._balanced)
        return float(means[0].mean()), float(means[1].mean()), float(means[2].mean())

    def _recovered(self, logits: Tensor) -> tuple[float, float, float]:
        (loss, accuracy, balanced), original = self._scores(logits), self._original
        return (
            1 - (loss - original[0]) / max(self._floor - original[0], 1e-3),
            accuracy / max(original[1], 1e-9),
            balanced / max(original[2], 1e-9),
        )

    def quality(self, sae: Sae) -> Quality:
        codes = sae.encode(self.features)
        rebuilt = sae.decode(codes)
        variance = (self.features - self.features.mean(0)).square().sum().clamp_min(1e-12)
        return Quality(
            float((rebuilt - self.features).square().sum() / variance),
            int(codes.count_nonzero()) / len(codes),
            *self._recovered(self.black_box.logits(rebuilt)),
        )

    def pruning_curve(self, sae: Sae, counts: Tensor) -> list[Cut]:
        """Return the cuts, from the mildest up. `counts` says how often each latent fires."""
        codes, effect = sae.encode(self.features), sae.decoder @ self.black_box.weight.T
        levels = counts[counts >= min(_FEWEST_PHOTOS, int(counts.max()))].sort().values
        picks = torch.linspace(0, len(levels) - 1, _CURVE_POINTS).long()
        logits = self.black_box.logits(sae.centre).expand(len(codes), -1)
        curve, above = [], math.inf
        for cutoff in reversed(levels[picks].unique().tolist()):
            added = (counts >= cutoff) & (counts < above)
            logits, above = logits + codes[:, added] @ effect[added], cutoff
            curve.append(Cut(cutoff, int((counts >= cutoff).sum()), *self._recovered(logits)[:2]))
        return curve[::-1]


def choose_cut(curve: list[Cut], unpruned: float, tolerance: float) -> Cut:
    """Return the last cut before the recovered loss first falls by more than `tolerance`."""
    chosen = curve[0]
    for cut in curve:
        if cut.recovered_loss < unpruned - tolerance:
            break
        chosen = cut
    return chosen
