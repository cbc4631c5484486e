"""Which of the learned names stay: one for each look, and only where the black box looks."""

from dataclasses import replace

import torch

from mcbm.concepts.names import Scored
from mcbm.features.feature_set import FeatureSet
from mcbm.features.place import WINDOWS
from mcbm.grounding.patterns import learning_rows
from mcbm.grounding.survey import Survey
from mcbm.grounding.twins import distinct, lies_within
from mcbm.model.heads import concept_values
from mcbm.model.layer import Layer
from mcbm.model.presence import centred_on_presence
from mcbm.recipe import RECIPE


def sift(seen: FeatureSet, words: Layer, names: list[Scored], survey: Survey) -> list[int]:
    """Return the numbers of the names that stay."""
    matter = (survey.matters > RECIPE.naming.matters).nonzero()[:, 0].tolist()
    if not (ranked := sorted(matter, key=lambda k: _rank(names[k], survey))):
        return []
    features = seen.vectors[learning_rows(seen)]
    values = concept_values(centred_on_presence(words.take(ranked), features), features)
    return sorted(ranked[k] for k in distinct(values, survey.take(ranked)))


def _rank(name: Scored, survey: Survey) -> tuple[float, float]:
    """The better name is that of the smaller region, and then the one that is seen more clearly."""
    regions = [place.region for place in name.reads if place.region is not None]
    clarity = name.chances[name.chances > RECIPE.scoring.present].mean().nan_to_num()
    return float(survey.areas[regions].sum()), -float(clarity)


def one_name_a_spot(words: Layer, names: list[Scored], survey: Survey) -> Layer:
    """Of two names of which one lies within the other, let each class cite only the truer.

    "Fur" may be true of dogs, and on sheep be the very spot that "wool" is.
    """
    assert words.costs is not None
    costs, loose = words.costs.clone(), [k for k, n in enumerate(names) if n.reads == [WINDOWS]]
    favour = torch.tensor(
        [RECIPE.twins.says_more if n.candidate.phrase.colour else 1 for n in names]
    )
    price = words.costs[:, 0] / favour[:, None]
    for inner, outer in lies_within(survey.take(loose)):
        j, k = loose[inner], loose[outer]
        costs[j, 0, price[j] > price[k]] = costs[k, 0, price[k] > price[j]] = torch.inf
    return replace(words, costs=costs)
