"""Concept values that are above zero exactly where the concept is present.

A standardised logit is above zero wherever it is above average. For a rare concept that includes
many photos that lack it, and for a common one it leaves out many that have it.
"""

from dataclasses import replace

import torch
from torch import Tensor

from mcbm import maths
from mcbm.model.layer import ConceptLayer, Layer

_AS_IT_IS = torch.tensor([0.0, 0.0, 1.0, 1.0])


def centred_on_presence(layer: Layer, features: maths.Rows) -> Layer:
    """Bend each concept to 0 at its border, with mean 0 and deviation 1 on these features.

    At a softness of 4, no value is over a quarter above that of a typical photo that has it.
    So a class in which the concept is extreme gets little more from it than any other that has it.
    """
    if layer.softness is None:
        return layer
    border, one = ConceptLayer(layer).border, torch.ones_like(layer.bias)
    shape = [border, layer.softness.nan_to_num(0) / (layer.present - border)]
    plain = replace(layer, bend=torch.stack([*shape, one, one], dim=1))

    def sides(rows: slice) -> Tensor:
        values = plain(features[rows])
        return torch.cat([values.relu(), (-values).relu()], dim=1)

    mean, spread = (moment.view(2, -1) for moment in maths.moments(sides, len(features)))
    both = (mean > 0).all(0)  # A concept that is always or never present cannot have mean 0.
    gains = torch.where(both, 1 / mean, 1)
    gains = gains / (gains**2 * (mean**2 + spread**2)).sum(0).sqrt().where(both, 1)
    bend = torch.stack([*shape, *gains], dim=1).where(layer.softness.isfinite()[:, None], _AS_IT_IS)
    curve = ConceptLayer(replace(layer, bend=bend))
    present, absent = curve.bent(layer.present), curve.bent(layer.absent)
    return replace(
        layer,
        bend=bend,
        threshold=curve.bent(border),
        present=present,
        absent=absent,
        sharpness=layer.sharpness * (layer.present - layer.absent) / (present - absent),
    )
