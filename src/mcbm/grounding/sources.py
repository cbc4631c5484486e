"""The two ways in which an annotator proposes, scores and judges grounded names.

An image-text model scores any phrase on any photo for free. All other annotators are asked.
"""

from dataclasses import dataclass, replace
from functools import cache

from torch import Tensor

from mcbm.annotators.embedding.annotator import EmbeddingAnnotator
from mcbm.annotators.embedding.vocabulary import Phrase
from mcbm.annotators.registry import Annotators, Roles
from mcbm.concepts import learning
from mcbm.concepts.class_names import ClassNames
from mcbm.concepts.evidence import ask_judge
from mcbm.concepts.labels import Labels
from mcbm.concepts.latents import Latents, Places
from mcbm.concepts.naming import name_latents
from mcbm.config import Settings
from mcbm.features.feature_set import FeatureSet
from mcbm.grounding import score
from mcbm.grounding.judge import judge_looks
from mcbm.grounding.looks import LookScorer, part_of
from mcbm.grounding.propose import Candidate, best_names, propose_looks, region_quality
from mcbm.grounding.score import Scored, Scores
from mcbm.model.concept import Evidence
from mcbm.model.layer import Layer
from mcbm.store.stages import Stages


@dataclass(frozen=True)
class Study:
    """All that is known of a data set before its concepts have names."""

    features: FeatureSet
    region_names: list[str | None]
    latents: Latents
    annotators: Annotators
    settings: Settings
    cached: Stages

    @property
    def roles(self) -> Roles:
        return self.annotators.roles(self.settings)

    @property
    def class_names(self) -> ClassNames:
        return ClassNames(self.features.dataset.classes, self.annotators.vocabulary.texts)

    @property
    def quality(self) -> Tensor:
        return self.cached(region_quality)(self.latents, self.features.seen)

    def sources(self) -> tuple["Source", "Source", "Source | None"]:
        """Return the namer, the labeller and any judge."""

        @cache
        def scoring(annotator: EmbeddingAnnotator) -> Scoring:
            return Scoring(self, LookScorer(annotator, self.features.seen, self.region_names))

        def source(annotator: object) -> Source:
            return scoring(annotator) if isinstance(annotator, EmbeddingAnnotator) else Asking(self)

        namer, labeller, _, judge, _ = self.roles
        return source(namer), source(labeller), source(judge) if judge else None


@dataclass(frozen=True)
class Scoring:
    study: Study
    scorer: LookScorer

    def propose(self) -> tuple[list[Candidate], dict[str, int]]:
        """Return the candidates, and the questions that were given up."""
        study = self.study
        inputs = study.latents, study.quality, self.scorer, study.class_names
        return study.cached(propose_looks)(*inputs), {}

    def score(self, candidates: list[Candidate]) -> Scores:
        study, cached = self.study, self.study.cached
        if not candidates or study.settings.random_words:
            names = self.random_words([own.regions[0] for own in candidates])
            return Scores(names, Labels.of([], len(names)))
        held_out = cached(score.label_test_photos)(study.features, self.scorer, candidates)
        return Scores(cached(score.score_looks)(self.scorer, candidates), held_out)

    def beside_decoys(self, name: Scored) -> Tensor | None:
        return self.scorer.beside_decoys(name.candidate.phrase)

    def random_words(self, regions: list[int | None]) -> list[Scored]:
        learn = self.study.cached(score.score_random_words)
        return learn(self.scorer, regions, self.study.settings.seed) if regions else []

    def judge(self, layer: Layer, names: list[Scored]) -> list[Evidence]:
        study = self.study
        return study.cached(judge_looks)(self.scorer, layer, names, study.roles.independent)


@dataclass(frozen=True)
class Asking:
    study: Study

    def propose(self) -> tuple[list[Candidate], dict[str, int]]:
        """Each latent is shown in the region that predicts it best."""
        study, roles, places = self.study, self.study.roles, self._places()
        assert study.features.regions is not None
        shown = Places(study.features.regions, study.region_names, places)
        named = study.cached(name_latents)(
            replace(study.latents, places=shown), roles.namer, roles.checker, study.class_names
        )
        candidates = []
        for name, latents in named.groups.items():
            phrase = self._phrase(name)
            regions = self._regions(phrase, [places[j] for j in latents])
            candidates.append(Candidate(phrase, regions, latents, latents))
        return candidates, named.unanswered

    def score(self, candidates: list[Candidate]) -> Scores:
        """A table's names take the place of the candidates, and lie where their labels say."""
        study, labeller, places = self.study, self.study.roles.labeller, self._places()
        groups = {own.phrase.text: own.leads for own in best_names(candidates)}
        groups = learning.concepts_to_label(groups, labeller, study.class_names, study.settings)
        if not groups:
            return Scores([], Labels.of([], 0))
        answered = learning.ask_labeller(
            study.features, study.latents, groups, study.annotators, study.settings, study.cached
        )
        asked, listed = [], labeller.concepts is not None
        for name, latents in groups.items():
            phrase = self._phrase(name)
            regions = [] if listed else self._regions(phrase, [places[latents[0]]])
            asked.append(
                Candidate(phrase, regions, latents, given=listed or study.settings.random_words)
            )
        usable = answered.learnable.nonzero()[:, 0].tolist()
        names = study.cached(score.score_answers)(
            study.features.seen, [asked[k] for k in usable], answered.train.take(usable)
        )
        return Scores(names, answered.test.take(usable), answered.unanswered, answered.learned)

    def beside_decoys(self, name: Scored) -> Tensor | None:
        """Labels for decoys would have to be paid for."""
        return None

    def random_words(self, regions: list[int | None]) -> list[Scored]:
        return []

    def judge(self, layer: Layer, names: list[Scored]) -> list[Evidence]:
        study, texts = self.study, [own.candidate.phrase.text for own in names]
        roles = study.roles
        return study.cached(ask_judge)(
            study.features.seen, layer, texts, roles.judge, roles.independent
        )

    def _places(self) -> list[int]:
        return self.study.quality[:-1].argmax(0).tolist()

    def _phrase(self, name: str) -> Phrase:
        (phrase,) = self.study.annotators.vocabulary.lookup([name])
        return phrase if phrase.text == name else Phrase(name)

    def _regions(self, phrase: Phrase, places: list[int]) -> list[int | None]:
        """A name lies in the part that it names, or else where its latents do."""
        part = part_of(phrase, self.study.region_names)
        return [*dict.fromkeys(places)] if part is None else [part]


Source = Scoring | Asking
