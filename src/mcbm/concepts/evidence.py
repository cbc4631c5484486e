"""The evidence for names: does a concept agree with a judge who is given only its name?

A class detector agrees with any name that is true of its class. So two photos are compared only if
they are of the same class.
"""

import math
from dataclasses import replace

import torch
from torch import Tensor

from mcbm import maths
from mcbm.annotators.embedding.annotator import EmbeddingAnnotator
from mcbm.annotators.embedding.vocabulary import RANDOM_WORDS
from mcbm.annotators.roles import Judge, Question
from mcbm.concepts.held_out import HeldOut, Sample
from mcbm.concepts.latents import Groups, Latents
from mcbm.features.feature_set import FeatureSet
from mcbm.model.concept import Evidence
from mcbm.model.heads import concept_values
from mcbm.model.layer import Layer
from mcbm.store.stages import stage

_LUCKY = 0.95  # the quantile of random words that a name must beat
_GRID = (12, 13)  # photos where a concept is high, and low
_ALL_CLASS = 0.95
_FEWEST_DIFFERENT = 5  # answers that differ from most of their class


def within_class(values: Tensor, labels: Tensor) -> Tensor:
    """Subtract from each row of values (N, K) the mean of its class."""
    sums = torch.zeros(int(labels.max()) + 1, values.shape[1]).index_add_(0, labels, values)
    return values - (sums / torch.bincount(labels).clamp_min(1)[:, None])[labels]


def class_shares(values: Tensor, labels: Tensor) -> Tensor:
    """Return the share of each column's variance that the class explains, as an adjusted R²."""
    left = within_class(values, labels).square().sum(0) / max(len(labels) - len(labels.unique()), 1)
    return (1 - left / values.var(0).clamp_min(1e-12)).clamp(0, 1)


def concordance(values: Tensor, scores: Tensor, labels: Tensor) -> Tensor:
    """Return, for each column of each, the chance that they order two photos of a class alike.

    It is computed from their correlation within classes, as for normal variables.
    """
    a, b = (torch.nn.functional.normalize(within_class(x, labels), dim=0) for x in (values, scores))
    return 0.5 + (a.T @ b).clamp(-1, 1).asin() / math.pi


def by_people(values: Tensor, present: Tensor, classes: Tensor, independent: bool) -> Evidence:
    """Score values against answers of 1, 0 or NaN: within classes, unless too few differ there."""
    ones, zeros = (torch.bincount(classes, flags.float()) for flags in (present == 1, present == 0))
    within = int(ones.minimum(zeros).sum()) >= _FEWEST_DIFFERENT
    groups = classes if within else 0 * classes
    auc = maths.auc_within(values, present, groups)
    return Evidence(auc, None, independent, within, True, maths.auc_interval(auc, present, groups))


def _concordance_interval(concordance: float | None, labels: Tensor) -> list[float] | None:
    """By Fisher's transformation of the correlation."""
    if concordance is None:
        return None
    z = math.atanh(min(max(math.sin(math.pi * (concordance - 0.5)), -0.9999), 0.9999))
    error = maths.Z_95 / math.sqrt(max(len(labels) - len(labels.unique()) - 2, 1e-9))
    return [0.5 + math.asin(math.tanh(z + side * error)) / math.pi for side in (-1, 1)]


def against_random_words(
    values: Tensor, named: Tensor, random: Tensor, labels: Tensor, independent: bool
) -> list[Evidence]:
    name_scores = concordance(values, named, labels).diag().tolist()
    lucky = concordance(values, random, labels).quantile(_LUCKY, dim=1).tolist()
    # If the judge sees no difference within classes, the name cannot be told from the class.
    fixed = (class_shares(named, labels) > _ALL_CLASS).tolist()
    figures = (
        (None, None) if same else pair
        for same, *pair in zip(fixed, name_scores, lucky, strict=True)
    )
    return [
        Evidence(auc, chance, independent, True, interval=_concordance_interval(auc, labels))
        for auc, chance in figures
    ]


@stage("evidence", version=2)
def score_names(
    seen: FeatureSet, layer: Layer, names: list[str], judge: EmbeddingAnnotator, independent: bool
) -> list[Evidence]:
    rows = maths.sample_rows(len(seen.vectors), maths.CHUNK)
    embeddings = judge.clip.photos(seen.dataset.photos.take(rows.tolist()))
    named, random = (
        judge.scorer(names)(embeddings),
        judge.random_scorer(RANDOM_WORDS, 0)(embeddings),
    )
    values, labels = layer(seen.vectors[rows]), seen.dataset.labels[rows]
    return against_random_words(values, named, random, labels, independent)


@stage("evidence", version=2)
def ask_judge(
    seen: FeatureSet, layer: Layer, names: list[str], judge: Judge | None, independent: bool
) -> list[Evidence]:
    """Ask about one grid a concept: its highest photos, and the lowest of the same classes.

    A table is asked about all its photos, or about validation photos if the layer learned from it.
    """
    assert judge is not None
    values, labels = concept_values(layer, seen.vectors), seen.dataset.labels
    if judge.concepts is not None:
        rows = torch.arange(0 if independent else seen.dataset.n_train, len(labels))
        values, labels = values[rows], labels[rows]
        answers = judge.answer([Question(name, rows, rows[:0]) for name in names])
        return [
            by_people(column, given, labels, independent)
            for column, given in zip(values.T, answers, strict=True)
        ]
    samples = []
    for column in values.T:
        order = column.argsort(descending=True, stable=True)
        high, rest = order[: min(_GRID[0], len(order) // 2)], order[len(order) // 2 :].flip(0)
        low: list[int] = []
        for label in labels[high].tolist():
            alike = order.flip(0)[labels[order.flip(0)] == label].tolist()
            low += [row for row in alike if row not in low and row not in high][:1]
        samples.append(Sample(high, torch.tensor(low or rest[:1].tolist())))
    return [
        replace(evidence, within_class=True)
        for evidence in _asked(judge, names, samples, independent)
    ]


@stage("evidence", version=2)
def ask_judge_across_classes(
    latents: Latents, groups: Groups, judge: Judge, independent: bool
) -> list[Evidence]:
    """Ask about one grid a concept: other photos of its latents, and random ones.

    Ungrounded runs keep these questions, since their answers may already be paid for.
    """
    held_out = HeldOut(latents)
    samples = [held_out.final(group) for group in groups.values()]
    samples = [Sample(s.active[: _GRID[0]], s.inactive[: _GRID[1]]) for s in samples]
    return _asked(judge, list(groups), samples, independent)


def _asked(
    judge: Judge, names: list[str], samples: list[Sample], independent: bool
) -> list[Evidence]:
    orders = [
        torch.randperm(len(s.rows), generator=maths.generator(k)) for k, s in enumerate(samples)
    ]
    asked = zip(names, samples, orders, strict=True)
    answers = judge.answer([Question(name, s.rows[order], order[:0]) for name, s, order in asked])
    evidence = []
    for sample, answer, order in zip(samples, answers, orders, strict=True):
        auc = next(iter(sample.aucs(scores := answer[order.argsort(), None])), None)
        active = (torch.arange(len(scores)) < len(sample.active)) + 0 * scores[:, 0]
        interval = maths.auc_interval(auc, active, torch.zeros(len(active), dtype=torch.long))
        evidence.append(Evidence(auc, None, independent, interval=interval))
    return evidence
