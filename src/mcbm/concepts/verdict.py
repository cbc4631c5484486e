"""Do a person's answers follow something that the features show, or are they noise?

Photos are asked about in rounds, and each round is chosen by the answers before it. Later photos so
give earlier answers away, and plain cross-validation passes coin flips. An answer is therefore
predicted only from earlier rounds, and from the rest of its own.
"""

from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from mcbm import maths
from mcbm.concepts.concept_set import Aucs
from mcbm.concepts.evidence import by_people
from mcbm.model.concept import Evidence
from mcbm.recipe import RECIPE


class Verdict(NamedTuple):
    aucs: Aucs
    evidence: Evidence


def verdict(
    covariance: Tensor, start: Tensor, present: Tensor, rounds: Tensor, classes: Tensor
) -> Verdict:
    """Judge answers of 1 or 0, in ascending `rounds`, by a Gaussian process with the mean `start`.

    They must be predicted better than nearly all shuffled ones, both when all are shuffled and
    when each round is, with the earlier ones as they were. The answers of a round predict each
    other, so luck goes further than with separate photos, and the intervals widen to match.
    """
    hat, y = held_out_weights(covariance, rounds), present - present.mean()
    known = (rounds[:, None] >= rounds).fill_diagonal_(False)
    # Take off the mean of the known answers. The mean of all would give the answer itself away.
    hat -= known * (hat.sum(1) / known.sum(1).clamp_min(1))[:, None]
    own = hat * (rounds[:, None] == rounds)
    orders = torch.rand(len(y), RECIPE.naming.shuffles, generator=maths.generator(0)).argsort(0)
    tried = torch.cat([y[:, None], y[orders]], dim=1)
    predicted = (start + hat @ (y - start) - own @ y)[:, None] + own @ tried
    skill = _skill(predicted, tried)
    lucky = (skill[1:], _skill(start[:, None] + hat @ (tried - start[:, None]), tried)[1:])
    z = max(*(float(draws.quantile(RECIPE.naming.lucky)) for draws in lucky), maths.Z_95)
    # The first yes cannot be foreseen, so it says nothing about the detector.
    blind = (known.float() @ torch.stack([present, 1 - present], dim=1) == 0).any(1) & (start == 0)
    scored = predicted[:, 0], present.masked_fill(blind, torch.nan), classes
    aucs = Aucs.of(*scored, z)
    confirmed = bool(skill[0] > z) and (aucs.auc_interval or [0])[0] > 0.5
    return Verdict(aucs, replace(by_people(*scored, False, z), confirmed=confirmed))


def _skill(predicted: Tensor, answers: Tensor) -> Tensor:
    """Return the correlation of each pair of columns, in standard errors."""
    units = (functional.normalize(x - x.mean(0), dim=0) for x in (predicted, answers))
    return torch.mul(*units).sum(0) * (len(answers) - 1) ** 0.5


def held_out_weights(covariance: Tensor, rounds: Tensor) -> Tensor:
    """Return the weights (N, N) by which each answer follows from the others up to its round.

    The inverse of a leading block of the covariance comes from that block of the inverse root.
    """
    eye = torch.eye(len(rounds), dtype=torch.float64)
    root = torch.linalg.cholesky(covariance.double())
    inverse = torch.linalg.solve_triangular(root, eye, upper=False)
    precision = (inverse * (rounds[:, None] == rounds)).T @ inverse
    return (eye - precision / precision.diagonal()[:, None]).float()
