"""Groups of held-out photos on which accuracy is clearly lower."""

from dataclasses import dataclass

import torch
from scipy.stats import binomtest, hypergeom
from torch import Tensor

_SMALLEST = 8  # photos
_GAP = 0.1  # of accuracy, below that of the other photos
_ALPHA = 0.05  # the chance of one or more false slices
_SAME = 0.5  # of a slice's mistakes, for an earlier slice to account for it
_MOST = 12


@dataclass(frozen=True)
class Condition:
    text: str
    concept: str | None
    """None for a column of the metadata."""
    holds: Tensor


@dataclass(frozen=True)
class Slice:
    description: str
    concepts: list[str]
    count: int
    accuracy: float
    interval: tuple[float, float]
    """Wilson's 95% interval."""
    rest_accuracy: float
    p_value: float
    """Of Fisher's exact test, multiplied as the number of groups tried demands."""
    rows: list[int]
    """The mistakes first."""


def failing_slices(conditions: list[Condition], right: Tensor) -> list[Slice]:
    """Try each condition and each pair. Singles and pairs get half of the error rate each."""
    if not conditions:
        return []
    flags, total, wrong = torch.stack([c.holds for c in conditions]).float(), len(right), ~right
    counts, errors = (flags @ flags.T).long(), (flags[:, wrong] @ flags[:, wrong].T).long()
    tried = ((counts >= _SMALLEST) & (counts <= total - _SMALLEST)).triu()
    singles = int(tried.diagonal().sum())
    gaps = errors / counts - (wrong.sum() - errors) / (total - counts)
    first, second = (tried & (gaps >= _GAP)).nonzero().T
    sizes = torch.where(first == second, singles, int(tried.sum()) - singles)
    tables, own = torch.stack([errors, counts])[:, first, second].unique(dim=1, return_inverse=True)
    chances = hypergeom.sf(tables[0].numpy() - 1, total, int(wrong.sum()), tables[1].numpy())
    p_values, slices = 2 * sizes * torch.from_numpy(chances)[own], list[Slice]()
    explained = torch.zeros_like(right)
    for k in p_values.argsort(stable=True)[: int((p_values < _ALPHA).sum())].tolist():
        parts = [conditions[i] for i in dict.fromkeys([int(first[k]), int(second[k])])]
        inside = parts[0].holds & parts[-1].holds
        if len(slices) < _MOST and explained[inside & wrong].float().mean() < _SAME:
            explained |= inside
            slices.append(_described(parts, inside, right, float(p_values[k])))
    return slices


def _described(parts: list[Condition], inside: Tensor, right: Tensor, p_value: float) -> Slice:
    rows = inside.nonzero()[:, 0]
    hits = int(right[rows].sum())
    low, high = binomtest(hits, len(rows)).proportion_ci(method="wilson")
    return Slice(
        " and ".join(part.text for part in parts),
        [part.concept for part in parts if part.concept],
        len(rows),
        hits / len(rows),
        (float(low), float(high)),
        float(right[~inside].float().mean()),
        p_value,
        rows[right[rows].argsort(stable=True)].tolist(),
    )
