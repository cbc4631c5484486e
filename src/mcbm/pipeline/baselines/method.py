"""What the baselines' stages share: the concept set and the image-text model."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from torch import Tensor

from mcbm.annotators.chat import ChatAnnotator
from mcbm.annotators.embedding import EmbeddingAnnotator
from mcbm.annotators.table import TableAnnotator
from mcbm.baselines import concept_sets
from mcbm.bottleneck.layer import calibrated
from mcbm.bottleneck.parts import Concept
from mcbm.concepts.draft import Draft
from mcbm.concepts.labels import Labels, ternary_targets
from mcbm.errors import McbmError
from mcbm.pipeline.workspace import View, Workspace


@dataclass
class Method:
    work: Workspace

    def __post_init__(self) -> None:
        self.settings, self.dataset = self.work.settings, self.work.dataset
        self.annotators = self.work.shared.annotators

    def drafts(self) -> Iterator[Draft]:
        """Yield a draft for each setting that is worth trying."""
        raise NotImplementedError

    @cached_property
    def view(self) -> View:
        return self.work.view

    @cached_property
    def clip(self) -> EmbeddingAnnotator:
        return self.annotators.embedding(self.settings.annotator)

    @cached_property
    def writer(self) -> ChatAnnotator | None:
        """The language model that writes the concept set, if one does."""
        source = self.settings.baseline.concepts_from or ""
        writer = self.annotators(source) if source.startswith(("openai:", "hf:")) else None
        return writer if isinstance(writer, ChatAnnotator) else None

    @cached_property
    def given_lists(self) -> concept_sets.ClassLists | None:
        source, classes = self.settings.baseline.concepts_from, self.dataset.classes
        if self.writer:
            return concept_sets.generate(self.writer.asker, classes, self.settings.domain)
        return concept_sets.read_file(Path(source), classes) if source else None

    def concept_set(self) -> list[str]:
        labeller = self.annotators(self.settings.annotator)
        own = labeller.concepts if isinstance(labeller, TableAnnotator) else None
        default = own or [phrase.text for phrase in self.annotators.vocabulary.phrases]
        names = concept_sets.pooled([default] if self.given_lists is None else self.given_lists)
        if not (names := [name for name in names if not self.work.class_names(name)]):
            raise McbmError("The concept set is empty, or holds only class names. Give another.")
        return names

    def scored_draft(
        self, names: list[str], words: list[str], weight: Tensor, bias: Tensor, rectify: bool
    ) -> Draft:
        """Finish a layer whose concepts the image-text model can label, by their `words`."""
        scorer = self.clip.scorer(words)
        labels = ternary_targets(scorer, self.clip.embeddings)
        layer = calibrated(weight, bias, self.view.train, labels, rectify)
        concepts = [Concept(name, column=k) for k, name in enumerate(names)]
        held_out = Labels.sampled(labels, self.dataset.test)
        return Draft(concepts, layer, f"siglip:{self.clip.clip.model}", held_out, scorer)
