"""The evidence for grounded names, by an image-text model."""

from mcbm.annotators.embedding.vocabulary import RANDOM_WORDS
from mcbm.concepts.evidence import against_random_words
from mcbm.grounding.looks import LookScorer
from mcbm.grounding.score import Scored
from mcbm.model.concept import Evidence
from mcbm.model.heads import concept_values
from mcbm.model.layer import Layer
from mcbm.store.stages import stage

_FEWEST_PAIRS = 10


@stage("evidence", version=1)
def judge_looks(
    judge: LookScorer, layer: Layer, names: list[Scored], independent: bool
) -> list[Evidence]:
    """Only photos that show a concept's region are compared."""
    seen, rows, found = judge.features, judge.rows, dict[int, Evidence]()
    places = [(own.candidate.phrase, own.candidate.regions or own.reads) for own in names]
    values, odds = concept_values(layer, seen.vectors[rows]), judge.anywhere(places).logit(0.03)
    homes = [own.reads[0] if len(own.reads) == 1 else None for own in names]
    for region in dict.fromkeys(homes):
        own = [k for k, home in enumerate(homes) if home == region]
        shown = seen.visibility(rows, [region])[:, 0] > 0.5
        labels = seen.dataset.labels[rows][shown]
        if len(labels) - len(labels.unique()) >= _FEWEST_PAIRS:
            scores = values[shown][:, own], odds[shown][:, own]
            random = judge.random(RANDOM_WORDS, 0, region)[shown]
            checks = against_random_words(*scores, random, labels, independent)
            found |= dict(zip(own, checks, strict=True))
    return [found.get(k, Evidence(None, None, independent, True)) for k in range(len(names))]
