"""What a taught concept's values mean, by answers that it had not seen."""

from dataclasses import replace

import torch
from torch import Tensor

from mcbm.model.layer import ConceptLayer, Layer

_PRIOR_SLOPE, _HOLD = 5.0, (0.1, 0.3)  # a score is about a chance; the penalties of slope and bias
_STEPS = 20
_LOWEST, _RAREST = 0.05, 0.15  # a border; the share of the photos with a concept, or without


def calibrated(concept: Layer, held_out: Tensor, present: Tensor, pool: Tensor) -> Layer:
    """Give a concept, whose values lie from about 0 to 1, its border and its sharpness.

    Photos are asked about by their scores, which leaves the chance at each score as it is (Platt's
    scaling). It does not leave their means, so those come from a fair `pool` of features.
    """
    x = torch.stack([held_out - 0.5, torch.ones_like(held_out)], dim=1).double()
    prior, hold = torch.tensor([_PRIOR_SLOPE, 0]).double(), torch.tensor(_HOLD).double()
    fit = prior.clone()
    for _ in range(_STEPS):  # Newton's method, damped
        chance = (x @ fit).sigmoid()
        curvature = x.T @ (x * (chance * (1 - chance))[:, None]) + hold.diag()
        fit -= torch.linalg.solve(curvature, x.T @ (chance - present) + hold * (fit - prior)) / 2
    slope = float(fit[0].clamp_min(1))
    border = torch.tensor([0.5 - float(fit[1]) / slope]).clamp(_LOWEST, 1 - _LOWEST)
    lead = concept(pool)[:, 0] - border
    sides = [lead[side].abs().mean() for side in (lead > 0, lead <= 0) if side.any()]
    reach, one = torch.stack(sides).mean().clamp_min(0.05), torch.ones(1)
    return replace(
        concept,
        present=border + reach,
        absent=border - reach,
        sharpness=slope * one,
    )


def at_least_as_common(concept: Layer, present: Tensor, pool: Tensor) -> Layer:
    """Lower the border if the `pool` has the concept more often than the answers do.

    Whoever points picks about as many photos with it as without. Its real share is estimated
    as by Saerens, Latinne and Decaestecker (2002).
    """
    logits = (concept(pool)[:, 0] - ConceptLayer(concept).border) * concept.sharpness
    answered, shift = present.mean().logit(_RAREST), torch.zeros(())
    for _ in range(_STEPS):
        shift = ((logits + shift).sigmoid().mean().logit(_RAREST) - answered).relu()
    lower = (shift / concept.sharpness).minimum(ConceptLayer(concept).border - _LOWEST)
    return replace(concept, present=concept.present - lower, absent=concept.absent - lower)
