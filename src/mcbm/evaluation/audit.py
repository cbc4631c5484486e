"""How well an annotator agrees with people (paper, appendix G)."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from scipy.stats import norm
from torch import Tensor

from mcbm import maths
from mcbm.annotators.annotator import Annotator
from mcbm.annotators.respondent import Question
from mcbm.annotators.table import TableAnnotator
from mcbm.concepts.examples import shuffled, without
from mcbm.runtime.errors import McbmError

_PHOTOS = 25
_FEWEST_PHOTOS = 4
_POISONED_REFERENCES = 0.2
_POISONED_NEGATIVES = 0.3  # The paper's one per grid needs thousands of questions to tell anything.


@dataclass(frozen=True)
class _Case:
    concept: str
    rows: Tensor
    present: Tensor
    references: Tensor
    poisoned_references: Tensor
    poisoned: Tensor
    """Flags the rows that lack the concept, but have the one that the references are mixed with."""


def spoken(name: str) -> str:
    """Turn CUB's "has_wing_color::black" into "black wing"; leave other names alone."""
    match = re.fullmatch(r"has_(\w+?)(?:_color)?::(.+)", name)
    return (
        f"{match[2]} {match[1].replace('primary', 'plumage')}".replace("_", " ") if match else name
    )


def two_proportions(a: Tensor, b: Tensor) -> dict[str, float | None]:
    """Compare the rates of two sets of flags: Cohen's h, and the pooled two-sided z-test."""
    if not len(a) or not len(b):
        return dict.fromkeys(("fpr_poisoned", "fpr_normal", "cohens_h", "z", "p_value"))
    p, q, both = (float(flags.double().mean()) for flags in (a, b, torch.cat([a, b])))
    error = math.sqrt(both * (1 - both) * (1 / len(a) + 1 / len(b)))
    z = (p - q) / error if error else 0.0
    h = 2 * (math.asin(math.sqrt(p)) - math.asin(math.sqrt(q)))
    return {
        "fpr_poisoned": p,
        "fpr_normal": q,
        "cohens_h": h,
        "z": z,
        "p_value": float(2 * norm.sf(abs(z))),
    }


def audit(
    annotator: Annotator,
    people: TableAnnotator,
    references: int,
    sides: set[int],
    max_questions: int,
    seed: int,
) -> dict[str, Any]:
    """Ask about the same photos under each condition, in grids of these sides.

    A question is one photo and one concept.
    """
    sides = sides if annotator.side else {1}
    conditions = [
        (side, shown) for side in sorted(sides) for shown in sorted({False, references > 0})
    ]
    each = max_questions // (len(conditions) + (references > 0))
    if each < _FEWEST_PHOTOS:
        raise McbmError(f"--max-questions {max_questions} is too few for an audit. Raise it.")
    photos = min(_PHOTOS, each)
    cases = list(_cases(people, photos, references, seed))[: each // photos]
    if not cases:
        present, lacking = _needed(photos, references)
        raise McbmError(
            f"An audit needs a concept that is labelled present on {present} training photos and "
            f"absent on {lacking}. Label more photos, or lower --questions.references."
        )

    def ask(side: int, shown: list[Tensor]) -> list[Tensor]:
        if annotator.side:
            annotator.side = side
        questions = zip(cases, shown, strict=True)
        return annotator.answer(
            [Question(spoken(c.concept), c.rows, refs) for c, refs in questions]
        )

    result: dict[str, Any] = {"concepts": len(cases), "conditions": {}, "poisoning": None}
    usable = min(sides)
    for side, shown in conditions:
        name = f"{'grid' if side > 1 else 'single'}_{'with' if shown else 'without'}_references"
        answers = ask(side, [case.references[: references * shown] for case in cases])
        result["conditions"][name] = figures = _agreement(cases, answers)
        usable = side if figures["unanswered"] < figures["questions"] / 2 else usable
    if references:
        misled = torch.cat(ask(usable, [case.poisoned_references for case in cases]))
        absent = misled.isfinite() & ~torch.cat([case.present for case in cases])
        poisoned, said_yes = torch.cat([case.poisoned for case in cases]), misled > 0.5
        result["poisoning"] = two_proportions(
            said_yes[absent & poisoned], said_yes[absent & ~poisoned]
        )
    return result | {
        "questions": sum(len(c.rows) for c in cases) * (len(conditions) + (references > 0))
    }


def _needed(photos: int, references: int) -> tuple[int, int]:
    """Return on how many photos a concept must be labelled present, and on how many absent."""
    half = photos // 2
    return half + min(references, half), photos - half


def _cases(people: TableAnnotator, photos: int, references: int, seed: int) -> Iterator[_Case]:
    """Yield a balanced batch of training photos for each concept that has enough, shuffled."""
    random, labels = maths.generator(seed), people.labels[: people.n_train]
    half, (fewest_present, fewest_absent) = photos // 2, _needed(photos, references)

    def rows(flags: Tensor) -> Tensor:
        return shuffled(flags.nonzero()[:, 0], random)

    for k in torch.randperm(labels.shape[1], generator=random).tolist():
        other = (
            k + 1 + int(torch.randint(max(1, labels.shape[1] - 1), (), generator=random))
        ) % labels.shape[1]
        positives, lacking = rows(labels[:, k] == 1), labels[:, k] == 0
        tainted = rows(lacking & (labels[:, other] == 1))
        clean = rows(lacking & (labels[:, other] != 1))
        if len(positives) < fewest_present or len(tainted) + len(clean) < fewest_absent:
            continue
        shown = positives[half:][:references]
        poison = tainted[: min(math.ceil(_POISONED_REFERENCES * len(shown)), len(tainted) // 2)]
        tainted = without(tainted, poison)
        planted = math.ceil(_POISONED_NEGATIVES * (photos - half))
        negatives = torch.cat([tainted[:planted], clean, tainted[planted:]])[: photos - half]
        asked = shuffled(torch.cat([positives[:half], negatives]), random)
        mixed = shuffled(torch.cat([poison, shown[len(poison) :]]), random)
        yield _Case(
            people.concepts[k],
            asked,
            labels[asked, k] == 1,
            shown,
            mixed,
            torch.isin(asked, tainted),
        )


def _agreement(cases: list[_Case], answers: list[Tensor]) -> dict[str, Any]:
    right, aucs = [], []
    for case, answer in zip(cases, answers, strict=True):
        known = answer.isfinite()
        right.append((answer[known] > 0.5) == case.present[known])
        aucs.append(maths.auc(answer[known, None], case.present[known, None]))
    hits, auc = torch.cat(right).float(), float(torch.cat(aucs).nanmean())
    questions = sum(map(len, answers))
    return {
        "accuracy": float(hits.mean()) if len(hits) else None,
        "auc": None if math.isnan(auc) else auc,
        "questions": questions,
        "unanswered": questions - len(hits),
    }
