"""How far the head leans on patterns, and which of them it needs."""

from dataclasses import replace

import torch
from torch import Tensor

from mcbm import maths, progress
from mcbm.backbones.black_box import fit_probe
from mcbm.concepts.sampling import training_sample
from mcbm.config import LEVELS, HeadSettings, SaeSettings
from mcbm.discovery.tuning import discover
from mcbm.features.feature_set import FeatureSet
from mcbm.grounding.costs import pattern_costs
from mcbm.grounding.learn import pattern_layer
from mcbm.model.heads import HeadFitter, LevelHead, concept_values
from mcbm.model.layer import Layer
from mcbm.model.presence import centred_on_presence
from mcbm.store.stages import stage

WITHOUT_WORDS = 0.6
"""The lean of a model that has only patterns, so that it prefers what it is taught later."""
_LEANS = (1.0, 0.7, 0.56, 0.49, 0.44, 0.4, 0.36, 0.0)
_MOST_LOST, _MORE_MISTAKES = 0.03, 0.5
_FOLDS, _PROBE_PASSES = 5, 25
_ROUGH_ROUNDS = 4  # of the solver; more of them hardly change an accuracy
_PHOTOS, _PHOTOS_PER_CLASS = 2500, 25
_KEPT_AT_NCC, _MOST_INFLUENTIAL = [5.0, 7.0], 48


def both_kinds(words: Layer | None, patterns: Layer, classes: int, lean: float) -> Layer:
    patterns = replace(patterns, costs=pattern_costs(len(patterns.bias), classes, lean))
    return Layer.joined([words, patterns]) if words else patterns


def _sample(seen: FeatureSet) -> Tensor:
    count = max(_PHOTOS, _PHOTOS_PER_CLASS * len(seen.dataset.classes))
    return training_sample(seen.dataset, count)


class _Fold:
    """Has a black box and patterns of its own, since the fit's have learned from every photo."""

    def __init__(
        self,
        seen: FeatureSet,
        rows: Tensor,
        held: Tensor,
        words: Layer,
        sae: SaeSettings,
        seed: int,
    ) -> None:
        self.seen, self.words = seen, words
        self.last: LevelHead | None = None
        rows, self.fitted = rows[held.argsort(stable=True)], int((~held).sum())
        pooled, self.labels = seen.pooled[rows], seen.dataset.labels[rows]
        inputs = pooled, self.labels
        whitener = maths.Whitener(pooled[: self.fitted], seen.device)
        balance = maths.is_imbalanced(self.labels)
        black_box = fit_probe(*inputs, whitener, self.fitted, balance, _PROBE_PASSES)
        discovery = discover(*inputs, self.fitted, black_box, sae, seed, seen.device)
        self.patterns = pattern_layer(discovery.sae, pooled[: self.fitted])
        features = seen.vectors[rows]
        self.values = concept_values(centred_on_presence(self._layer(1), features), features)

    def _layer(self, lean: float) -> Layer:
        return both_kinds(self.words, self.patterns, len(self.seen.dataset.classes), lean)

    def accuracy(self, lean: float, head: HeadSettings) -> float:
        problem = self.values, self.labels, self.fitted, head, str(self.seen.device)
        fitter = HeadFitter(*problem, None, self._layer(lean).costs, _ROUGH_ROUNDS)
        self.last = fitter.refit(self.last) if self.last else fitter.fit(LEVELS[0])
        return self.last.validation_accuracy


@stage("lean", version=8)
def choose_lean(
    seen: FeatureSet, words: Layer, sae: SaeSettings, seed: int, balance: bool | None
) -> float:
    """Return the least lean whose cross-validated accuracy is good enough."""
    rows = _sample(seen)
    labels, classes = seen.dataset.labels[rows], len(seen.dataset.classes)
    if len(rows) < classes + _FOLDS:
        return WITHOUT_WORDS
    numbers = torch.full_like(labels, -1)  # The first photo of each class is never held out.
    numbers[classes + labels[classes:].argsort(stable=True)] = (
        torch.arange(len(rows) - classes) % _FOLDS
    )
    head = HeadSettings(balance=maths.is_imbalanced(labels) if balance is None else balance)
    curve: list[tuple[float, float]] = []
    with progress.bar("Trading words against accuracy", len(_LEANS)) as advance:
        folds = [_Fold(seen, rows, numbers == fold, words, sae, seed) for fold in range(_FOLDS)]
        for lean in _LEANS:
            curve.append((lean, sum(fold.accuracy(lean, head) for fold in folds) / _FOLDS))
            done = curve[-1][1] < good_enough(max(score for _, score in curve), len(rows))
            advance(len(_LEANS) + 1 - len(curve) if done else 1)
            if done:
                break
    return least_lean(curve, len(rows))


def good_enough(best: float, photos: int) -> float:
    """Words may cost a little accuracy if they add few mistakes, and always a standard error."""
    share = (best * photos + 2) / (photos + 4)  # Agresti and Coull: no mistakes is not no doubt.
    error = (share * (1 - share) / photos) ** 0.5
    return best - max(error, min(_MOST_LOST * best, _MORE_MISTAKES * (1 - best)))


def least_lean(curve: list[tuple[float, float]], photos: int) -> float:
    """Return where a curve of falling leans and their accuracies stops being good enough."""
    enough, (low, reached) = good_enough(max(score for _, score in curve), photos), curve[-1]
    if reached >= enough:
        return low
    high, accuracy = curve[-2]
    if not low:  # Words alone are another model altogether, and nothing lies in between.
        return high
    return round(high - (high - low) * (accuracy - enough) / (accuracy - reached), 3)


@stage("chosen", version=5)
def useful_patterns(seen: FeatureSet, layer: Layer, words: int, balance: bool | None) -> list[int]:
    """Return the patterns that a sparse head uses, and those of the most influential latents."""
    rows = _sample(seen)
    features, labels = seen.vectors[rows], seen.dataset.labels[rows]
    values = concept_values(centred_on_presence(layer, features), features)
    twice = values.repeat(2, 1), labels.repeat(2), len(labels)  # They stand in for validation too.
    fitter = HeadFitter(*twice, HeadSettings(balance=balance), str(seen.device), None, layer.costs)
    sparser, denser = fitter.fit_each(_KEPT_AT_NCC)
    used = sparser.weight[words:].any(1) | denser.weight[words:].any(1)
    used[:_MOST_INFLUENTIAL] = True
    return used.nonzero()[:, 0].tolist()
