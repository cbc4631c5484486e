"""Which of the learned names stay: one for each look, and only where the black box looks."""

from dataclasses import replace

import torch
from torch import Tensor

from mcbm.features.feature_set import FeatureSet
from mcbm.features.place import WINDOWS, Place
from mcbm.grounding.patterns import learning_rows
from mcbm.grounding.score import PRESENT, Scored
from mcbm.grounding.survey import Survey
from mcbm.grounding.twins import distinct, lies_within
from mcbm.model.heads import concept_values
from mcbm.model.layer import Layer
from mcbm.model.presence import centred_on_presence
from mcbm.store.stages import stage

_MATTERS = 0.55  # of what an average place of the photo does
_MORE_USUAL = 0.2  # in mean chance, between the classes that have a name most and least
_SAYS_MORE = 2.0  # the favour for "brown fur" over "fur", in costs


@stage("sifted", version=3)
def sift_names(
    seen: FeatureSet, words: Layer, names: list[Scored], gated: Place
) -> tuple[list[int], Layer | None]:
    """Return the numbers of the names that stay, and their layer. Those of a person all do."""
    if any(name.candidate.given for name in names):
        return list(range(len(names))), words
    survey = Survey.of(seen, words, gated)
    matter = (survey.matters > _MATTERS) | (gated.gate is None)
    ranked = sorted(matter.nonzero()[:, 0].tolist(), key=lambda k: _rank(names[k], survey))
    if not ranked:
        return [], None
    features = seen.vectors[learning_rows(seen)]
    values = concept_values(centred_on_presence(words.take(ranked), features), features)
    stay = sorted(ranked[k] for k in distinct(values, survey.take(ranked)))
    words = without_commonplaces(words.take(stay), [names[k] for k in stay], seen.dataset.labels)
    return stay, replace(
        words, costs=one_name_a_spot(words, [names[k] for k in stay], survey.take(stay))
    )


def _rank(name: Scored, survey: Survey) -> tuple[float, float]:
    """The better name is that of the smaller region, and then the one that is seen more clearly."""
    regions = [place.region for place in name.reads if place.region is not None]
    clarity = name.chances[name.chances > PRESENT].mean().nan_to_num()
    return float(survey.areas[regions].sum()), -float(clarity)


def without_commonplaces(words: Layer, names: list[Scored], labels: Tensor) -> Layer:
    """Let no class cite a name that is about as usual in all of them. It would only fit noise."""
    assert words.costs is not None
    costs = words.costs.clone()
    for cost, name in zip(costs, names, strict=True):
        classes = labels[name.rows].unique(return_inverse=True)[1]
        rates = torch.bincount(classes, name.chances) / torch.bincount(classes)
        if name.everywhere and rates.max() - rates.min() < _MORE_USUAL:
            cost.fill_(torch.inf)
    return replace(words, costs=costs)


def one_name_a_spot(words: Layer, names: list[Scored], survey: Survey) -> Tensor:
    """Return the costs. Of a name that lies within another, a class cites the truer one only.

    "Fur" may be true of dogs, and on sheep be the very spot that "wool" is.
    """
    assert words.costs is not None
    costs, loose = words.costs.clone(), [k for k, n in enumerate(names) if n.reads == [WINDOWS]]
    favour = torch.tensor([_SAYS_MORE if n.candidate.phrase.colour else 1 for n in names])
    price = words.costs[:, 0] / favour[:, None]
    for inner, outer in lies_within(survey.take(loose)):
        j, k = loose[inner], loose[outer]
        costs[j, 0, price[j] > price[k]] = costs[k, 0, price[k] > price[j]] = torch.inf
    return costs
