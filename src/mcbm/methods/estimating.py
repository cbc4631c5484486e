"""The dry run: a method's own steps, up to the first that would ask a language model."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch

from mcbm.annotators.registry import Annotators, Roles
from mcbm.annotators.roles import Cost, Labeller, Question
from mcbm.backbones.black_box import BlackBox
from mcbm.concepts import adaptive, evidence, learning
from mcbm.concepts.concept_set import ConceptSet
from mcbm.concepts.latents import Groups, Units
from mcbm.concepts.naming import name_latents
from mcbm.config import QuestionSettings, Settings
from mcbm.features.feature_set import FeatureSet
from mcbm.grounding.propose import ask_names
from mcbm.grounding.regions import name_regions, region_examples
from mcbm.store.stages import Stages

UNNAMED = "a name of about this length"
_JUDGED_PHOTOS = 25


@dataclass
class _Unasked(Exception):
    """Ends a dry run at a paid step."""

    cost: Cost
    """That of this step, unless it is the judge's."""
    concepts: int
    unnamed: Units | None = None
    """The latents, while they have no names. Each then counts as a concept."""


class _DryRun(Stages):
    def __init__(self, real: Stages) -> None:
        self.folder, self.given = real.folder, real.given
        self.passed_over = Cost()
        """What the regions' names cost. It goes on without them."""

    def __call__(self, function: Any) -> Any:
        run = super().__call__(function)

        def call(*args: Any) -> Any:
            if function is name_regions and args[2] and self.stored(function, *args) is None:
                self.passed_over = args[2].region_naming_cost(region_examples(*args[:2]))
                args = (*args[:2], None) if self.passed_over.calls else args
            if unasked := self._unasked(function, args):
                raise unasked
            return run(*args)

        return call

    def _unasked(self, function: Any, args: Any) -> _Unasked | None:
        if function is learning.annotate and args[2].side:  # Even if stored, it may have gaps.
            return _Unasked(_labelling_cost(*args[:4]), len(args[1]))
        asking = (
            name_latents,
            ask_names,
            evidence.ask_judge,
            evidence.ask_judge_across_classes,
        )
        if function not in asking or self.stored(function, *args) is not None:
            return None
        if function in (name_latents, ask_names):
            latents, namer = args[:2]
            return _Unasked(Cost(), latents.codes.units, latents) if namer.generative else None
        names, judge = args[-3:-1]
        return _Unasked(Cost(), len(names)) if judge.side else None


def dry_run(
    learn: Callable[..., tuple[FeatureSet, ConceptSet]],
    features: FeatureSet,
    black_box: BlackBox,
    annotators: Annotators,
    settings: Settings,
    cached: Stages,
) -> tuple[int, Cost]:
    """Return the concepts and the cost."""
    roles, dry = annotators.roles(settings), _DryRun(cached)
    try:
        concept_set = learn(features, black_box, annotators, settings, dry, None)[1]
        return len(concept_set.concepts), dry.passed_over
    except _Unasked as unasked:
        count, cost, latents = unasked.concepts, unasked.cost + dry.passed_over, unasked.unnamed
    if latents:
        cost += roles.namer.naming_cost(latents.examples)
        if roles.labeller.side:
            groups = {f"{UNNAMED} {j}": [j] for j in range(count)}
            asked, asking = learning.as_asked(groups, annotators, settings)
            everywhere = replace(latents, features=features.with_regions(latents.features.regions))
            cost += _labelling_cost(everywhere, asked, roles.labeller, asking)
    return count, cost + _judging_cost(count, roles, features.seen)


def _labelling_cost(
    latents: Units, groups: Groups, labeller: Labeller, asking: QuestionSettings
) -> Cost:
    train, test = learning.plan_questions(latents, groups, labeller, asking)
    if asking.adaptive:  # Which photos is not known yet, only how many at most.
        most, test = adaptive.allot(train, test, (labeller.side or 1) ** 2)
        train = [replace(q, rows=torch.arange(len(latents.features.train))[:most]) for q in train]
    return labeller.labelling_cost([*train, *test])


def _judging_cost(concepts: int, roles: Roles, seen: FeatureSet) -> Cost:
    rows = seen.dataset.labels.argsort()[:_JUDGED_PHOTOS]
    questions = [Question(f"{UNNAMED} {k}", rows, rows[:0]) for k in range(concepts)]
    return roles.judge.labelling_cost(questions) if roles.judge else Cost()
