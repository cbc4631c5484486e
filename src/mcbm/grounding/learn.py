"""A detector for each name."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import chain

import torch

from mcbm import progress
from mcbm.concepts.detectors import Labelled, learn_detectors
from mcbm.concepts.names import Scored
from mcbm.features.feature_set import FeatureSet
from mcbm.features.place import Place
from mcbm.grounding.colours import part_of
from mcbm.grounding.costs import costs_of, word_costs
from mcbm.grounding.score import alike
from mcbm.grounding.sifting import one_name_a_spot, sift
from mcbm.grounding.survey import Survey
from mcbm.model.concept import Concept
from mcbm.model.layer import WORD_SOFTNESS, Layer
from mcbm.recipe import RECIPE
from mcbm.store.stages import stage


@stage("layer")
def learn_names(seen: FeatureSet, names: list[Scored]) -> Layer:
    """Return a detector for each name, with what the head pays to cite it."""
    progress.say("Fitting a concept layer.")
    groups, parts = alike(names), []
    for group in ([names[k] for k in members] for members in groups):
        first, y = group[0], torch.stack([name.chances for name in group], dim=1)
        by_window = [name.in_windows for name in group if name.in_windows is not None]
        labels = torch.stack(by_window, dim=2) if by_window else y
        known = (y > RECIPE.scoring.present).float()
        labelled = Labelled(
            first.reads, labels.__getitem__, first.ridge, first.rows, known.__getitem__
        )
        part = learn_detectors(seen, labelled)
        if first.everywhere:
            costs = word_costs(y, seen, first.rows, telling=not first.candidate.given)
        else:
            costs = costs_of(part, seen)
        for cost, name in zip(costs, group, strict=True):
            if name.classes is not None:
                cost[0, ~name.classes] = torch.inf
        parts.append(replace(part, costs=costs))
    order = torch.tensor([*chain(*groups)]).argsort()
    return Layer.joined(parts).take(order).standardised(seen.learned).with_softness(WORD_SOFTNESS)


@stage("words")
def learn_words(
    seen: FeatureSet, names: list[Scored], gated: Place, stay: list[int] | None = None
) -> tuple[list[int], Layer | None]:
    """Learn the names, and return those that `stay` and their layer. A person's names all do."""
    words = learn_names(seen, names) if names else None
    if words is None or any(name.candidate.given for name in names):
        return list(range(len(names))), words
    survey = Survey.of(seen, words, gated)
    if not (stay := sift(seen, words, names, survey) if stay is None else stay):
        return [], None
    return stay, one_name_a_spot(words.take(stay), [names[k] for k in stay], survey.take(stay))


def named_concept(scored: Scored, region_names: Sequence[str | None]) -> Concept:
    phrase, (place, *others) = scored.candidate.phrase, scored.reads
    concept = Concept(phrase.text, scored.candidate.latents, admitted=scored.admitted)
    if (region := place.region) is None or others:
        return concept
    follows = part_of(phrase, region_names) == region and not scored.candidate.given
    return replace(concept, region=region, look=phrase.word if follows else None)
