"""Which photos a per-call annotator is asked about (paper, "Dataset Annotation")."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from mcbm import maths
from mcbm.annotators.respondent import Question
from mcbm.concepts.examples import Neighbours, shuffled, without
from mcbm.config import QuestionSettings
from mcbm.data.sampling import stratified
from mcbm.discovery.codes import Codes
from mcbm.features.feature_set import FeatureSet

_PERCENTILE = 0.95
_NEAR_POOL = 4  # near misses are stratified among this many times as many as are needed


def choose_active(
    active: Tensor, labels: Tensor, cap: int, batch: int, random: torch.Generator
) -> Tensor:
    """Choose from a concept's active rows, which come strongest first."""
    strongest = active[: int((1 - _PERCENTILE) * len(active))]
    if len(strongest) >= cap:
        return stratified(shuffled(strongest, random), labels, cap)
    if batch <= len(active) < cap:
        return active[: len(active) // batch * batch]
    return active[:cap]


def choose_inactive(ranked: Tensor, labels: Tensor, count: int, random: torch.Generator) -> Tensor:
    """Choose half near misses and half at random from rows that come most alike first."""
    near = stratified(ranked[: _NEAR_POOL * (count // 2)], labels, count // 2)
    drawn = stratified(shuffled(without(ranked, near), random), labels, count - len(near))
    return torch.cat([near, drawn])


def deal(active: Tensor, inactive: Tensor, batch: int, random: torch.Generator) -> Tensor:
    """Order the rows so that every batch is an even mix, in no telling order."""
    rows = torch.cat([shuffled(active, random), shuffled(inactive, random)])
    places = torch.cat([(torch.arange(len(s)) + 0.5) / max(len(s), 1) for s in (active, inactive)])
    batches = rows[places.argsort(stable=True)].split(batch)
    return torch.cat([shuffled(part, random) for part in batches])


def plan_questions(
    names: Sequence[str],
    units: Codes,
    features: FeatureSet,
    settings: QuestionSettings,
    seed: int,
) -> tuple[list[Question], list[Question]]:
    """Return one question per concept about training photos, and one about test photos."""
    dataset, batch = features.dataset, settings.grid**2
    tested = math.ceil(settings.samples * settings.test_share)
    references = [
        units.active(k, dataset.train)[0][: settings.references] for k in range(len(names))
    ]
    plans = []
    for split, cap in ((dataset.train, max(1, settings.samples - tested)), (dataset.test, tested)):
        random = maths.generator(seed)
        actives = [units.active(k, split)[0] for k in range(len(names))]
        chosen = [choose_active(active, dataset.labels, cap, batch, random) for active in actives]
        questions = []
        for k, ranked in enumerate(Neighbours(features, split, seed).outside(chosen, actives)):
            if len(ranked) < len(chosen[k]):  # It fires nearly everywhere: contrast its weakest.
                half = (len(actives[k]) + len(ranked)) // 2
                chosen[k] = chosen[k][:half]
                ranked = torch.cat([ranked, actives[k][half:].flip(0)])
            inactive = choose_inactive(ranked, dataset.labels, len(chosen[k]), random)
            rows = deal(chosen[k], inactive, batch, random)
            questions.append(Question(names[k], rows, references[k]))
        plans.append(questions)
    return plans[0], plans[1]
