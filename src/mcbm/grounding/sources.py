"""The two ways in which an annotator proposes, scores and judges grounded names.

An image-text model scores any phrase on any photo for free. All other annotators are asked.
"""

from dataclasses import dataclass
from functools import cache
from itertools import chain

from torch import Tensor

from mcbm.annotators.embedding.annotator import EmbeddingAnnotator
from mcbm.annotators.embedding.vocabulary import Phrase
from mcbm.annotators.registry import Annotators, Roles
from mcbm.concepts import learning
from mcbm.concepts.class_names import ClassNames
from mcbm.concepts.evidence import ask_judge
from mcbm.concepts.labels import Labels
from mcbm.concepts.latents import Units
from mcbm.config import Settings
from mcbm.features.feature_set import FeatureSet
from mcbm.features.place import Place
from mcbm.grounding import admit, score
from mcbm.grounding.judge import judge_phrases
from mcbm.grounding.looks import part_of
from mcbm.grounding.propose import Candidate, ask_names, best_names, place_quality, propose_phrases
from mcbm.grounding.score import Scored, Scores
from mcbm.grounding.scorer import PhraseScorer
from mcbm.model.concept import Evidence
from mcbm.model.layer import Layer
from mcbm.store.stages import Stages


@dataclass(frozen=True)
class Study:
    """All that is known of a data set before its concepts have names."""

    features: FeatureSet
    region_names: list[str | None]
    latents: Units
    annotators: Annotators
    settings: Settings
    cached: Stages

    @property
    def roles(self) -> Roles:
        return self.annotators.roles(self.settings)

    @property
    def class_names(self) -> ClassNames:
        visual = (phrase.text for phrase in self.annotators.vocabulary.grounded)
        return ClassNames(self.features.dataset.classes, visual)

    @property
    def quality(self) -> Tensor:
        return self.cached(place_quality)(self.latents)

    def sources(self) -> tuple["Source", "Source", "Source | None"]:
        """Return the namer, the labeller and any judge."""

        @cache
        def scoring(annotator: EmbeddingAnnotator) -> Scoring:
            return Scoring(self, PhraseScorer(annotator, self.features.seen, self.region_names))

        def source(annotator: object) -> Source:
            return scoring(annotator) if isinstance(annotator, EmbeddingAnnotator) else Asking(self)

        namer, labeller, _, judge, _ = self.roles
        return source(namer), source(labeller), source(judge) if judge else None


@dataclass(frozen=True)
class Scoring:
    study: Study
    scorer: PhraseScorer

    def propose(self) -> tuple[list[Candidate], dict[str, int]]:
        """Return the candidates, and the questions that were given up."""
        study = self.study
        inputs = study.latents, study.quality, self.scorer, study.class_names
        return study.cached(propose_phrases)(*inputs), {}

    def knows_the_field(self) -> bool:
        """Words that belong to no field, such as shapes, do not make a vocabulary fit."""
        phrases = self.study.annotators.vocabulary.grounded
        return not any(phrase.field for phrase in phrases) or self.scorer.sees_a_field

    def score(self, candidates: list[Candidate]) -> Scores:
        study, cached = self.study, self.study.cached
        possible = set(
            self.scorer.possible([candidate.phrase for candidate in candidates], study.class_names)
        )
        candidates = [candidate for candidate in candidates if candidate.phrase in possible]
        if not candidates or study.settings.random_words:
            places = (self.scorer.place(candidate.phrase) for candidate in candidates)
            names = self.random_words([Place.of(place.region) for place in places])
            return Scores(names, Labels.of([], len(names)))
        held_out = cached(score.label_test_photos)(study.features, self.scorer, candidates)
        return Scores(cached(score.score_phrases)(self.scorer, candidates), held_out)

    def admit(self, names: list[Scored]) -> list[bool]:
        return self.study.cached(admit.admit_phrases)(self.scorer, names)

    def random_words(self, places: list[Place]) -> list[Scored]:
        learn = self.study.cached(score.score_random_words)
        return learn(self.scorer, places, self.study.settings.seed) if places else []

    def judge(self, layer: Layer, names: list[Scored]) -> list[Evidence]:
        study = self.study
        return study.cached(judge_phrases)(self.scorer, layer, names, study.roles.independent)


@dataclass(frozen=True)
class Asking:
    study: Study

    def propose(self) -> tuple[list[Candidate], dict[str, int]]:
        """Ask the namer for names, showing it each pattern's patches."""
        study, places = self.study, self._places()
        named = study.cached(ask_names)(study.latents, study.roles.namer, study.class_names)
        candidates = []
        for name in dict.fromkeys(chain(*named.names)):
            proposers = [j for j, region_name in enumerate(named.names) if name in region_name]
            leads = [j for j in proposers if named.names[j][0] == name]
            phrase = study.annotators.vocabulary.phrase_for(name)
            regions = self._regions(phrase, [places[j] for j in proposers])
            candidates.append(Candidate(phrase, regions, proposers, leads))
        return candidates, named.unanswered

    def knows_the_field(self) -> bool:
        return True

    def score(self, candidates: list[Candidate]) -> Scores:
        """Get each name's labels. A table's columns replace the candidates."""
        study, labeller, places = self.study, self.study.roles.labeller, self._places()
        groups = {candidate.phrase.text: candidate.leads for candidate in best_names(candidates)}
        groups = learning.concepts_to_label(groups, labeller, study.class_names, study.settings)
        if not groups:
            return Scores([], Labels.of([], 0))
        answered = learning.ask_labeller(
            study.features, study.latents, groups, study.annotators, study.settings, study.cached
        )
        asked, listed = [], labeller.concepts is not None
        for name, latents in groups.items():
            phrase = study.annotators.vocabulary.phrase_for(name)
            regions = [] if listed else self._regions(phrase, [places[latents[0]]])
            asked.append(
                Candidate(phrase, regions, latents, given=listed or study.settings.random_words)
            )
        usable = answered.learnable.nonzero()[:, 0].tolist()
        names = study.cached(score.score_answers)(
            study.features.seen, [asked[k] for k in usable], answered.train.take(usable)
        )
        return Scores(names, answered.test.take(usable), answered.unanswered, answered.learned)

    def admit(self, names: list[Scored]) -> list[bool]:
        """Labels for decoys would have to be paid for."""
        return self.study.cached(admit.learnable)(self.study.features.seen, names)

    def random_words(self, places: list[Place]) -> list[Scored]:
        return []

    def judge(self, layer: Layer, names: list[Scored]) -> list[Evidence]:
        study, texts = self.study, [scored.candidate.phrase.text for scored in names]
        roles = study.roles
        return study.cached(ask_judge)(
            study.features.seen, layer, texts, roles.judge, roles.independent
        )

    def _places(self) -> list[Place]:
        """Return the region that predicts each latent best."""
        return list(map(Place.of, self.study.quality[1:].argmax(0).tolist()))

    def _regions(self, phrase: Phrase, places: list[Place]) -> list[Place]:
        """Return the regions that a name may read: the part that it names, or else its latents'."""
        part = part_of(phrase, self.study.region_names)
        return [*dict.fromkeys(places)] if part is None else [Place.of(part)]


Source = Scoring | Asking
