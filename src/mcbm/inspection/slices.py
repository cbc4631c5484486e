"""Groups of held-out photos on which accuracy is clearly lower."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from scipy.stats import binomtest, hypergeom
from torch import Tensor

from mcbm.model.concept import Concept

_SMALLEST = 8  # photos
_GAP = 0.1  # of accuracy, below that of the other photos
_ALPHA = 0.05  # the chance of one or more false slices
_SAME = 0.5  # of a slice's mistakes, for an earlier slice to account for it
_MOST = 12


class Title(NamedTuple):
    name: str
    weak: bool


@dataclass(frozen=True)
class Term:
    text: str
    """A concept's name at the time, or a value of the metadata."""
    concept: str | None = None
    """Its id."""
    absent: bool = False


@dataclass(frozen=True)
class Condition:
    term: Term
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
    terms: list[Term] = field(default_factory=list)
    """By which the description follows later edits."""


def in_words(terms: list[Term], titles: Mapping[str, Title]) -> dict[str, Any]:
    """Return the description and the concepts of a slice. `titles` has the concepts by id."""

    def text(term: Term) -> str:
        if term.concept is None:
            return term.text
        title = titles.get(term.concept)
        name = title.name + " (weak name)" * title.weak if title else f"{term.text} (dropped)"
        return "NOT " * term.absent + name

    names = [titles[term.concept].name for term in terms if term.concept and term.concept in titles]
    return {"description": " and ".join(map(text, terms)), "concepts": names}


def titles_of(concepts: Sequence[Concept]) -> dict[str, Title]:
    return {c.id: Title(c.name, c.weak and not c.is_pattern) for c in concepts}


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
    tables, table_of = torch.stack([errors, counts])[:, first, second].unique(
        dim=1, return_inverse=True
    )
    chances = hypergeom.sf(tables[0].numpy() - 1, total, int(wrong.sum()), tables[1].numpy())
    p_values, slices = 2 * sizes * torch.from_numpy(chances)[table_of], list[Slice]()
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
        " and ".join(part.term.text for part in parts),
        [part.term.text for part in parts if part.term.concept],
        len(rows),
        hits / len(rows),
        (float(low), float(high)),
        float(right[~inside].float().mean()),
        p_value,
        rows[right[rows].argsort(stable=True)].tolist(),
        [part.term for part in parts],
    )
