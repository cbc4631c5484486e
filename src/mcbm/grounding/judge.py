"""The evidence for grounded names, by an image-text model."""

from torch import Tensor

from mcbm.concepts.evidence import against_random_words
from mcbm.features.place import WINDOWS
from mcbm.grounding.scorer import PhraseScorer
from mcbm.model.concept import Evidence
from mcbm.model.heads import concept_values
from mcbm.model.layer import Layer
from mcbm.store.stages import stage
from mcbm.words.vocabulary import RANDOM_WORDS, Phrase

_FEWEST_PAIRS = 10


@stage("evidence")
def judge_phrases(
    judge: PhraseScorer, layer: Layer, phrases: list[Phrase], independent: bool
) -> list[Evidence]:
    """Compare each name with random words: on squares, or on photos that show the name's region."""
    seen, windows, evidence = judge.seen, judge.windows, dict[int, Evidence]()
    loose: list[int] = []

    def compare(
        group: list[int], rows: Tensor, values: Tensor, said: Tensor, random: Tensor
    ) -> None:
        labels = seen.dataset.labels[rows]
        if len(labels) - len(labels.unique()) >= _FEWEST_PAIRS:
            checks = against_random_words(values, said.logit(0.03), random, labels, independent)
            evidence.update(zip(group, checks, strict=True))

    for probes in (group for group in layer.probes if group.place == WINDOWS):
        loose = probes.concept.tolist()
        values = (windows.squares.features @ probes.weight.T).sigmoid()
        said = windows.on_squares([phrases[k] for k in loose])
        compare(loose, windows.squares.rows, values, said, windows.random(RANDOM_WORDS, 0))
    others = [k for k in range(len(phrases)) if k not in loose]
    for place in dict.fromkeys(judge.place(phrases[k]) for k in others):
        at_place = [k for k in others if judge.place(phrases[k]) == place]
        shown = seen.visibility(judge.rows, [place])[:, 0] > 0.5
        random = judge.random(RANDOM_WORDS, 0, place)
        rows, said = judge.rows[shown], judge.chances([phrases[k] for k in at_place])[shown]
        compare(
            at_place,
            rows,
            concept_values(layer.take(at_place), seen.vectors[rows]),
            said,
            random[shown],
        )
    return [evidence.get(k, Evidence(None, None, independent, True)) for k in range(len(phrases))]
