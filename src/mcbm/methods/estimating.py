"""The dry run: a method's own steps, up to the first that would ask a language model."""

from collections.abc import Callable

from mcbm.annotators.labelling import most_asked
from mcbm.annotators.respondent import Cost, Question, Unasked
from mcbm.concepts.concept_set import ConceptSet
from mcbm.concepts.names import Candidate
from mcbm.features.feature_set import FeatureSet
from mcbm.methods.study import Study
from mcbm.words.vocabulary import Phrase

UNNAMED = "a name of about this length"
_JUDGED_PHOTOS = 25


def dry_run(
    learn: Callable[[Study], tuple[FeatureSet, ConceptSet]], study: Study
) -> tuple[int, Cost]:
    """Return the concepts and the cost. Before they have names, each look counts as a concept."""
    try:
        return len(learn(study)[1].concepts), sum(study.skipped, Cost())
    except Unasked as unasked:
        stop, (_, labeller, judge, _) = unasked, study.roles
    cost, names = sum(study.skipped, stop.cost), [f"{UNNAMED} {k}" for k in range(stop.concepts)]
    if task := stop.unnamed:
        candidates = [Candidate(Phrase(name), [], [k]) for k, name in enumerate(names)]
        cost += labeller.cost(most_asked(task, candidates, labeller))
    if judge and not stop.judging:
        rows = study.features.seen.dataset.labels.argsort()[:_JUDGED_PHOTOS]
        cost += judge.cost([Question(name, rows, rows[:0]) for name in names])
    return stop.concepts, cost
