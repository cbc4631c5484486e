"""The local annotator: an image-text model, which scores any phrase on any photo for free."""

from collections.abc import Callable, Sequence

from torch import Tensor

from mcbm.annotators import matching
from mcbm.annotators.annotator import Annotator
from mcbm.annotators.respondent import Proposal, Question
from mcbm.annotators.task import Task
from mcbm.concepts.evidence import score_names
from mcbm.concepts.examples import Examples
from mcbm.concepts.graded import Graded, scored_photos
from mcbm.concepts.labels import Labels
from mcbm.concepts.names import Candidate, Proposed, Scores
from mcbm.features.place import Place
from mcbm.grounding import score
from mcbm.grounding.admit import admit_phrases
from mcbm.grounding.judge import judge_phrases
from mcbm.grounding.propose import propose_phrases
from mcbm.grounding.regions import RegionExamples
from mcbm.grounding.scorer import PhraseScorer
from mcbm.model.concept import Evidence
from mcbm.model.layer import Layer
from mcbm.recipe import RECIPE
from mcbm.store.records import key
from mcbm.words.embedder import Embedder
from mcbm.words.subjects import vocabulary_fits


class SiglipAnnotator(Annotator):
    embedder: Embedder

    def __init__(self, embedder: Embedder) -> None:
        self.embedder, self._scorers = embedder, dict[str, PhraseScorer]()

    def propose(self, task: Task) -> Proposed:
        if not task.grounded:
            return super().propose(task)
        scorer, vocabulary = self._scorer(task), task.vocabulary
        candidates = task.cached(propose_phrases)(
            task.looks, task.quality, scorer, task.class_names
        )
        # Words that belong to no field, such as shapes, do not make a vocabulary fit.
        fits = not any(phrase.field for phrase in vocabulary.grounded) or scorer.sees_a_field
        return Proposed(candidates, {}, fits, vocabulary.texts)

    def score(self, task: Task, candidates: list[Candidate]) -> Scores:
        if not task.grounded:
            return self._score_photos(task, candidates)
        scorer, cached = self._scorer(task), task.cached
        possible = set(
            scorer.possible([c.phrase for c in candidates if not c.given], task.class_names)
        )
        if not (candidates := [c for c in candidates if c.given or c.phrase in possible]):
            return Scores([], Labels.of([], 0))
        if task.settings.random_words:
            places = [c.places[0] if c.given else scorer.place(c.phrase) for c in candidates]
            whole_or_region = [Place.of(place.region) for place in places]
            names = cached(score.score_random_words)(scorer, whole_or_region, task.settings.seed)
            return Scores.admitted(names, [False] * len(names), Labels.of([], len(names)))
        names = cached(score.score_phrases)(scorer, candidates)
        held_out = cached(score.label_test_photos)(task.features, scorer, candidates)
        return Scores.admitted(names, cached(admit_phrases)(scorer, names), held_out)

    def _score_photos(self, task: Task, candidates: list[Candidate]) -> Scores:
        embedder, settings = self.embedder, task.settings
        if settings.random_words:  # They go without latents, as the paper's go without references.
            graded = Graded(embedder, embedder.random_scorer(len(candidates), settings.seed))
            candidates = task.with_random_words(candidates)
        else:
            scorer = embedder.scorer([candidate.name for candidate in candidates])
            lean = RECIPE.paper.lean if settings.lean is None else settings.lean
            graded = Graded(embedder, scorer, lean, (task.looks, [c.latents for c in candidates]))
        held_out = Labels.of_test_photos(graded.scorer, embedder.clip, task.features.dataset)
        return Scores(candidates, held_out, whole=scored_photos(graded), scorer=graded.scorer)

    def judge(self, task: Task, layer: Layer, named: list[Candidate]) -> Sequence[Evidence | None]:
        if task.grounded:
            phrases = [candidate.phrase for candidate in named]
            return task.cached(judge_phrases)(self._scorer(task), layer, phrases, task.independent)
        names, judge = [candidate.name for candidate in named], task.cached(score_names)
        return judge(task.looks.features, layer, names, self.embedder, task.independent)

    def _scorer(self, task: Task) -> PhraseScorer:
        """Return the same one for the same photos, since it keeps what it has computed."""
        scorer = PhraseScorer(self.embedder, task.looks.features, task.region_names)
        return self._scorers.setdefault(key(scorer), scorer)

    @property
    def cache_key(self) -> object:
        return self.embedder.cache_key

    def suggest(
        self, looks: Sequence[Examples], forbidden: Callable[[str], bool]
    ) -> list[list[Proposal]]:
        return matching.suggest(self.embedder, looks, forbidden)

    def answer(self, questions: Sequence[Question]) -> list[Tensor]:
        return matching.answer(self.embedder, questions)

    def name_regions(self, shown: RegionExamples) -> dict[str, list[int]]:
        return matching.name_regions(self.embedder, shown)

    def has_words_for(self, rows: Tensor, classes: Tensor) -> bool:
        clip, photos = self.embedder.clip, self.embedder.photos.take(rows.tolist())
        return vocabulary_fits(clip, clip.photos(photos), classes, self.embedder.vocabulary)
