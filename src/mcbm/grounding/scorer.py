"""All that an image-text model says of phrases: which are possible here, and where each is true."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from mcbm.concepts.class_names import ClassNames
from mcbm.data.sampling import glimpse
from mcbm.features.feature_set import FeatureSet
from mcbm.features.place import WINDOWS, Place
from mcbm.grounding.colours import RegionScorer, scored_rows
from mcbm.grounding.windows import WindowScorer
from mcbm.words.embedder import Embedder
from mcbm.words.subjects import fields_of_classes, often, synonyms
from mcbm.words.vocabulary import Phrase, family, general

_GREY = 8  # of 255: the most by which a grey pixel's channels differ
_GREY_PHOTOS = 32


@dataclass(frozen=True)
class PhraseScorer:
    """The colour of a named region is scored there, and any other phrase in windows."""

    embedder: Embedder
    seen: FeatureSet
    region_names: list[str | None]

    @cached_property
    def rows(self) -> Tensor:
        return scored_rows(self.seen.dataset)

    @cached_property
    def regions(self) -> RegionScorer:
        return RegionScorer(self.embedder, self.seen, self.region_names)

    @cached_property
    def windows(self) -> WindowScorer:
        return WindowScorer(self.embedder, self.seen)

    def place(self, phrase: Phrase) -> Place:
        region = self.regions.region_of(phrase)
        return WINDOWS if region is None else Place.of(region)

    def chances(
        self, phrases: Sequence[Phrase], test: tuple[FeatureSet, Tensor] | None = None
    ) -> Tensor:
        """Return (photos, phrases), for `rows` or for some rows of `test`."""
        chances = torch.zeros(len(test[1] if test else self.rows), len(phrases))
        for scorer in (self.regions, self.windows):
            loose = scorer is self.windows
            if indices := [k for k, p in enumerate(phrases) if (self.place(p) == WINDOWS) == loose]:
                chances[:, indices] = scorer.chances([phrases[k] for k in indices], test)
        return chances

    def random(self, count: int, seed: int, place: Place) -> Tensor:
        """Return random words' standardised scores (rows, count), in a region if it has a name."""
        if place.region is not None and self.region_names[place.region]:
            return self.regions.random(count, seed, place.region)
        return self.windows.random(count, seed, self.windows.averages)

    def classes_for(self, phrase: Phrase) -> Tensor | None:
        """Flag the classes that show a subject of the phrase's field, if it has one.

        A setting must also be seen in their whole photos: a window is too small to show a workshop.
        """
        if not phrase.field:
            return None
        return self._fields[phrase.field] & self._settings.get(phrase.text, True)

    @cached_property
    def _glimpse(self) -> tuple[Tensor, Tensor]:
        """The embeddings and the classes of some whole photos."""
        data, rows = self.seen.dataset, glimpse(self.seen.dataset)
        return self.embedder.clip.photos(data.photos.take(rows.tolist())), data.labels[rows]

    @cached_property
    def _fields(self) -> dict[str, Tensor]:
        return fields_of_classes(self.embedder.clip, *self._glimpse)

    @cached_property
    def _settings(self) -> dict[str, Tensor]:
        settings = [p for p in self.embedder.vocabulary.grounded if p.kind == "scene" and p.field]
        if not (settings and self.windows.can_tell):
            return {}
        embeddings, labels = self._glimpse
        shown = self.windows.on_photos(settings, embeddings).T > 0.5
        return {p.text: often(flags, labels) for p, flags in zip(settings, shown, strict=True)}

    @cached_property
    def sees_a_field(self) -> bool:
        return any(in_field.any() for field, in_field in self._fields.items() if field)

    @property
    def vocabulary(self) -> list[Phrase]:
        """The phrases to choose from.

        The general ones mean nothing in photos of no known field, where any blob is "dots".
        """
        phrases, everyday = self.embedder.vocabulary.grounded, set(general().phrases)
        if everyday.isdisjoint(phrases) or self.sees_a_field:
            return phrases
        return [phrase for phrase in phrases if phrase not in everyday]

    @cached_property
    def _grey(self) -> bool:
        photos = self.seen.dataset.photos
        small = (photos.open(row).resize((32, 32)) for row in self.rows[:_GREY_PHOTOS].tolist())
        return all(np.ptp(np.asarray(photo), axis=2).max() <= _GREY for photo in small)

    def possible(self, phrases: Sequence[Phrase], class_names: ClassNames) -> list[Phrase]:
        """Leave out those of another field, colours of grey photos, and whatever names a class."""
        sketched = self.embedder.vocabulary.has_sketch and any(self.region_names)

        def fits(phrase: Phrase) -> bool:
            if (classes := self.classes_for(phrase)) is not None and not classes.any():
                return False
            # Where a sketch was followed, a part that was not found is not guessed at.
            lost = sketched and self.place(phrase) == WINDOWS
            if phrase.colour and (self._grey or lost):
                return False
            return not (class_names(phrase.text) or any(map(class_names.is_class, family(phrase))))

        kept = list(filter(fits, phrases))
        loose = [phrase for phrase in kept if not phrase.colour]
        if not (loose and self.windows.can_tell):
            return kept
        same = synonyms(self.embedder.clip, [p.text for p in loose], self.seen.dataset.classes)
        refused = {phrase for phrase, is_same in zip(loose, same, strict=True) if is_same}
        return [phrase for phrase in kept if phrase not in refused]
