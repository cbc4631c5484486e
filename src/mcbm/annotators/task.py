"""All that an annotator is told of a fit."""

from dataclasses import dataclass, replace
from functools import cached_property

from torch import Tensor

from mcbm.concepts.class_names import ClassNames
from mcbm.concepts.latents import Looks
from mcbm.concepts.names import Candidate
from mcbm.config import Settings
from mcbm.features.feature_set import FeatureSet
from mcbm.features.place import Place
from mcbm.grounding.colours import part_of
from mcbm.grounding.propose import place_quality
from mcbm.store.stages import Stages
from mcbm.words.embedder import Embedder
from mcbm.words.vocabulary import Phrase, Vocabulary, random_words


@dataclass(frozen=True)
class Task:
    features: FeatureSet
    """With the test photos, which the looks have not."""
    looks: Looks
    region_names: list[str | None]
    vocabulary: Vocabulary
    settings: Settings
    cached: Stages
    checker: Embedder | None
    """Tries names out for free, if the labeller or the namer can."""
    independent: bool
    """Whether the judge is another model than the namer and the labeller."""
    dry: bool
    own_names: bool = False
    """Whether the names are people's own. Those are refused only if they are a class's."""

    @property
    def grounded(self) -> bool:
        return self.features.regions is not None

    @cached_property
    def class_names(self) -> ClassNames:
        phrases = self.vocabulary.grounded if self.grounded else self.vocabulary.phrases
        return ClassNames(self.features.dataset.classes, (p.text for p in phrases), self.own_names)

    @cached_property
    def quality(self) -> Tensor:
        return self.cached(place_quality)(self.looks)

    def candidate(self, name: str, latents: list[int]) -> Candidate:
        """Make a candidate. If grounded, it reads the region it names, or those of its latents."""
        phrase, regions = self.vocabulary.phrase_for(name), list[int]()
        if self.grounded:
            part = part_of(phrase, self.region_names)
            regions = self.quality[1:, latents].argmax(0).tolist() if part is None else [part]
        return Candidate(phrase, list(map(Place.of, dict.fromkeys(regions))), latents, latents)

    def with_random_words(self, candidates: list[Candidate]) -> list[Candidate]:
        words = zip(candidates, random_words(len(candidates), self.settings.seed), strict=True)
        return [replace(candidate, phrase=Phrase(word), given=True) for candidate, word in words]
