"""The evidence for names: does a concept agree with a judge who is given only its name?

A class detector agrees with any name that is true of its class. So two photos are compared only if
they are of the same class.
"""

import math

import torch
from torch import Tensor

from mcbm import maths
from mcbm.features.feature_set import FeatureSet
from mcbm.model.concept import Evidence
from mcbm.model.layer import Layer
from mcbm.store.stages import stage
from mcbm.words.embedder import Embedder
from mcbm.words.vocabulary import RANDOM_WORDS

_LUCKY = 0.95  # the quantile of random words that a name must beat
_ALL_CLASS = 0.95
_FEWEST_DIFFERENT = 5  # answers that differ from most of their class


def within_class(values: Tensor, labels: Tensor) -> Tensor:
    """Subtract from each row of values (N, K) the mean of its class."""
    return values - maths.class_means(values, labels)[labels]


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


def by_people(
    values: Tensor, present: Tensor, classes: Tensor, independent: bool, z: float = maths.Z_95
) -> Evidence:
    """Score values against answers of 1, 0 or NaN: within classes, unless too few differ there."""
    ones, zeros = (torch.bincount(classes, flags.float()) for flags in (present == 1, present == 0))
    within = int(ones.minimum(zeros).sum()) >= _FEWEST_DIFFERENT
    groups = classes if within else 0 * classes
    auc = maths.auc_within(values, present, groups)
    interval = maths.auc_interval(auc, present, groups, z)
    return Evidence(auc, None, independent, within, True, interval)


def _concordance_interval(concordance: float | None, labels: Tensor) -> list[float] | None:
    """Return a 95% interval, by Fisher's transformation of the correlation."""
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


@stage("evidence")
def score_names(
    seen: FeatureSet, layer: Layer, names: list[str], judge: Embedder, independent: bool
) -> list[Evidence]:
    rows = maths.sample_rows(len(seen.vectors), maths.CHUNK)
    embeddings = judge.clip.photos(seen.dataset.photos.take(rows.tolist()))
    named = judge.scorer(names)(embeddings)
    random = judge.random_scorer(RANDOM_WORDS, 0)(embeddings)
    values, labels = layer(seen.vectors[rows]), seen.dataset.labels[rows]
    return against_random_words(values, named, random, labels, independent)
