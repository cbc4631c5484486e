"""Naming clusters after a vocabulary's parts, by what they look like and by where they lie.

An image-text model alone confuses a nape with a back. The parts' places on a sketch of the subject
tell them apart: the nape is the one between the crown and the back.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from mcbm import maths
from mcbm.discovery.regions import Layout
from mcbm.words.vocabulary import Vocabulary

_PART_SIZE = 0.12  # on the sketch
_UPRIGHT = 0.7  # Subjects lean, which shrinks differences in height.
_DISTANCE_WEIGHT, _HEIGHT_WEIGHT, _RATE_WEIGHT = 30.0, 10.0, 2.0
_STARTS = 20
_JOINS = 6.0
_CLEARLY = 1.0
_MOST_MISFIT = 0.06  # variance of the log distances' errors


def name_parts(likeness: Tensor, clusters: Layout, vocabulary: Vocabulary) -> dict[str, list[int]]:
    """Return the clusters of each part and of each wider name, from a (clusters, parts) likeness.

    If the clusters do not lie as the parts do, they only get the name of the whole.
    """
    names, count = list(vocabulary.parts), len(likeness)
    named = _assign(likeness, clusters, vocabulary) if count >= len(names) > 1 else {}
    for wider, parts in vocabulary.wider.items():
        if named:
            named[wider] = [cluster for part in parts for cluster in named[part]]
    if vocabulary.whole:
        details = {phrase.thing for phrase in vocabulary.phrases if phrase.kind == "detail"}
        apart = {cluster for part in details for cluster in named.get(part, [])}
        named[vocabulary.whole] = [cluster for cluster in range(count) if cluster not in apart]
    return named


def _assign(likeness: Tensor, clusters: Layout, vocabulary: Vocabulary) -> dict[str, list[int]]:
    count, parts = likeness.shape
    likeness = likeness - likeness.mean(0)
    likeness = likeness - likeness.mean(1, keepdim=True)
    likeness = likeness / likeness.std().clamp_min(1e-9)
    common = _RATE_WEIGHT * clusters.rate.clamp_min(1e-3).log()
    sketch = torch.tensor(list(vocabulary.parts.values()))
    distance = (torch.cdist(sketch, sketch).square() + _PART_SIZE**2).sqrt()
    below = _UPRIGHT * (sketch[:, None, 1] - sketch[:, 1]) / distance

    def misfit(chosen: Tensor) -> tuple[Tensor, Tensor]:
        pairs = chosen[:, :, None], chosen[:, None]
        # The variance ignores the subject's size.
        stretched = (clusters.distance[pairs].clamp_min(1e-3) / distance).log().var((1, 2))
        return stretched, (clusters.below[pairs] - below).square().mean((1, 2))

    def score(chosen: Tensor) -> Tensor:
        """Score assignments (options, parts) of a cluster to each part."""
        stretched, tilted = misfit(chosen)
        looks = (likeness[chosen, torch.arange(parts)] + common[chosen]).sum(1)
        return looks - parts * (_DISTANCE_WEIGHT * stretched + _HEIGHT_WEIGHT * tilted)

    random = maths.generator(0)
    starts = (torch.randperm(count, generator=random) for _ in range(_STARTS))
    best = max((_climb(order, parts, score) for order in starts), key=lambda c: score(c[None]))
    if misfit(best[None])[0] > _MOST_MISFIT:
        return {}
    # A part may be split over clusters: one joins the part that it could best stand in for.
    part, cluster = torch.cartesian_prod(torch.arange(parts), torch.arange(count)).T
    swapped = best.repeat(len(part), 1).scatter_(1, part[:, None], cluster[:, None])
    loss = score(best[None]) - score(swapped) + common[cluster] - common[best[part]]
    (least, second), (owner, _) = loss.view(parts, count).topk(2, dim=0, largest=False)
    joins = (least < _JOINS) & (second - least > _CLEARLY) & ~torch.isin(cluster[:count], best)
    return {
        name: [int(best[p]), *(joins & (owner == p)).nonzero()[:, 0].tolist()]
        for p, name in enumerate(vocabulary.parts)
    }


def _climb(order: Tensor, parts: int, score: Callable[[Tensor], Tensor]) -> Tensor:
    """Swap two clusters for as long as that helps. The first `parts` of the order are chosen."""
    swaps = torch.cartesian_prod(torch.arange(parts), torch.arange(len(order)))
    while True:
        options = order.repeat(len(swaps), 1).scatter_(1, swaps, order[swaps.flip(1)])
        scores = score(options[:, :parts])
        if scores.max() <= scores[0] + 1e-3:  # The first swap changes nothing.
            return order[:parts]
        order = options[scores.argmax()]
