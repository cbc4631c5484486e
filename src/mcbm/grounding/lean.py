"""How far the head leans on patterns of either kind, and which of them it needs."""

from dataclasses import dataclass, replace
from statistics import fmean

import torch
from torch import Tensor

from mcbm import maths, progress
from mcbm.backbones.black_box import fit_probe
from mcbm.config import LEVELS, HeadSettings, SaeSettings
from mcbm.discovery.tuning import discover
from mcbm.features.feature_set import FeatureSet
from mcbm.features.place import Place
from mcbm.grounding.patterns import learning_rows, overall_looks, window_patterns
from mcbm.grounding.survey import Survey
from mcbm.grounding.twins import distinct
from mcbm.model.heads import HeadFitter, LevelHead, concept_values, only_for
from mcbm.model.layer import Layer
from mcbm.model.presence import centred_on_presence
from mcbm.recipe import RECIPE
from mcbm.store.stages import stage

_PROBE_PASSES = 25
_ROUGH_ROUNDS = 4  # of the solver; more of them hardly change an accuracy
_DENSER = 1.4  # times the NCC, for a head whose patterns are kept too


@dataclass(frozen=True)
class Leaning:
    lean: float
    """A pattern with a place costs the head 1 / lean to the fourth power."""
    overall: float
    """A whole-photo pattern costs that much divided by this. At 0, none is used."""


@dataclass(frozen=True)
class Learning:
    """How the fit learns its patterns and its head, so that each fold can do the same."""

    gated: Place
    sae: SaeSettings
    width: int | None
    """Of the windows' autoencoder, if it was given."""
    seed: int
    head: HeadSettings
    ncc: float


@dataclass(frozen=True)
class Kinds:
    """The concepts that a head may choose from, in the order in which it prefers them."""

    words: Layer | None
    placed: Layer | None
    overall: Layer | None

    @property
    def counts(self) -> list[int]:
        return [len(layer.bias) if layer else 0 for layer in vars(self).values()]

    def layer(self, leaning: Leaning, classes: int) -> Layer:
        cheapness = leaning.lean**4
        priced = [  # No pattern counts against a class, as that explains nothing.
            replace(layer, costs=only_for(len(layer.bias), classes, 1 / x if x else torch.inf))
            for layer, x in ((self.placed, cheapness), (self.overall, cheapness * leaning.overall))
            if layer
        ]
        return Layer.joined([self.words, *priced] if self.words else priced)

    def distinct(self, seen: FeatureSet, rows: Tensor, gated: Place) -> list[int]:
        """Return all but the patterns that repeat a concept which comes before them."""
        layer = self.layer(Leaning(1, 1), len(seen.dataset.classes))
        if self.words is None and self.overall is None:  # `window_patterns` has compared the rest.
            return list(range(len(layer.bias)))
        features = maths.Picked(seen.vectors, rows)
        values = concept_values(centred_on_presence(layer, features), features)
        return distinct(values, Survey.of(seen, layer, gated), self.counts[0])


class _Fold:
    """A fold of the cross-validation. It learns its own black box and patterns."""

    def __init__(
        self, seen: FeatureSet, rows: Tensor, held: Tensor, words: Layer | None, how: Learning
    ) -> None:
        self.seen, self.how, self._accuracies = seen, how, dict[Leaning, float]()
        self.rows, self.fitted = rows[held.argsort(stable=True)], int((~held).sum())
        self.pooled, self.labels = seen.pooled[self.rows], seen.dataset.labels[self.rows]
        whitener = maths.Whitener(self.pooled[: self.fitted], seen.device)
        inputs, balance = (self.pooled, self.labels), maths.is_imbalanced(self.labels)
        self.black_box = fit_probe(*inputs, whitener, self.fitted, balance, _PROBE_PASSES)
        placed = window_patterns(seen, self.rows[: self.fitted], how.gated, how.width, how.seed)
        self._choose_from(Kinds(words, placed, None))

    def _choose_from(self, kinds: Kinds) -> None:
        self.kinds, vectors, fitted = kinds, self.seen.vectors, self.rows[: self.fitted]
        self.last: LevelHead | None = None
        self.kept = kinds.distinct(self.seen, fitted, self.how.gated)
        layer = centred_on_presence(self._layer(Leaning(1, 1)), maths.Picked(vectors, fitted))
        self.values = concept_values(layer, maths.Picked(vectors, self.rows))

    def add_overall_looks(self) -> None:
        inputs = self.pooled, self.labels, self.fitted, self.black_box
        sae = discover(*inputs, self.how.sae, self.how.seed, self.seen.device).sae
        self._choose_from(
            replace(self.kinds, overall=overall_looks(sae, self.pooled[: self.fitted]))
        )

    def _layer(self, leaning: Leaning) -> Layer:
        return self.kinds.layer(leaning, len(self.seen.dataset.classes)).take(self.kept)

    def black_box_accuracy(self) -> float:
        truth = self.labels[self.fitted :]
        right = (self.black_box.predict(self.pooled[self.fitted :]) == truth).float()
        return float(
            (right * maths.class_weights(truth) if self.how.head.balance else right).mean()
        )

    def accuracy(self, leaning: Leaning) -> float:
        if leaning not in self._accuracies:
            problem = self.values, self.labels, self.fitted, self.how.head, str(self.seen.device)
            fitter = HeadFitter(*problem, rounds=_ROUGH_ROUNDS).for_layer(
                self._layer(leaning), self.seen.dataset
            )
            self.last = fitter.refit(self.last) if self.last else fitter.fit(self.how.ncc)
            self._accuracies[leaning] = self.last.validation_accuracy
        return self._accuracies[leaning]


@stage("lean")
def choose_leaning(
    seen: FeatureSet, words: Layer | None, how: Learning, lean: float | None
) -> Leaning:
    """Cross-validate the price of whole-photo patterns, and then the `lean` unless it is given."""
    rows = learning_rows(seen)
    labels, classes = seen.dataset.labels[rows], len(seen.dataset.classes)
    if len(rows) < classes + RECIPE.prices.folds:
        return Leaning(lean or RECIPE.prices.without_words, RECIPE.prices.overall[0])
    numbers = torch.full_like(labels, -1)  # The first photo of each class is never held out.
    numbers[classes + labels[classes:].argsort(stable=True)] = (
        torch.arange(len(rows) - classes) % RECIPE.prices.folds
    )
    if how.head.balance is None:
        how = replace(how, head=replace(how.head, balance=maths.is_imbalanced(labels)))
    folds: list[_Fold] = []

    def accuracy(lean: float, overall: float) -> float:
        return fmean(fold.accuracy(Leaning(lean, overall)) for fold in folds)

    task = "Trading words and places against accuracy"
    for number in progress.track(range(RECIPE.prices.folds), task, RECIPE.prices.folds):
        folds.append(_Fold(seen, rows, numbers == number, words, how))
        black_box = fmean(fold.black_box_accuracy() for fold in folds)
        suffice = places_suffice(accuracy(lean or 1.0, 0.0), black_box, len(rows), len(folds))
        if lean and suffice:
            return Leaning(lean, 0.0)
    overall, reachable = 0.0, black_box
    if not suffice:
        for fold in progress.track(folds, "Trying whole-photo patterns", RECIPE.prices.folds):
            fold.add_overall_looks()
        accuracies = {price: accuracy(lean or 1.0, price) for price in RECIPE.prices.overall}
        overall = least_overall(accuracies, black_box, len(rows))
        reachable = min(black_box, max(accuracies.values()))
    if lean:
        return Leaning(lean, overall)
    curve: list[tuple[float, float]] = []
    for tried in RECIPE.prices.leans:
        curve.append((tried, accuracy(tried, overall)))
        enough = good_enough(max(score for _, score in curve), len(rows), overall > 0, reachable)
        if curve[-1][1] < enough:
            break
    return Leaning(least_lean(curve, enough), overall)


def _standard_error(accuracy: float, photos: int) -> float:
    share = (accuracy * photos + 2) / (photos + 4)  # Keeps it above zero at 100% accuracy.
    return (share * (1 - share) / photos) ** 0.5


def places_suffice(accuracy: float, black_box: float, photos: int, folds: int) -> bool:
    """Say whether concepts with a place are within two standard errors of the black box.

    Less is allowed after only some `folds`, so that the others would seldom change the answer.
    """
    allowed = 2 * _standard_error(black_box, photos) * (folds - 1) / (RECIPE.prices.folds - 1)
    return folds > 1 and accuracy >= black_box - allowed


def least_overall(accuracies: dict[float, float], black_box: float, photos: int) -> float:
    """Return the dearest price whose accuracy matches the black box, or else the best price."""
    wanted = min(max(accuracies.values()), black_box)
    enough = wanted - _standard_error(wanted, photos)
    return min(overall for overall, accuracy in accuracies.items() if accuracy >= enough)


def good_enough(best: float, photos: int, overall: bool = False, reachable: float = 0) -> float:
    """Return the lowest accuracy that words may bring the model down to, from its `best`.

    What that lacks of a `reachable` accuracy counts against them. A loss within chance is free.
    """
    top, prices = max(best, reachable), RECIPE.prices
    share = prices.most_lost_overall if overall else prices.most_lost
    allowed = min(share * top, prices.more_mistakes * (1 - top))
    free = max(_standard_error(best, photos), min(prices.few / photos, prices.few_share))
    return min(top - allowed, best - free)


def least_lean(curve: list[tuple[float, float]], enough: float) -> float:
    """Return where a curve of falling leans and their accuracies stops being good enough."""
    low, reached = curve[-1]
    if reached >= enough or len(curve) == 1:
        return low
    high, accuracy = curve[-2]
    if not low:  # A lean of 0 has no patterns at all, so do not interpolate towards it.
        return high
    return round(high - (high - low) * (accuracy - enough) / (accuracy - reached), 3)


@stage("chosen")
def useful_patterns(
    seen: FeatureSet, kinds: Kinds, gated: Place, leaning: Leaning, head: HeadSettings, ncc: float
) -> list[int]:
    """Return the words, the patterns that a sparse head uses, and the most telling placed ones."""
    rows, (words, placed, _) = learning_rows(seen), kinds.counts
    kinds = kinds if leaning.overall else replace(kinds, overall=None)
    kept = torch.tensor(kinds.distinct(seen, rows, gated))
    layer = kinds.layer(leaning, len(seen.dataset.classes)).take(kept)
    features, labels = seen.vectors[rows], seen.dataset.labels[rows]
    values = concept_values(centred_on_presence(layer, features), features)
    twice = values.repeat(2, 1), labels.repeat(2), len(labels)  # They stand in for validation too.
    fitter = HeadFitter(*twice, head, str(seen.device)).for_layer(layer, seen.dataset)
    sparser, denser = fitter.fit_each([level := max(ncc, LEVELS[0]), _DENSER * level])
    used = sparser.weight.any(1) | denser.weight.any(1)
    return kept[used | (kept < words + min(placed, RECIPE.prices.spare_patterns))].tolist()
