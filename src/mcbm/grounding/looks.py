"""Where and what: the chance that a phrase is true of a region, by an image-text model."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from mcbm import maths
from mcbm.annotators.embedding.annotator import EmbeddingAnnotator
from mcbm.annotators.embedding.dense import region_embeddings
from mcbm.annotators.embedding.parts import match_in_photos
from mcbm.annotators.embedding.presence import can_tell, matches, presence
from mcbm.annotators.embedding.vocabulary import ANYTHING, Phrase, decoys, random_words
from mcbm.concepts.sampling import training_sample
from mcbm.data.dataset import Dataset
from mcbm.data.text import fold
from mcbm.discovery.regions import masks_of
from mcbm.features.cells import COLOURS
from mcbm.features.feature_set import FeatureSet
from mcbm.features.regions import colours_in

_PHOTOS, _PHOTOS_PER_CLASS = 1000, 20
_MOST_PHRASES = 1000
_REGIONS_PER_PHRASE = 6
_RAISED = 0.5  # deviations above the training photos' mean
_WORDS_ALONE = 0.5  # the trust in a look that no pixel count bears out
_TRACE = 0.02  # added to each colour's share of the pixels

Look = tuple[Phrase, int | None]
"""A phrase and its region; None is the whole photo."""


class _View(NamedTuple):
    """Some photos, as the image-text model and their pixels show them."""

    whole: Tensor
    """(N, D)"""
    regions: Tensor
    """(N, R, D)"""
    colours: Tensor
    """(N, R, colours)"""
    visible: Tensor
    """(N, R)"""


def scored_rows(dataset: Dataset) -> Tensor:
    return training_sample(dataset, max(_PHOTOS, _PHOTOS_PER_CLASS * len(dataset.classes)))


def part_of(phrase: Phrase, region_names: Sequence[str | None]) -> int | None:
    """Return the region that has the name of the phrase's thing."""
    names = [name and fold(name) for name in region_names]
    return names.index(fold(phrase.thing)) if phrase.thing and fold(phrase.thing) in names else None


@dataclass(frozen=True)
class LookScorer:
    """Scores a sample of training photos, `rows`, so its cost does not grow with the data."""

    embedder: EmbeddingAnnotator
    features: FeatureSet
    region_names: list[str | None]

    @cached_property
    def rows(self) -> Tensor:
        return scored_rows(self.features.dataset)

    @cached_property
    def _training(self) -> _View:
        return self.view(self.features, self.rows)

    def view(self, features: FeatureSet, rows: Tensor) -> _View:
        assert features.regions is not None
        photos, clip = features.dataset.photos.take(rows.tolist()), self.embedder.clip
        parts = [masks_of(features.regions, features.cells(own)) for own in rows.split(512)]
        steps = features.extractor().backbone.spec.preprocess
        training = self.features.dataset.photos.take(self.rows.tolist())
        inside = region_embeddings(clip, photos, torch.cat(parts), steps, training)
        own = features.by_region(rows)
        return _View(clip.photos(photos), inside, colours_in(own), own[..., 0].clone())

    def part_of(self, phrase: Phrase) -> int | None:
        return part_of(phrase, self.region_names)

    def place(self, phrases: Sequence[Phrase]) -> list[Look]:
        """Return each phrase with the regions that it could be true of."""
        vocabulary, view, clip = self.embedder.vocabulary, self._training, self.embedder.clip
        looks: list[Look] = [(p, self.part_of(p)) for p in phrases if self.part_of(p) is not None]
        # A part that was not found is not guessed at.
        parts = {*vocabulary.parts, *vocabulary.wider} if vocabulary.parts else set()
        loose = [p for p in phrases if self.part_of(p) is None and p.thing not in parts]
        loose = [p for p in loose if not (looks and parts and p.colour)]
        unplaced = not can_tell(clip, view.whole)
        everywhere = [p for p in loose if p.colour and (unplaced or p.thing in ANYTHING)]
        taken = {region for _, region in looks}  # "Red petals" says more than "red colour".
        looks += [
            (p, r) for p in everywhere for r in range(len(self.region_names)) if r not in taken
        ]
        if not (loose := [phrase for phrase in loose if phrase not in everywhere]):
            return looks
        there, which, _ = presence(clip, view.whole, loose)
        coloured = torch.tensor([phrase.colour is not None for phrase in loose])
        seen = there * which.masked_fill(coloured, 1)
        peak, order = seen.amax(0).topk(min(_MOST_PHRASES, len(loose)))
        texts = clip.texts([p.thing if p.colour else p.text for p in loose])
        for k in order[peak > 0.5].tolist():
            if (phrase := loose[k]).kind == "scene":
                looks.append((phrase, None))
                continue
            # It lies in the regions that match it best, in the photos that have it.
            match = match_in_photos(
                view.regions @ texts[k, :, None], view.visible, seen[:, k, None]
            )[:, 0]
            best, regions = match.topk(min(_REGIONS_PER_PHRASE, len(match)))
            looks += [(phrase, r) for r in regions[best >= min(best[0], best[0] / 2)].tolist()]
        return looks

    def chances(self, looks: Sequence[Look], view: _View | None = None) -> Tensor:
        """Return (photos, looks), given that the region is in sight; by default for `rows`."""
        view, clip = view or self._training, self.embedder.clip
        # Pixels know the colour but not the light; the model knows the light but blurs the parts.
        colours = (self._colour_scores(view) + (view.colours + _TRACE).log()).softmax(2)
        loose = [p for p, r in looks if not p.colour or r is None or self.part_of(p) != r]
        column = {phrase: k for k, phrase in enumerate(dict.fromkeys(loose))}
        there, which, contrast = presence(clip, view.whole, list(column))
        usual = presence(clip, self._training.whole, list(column)).contrast
        # A phrase that shares a noun with the subject matches every photo, so it must stand out.
        raised = (
            2 * ((contrast - usual.mean(0)) / usual.std(0).clamp_min(1e-6) - _RAISED)
        ).sigmoid()
        chances = torch.ones(len(view.whole), len(looks))
        for k, (phrase, region) in enumerate(looks):
            if region is not None and (colour := phrase.colour):
                chances[:, k] = colours[:, region, list(COLOURS).index(colour)]
                if phrase.kind == "detail":  # It is smaller than a cell, whose pixels mislead.
                    chances[:, k] *= _WORDS_ALONE
                if self.part_of(phrase) != region and phrase.thing not in ANYTHING:
                    chances[:, k] *= there[:, column[phrase]]
            else:
                j = column[phrase]
                chances[:, k] = _WORDS_ALONE * there[:, j] * which[:, j] * raised[:, j]
        return chances

    def anywhere(
        self, places: Sequence[tuple[Phrase, Sequence[int | None]]], view: _View | None = None
    ) -> Tensor:
        """Return (photos, phrases): the chance that each is seen in one of its regions."""
        view = view or self._training
        looks = [(phrase, region) for phrase, regions in places for region in regions]
        visible = torch.cat([view.visible, torch.ones(len(view.visible), 1)], dim=1)
        chances = self.chances(looks, view) * visible[:, [-1 if r is None else r for _, r in looks]]
        blocks = chances.split([len(regions) for _, regions in places], dim=1)
        return torch.stack([block.amax(1) for block in blocks], dim=1)

    def beside_decoys(self, phrase: Phrase) -> Tensor | None:
        """Return (photos, 1 + decoys): how well the phrase matches, and each of its decoys.

        The colour of a region has none, since pixels are counted for it.
        """
        if phrase.colour:
            if self.part_of(phrase) is not None or phrase.thing in ANYTHING:
                return None
            phrase = Phrase(phrase.thing)
        clip, photos = self.embedder.clip, self._training.whole
        return matches(clip, photos, [phrase, *decoys(phrase)]) if can_tell(clip, photos) else None

    def _colour_scores(self, view: _View) -> Tensor:
        """Return the model's scores (N, R, colours), scaled to a spread of 1 on training photos."""
        surface, training = self.embedder.vocabulary.surface or "colour", self._training
        texts = self.embedder.clip.texts([f"{colour} {surface}" for colour in COLOURS])
        texts = (texts - texts.mean(0)).T
        spread = (training.regions @ texts)[training.visible > 0.25].std(0).mean()
        return view.regions @ texts / spread.clamp_min(1e-9)

    def random(self, count: int, seed: int, region: int | None) -> Tensor:
        """Return the standardised scores (photos, count) of random words in a region."""
        prompts = [f"a photo of something with {word}." for word in random_words(count, seed)]
        texts, view = self.embedder.clip.texts(prompts), self._training
        embeddings = view.whole if region is None else view.regions[:, region]
        return maths.standardise(embeddings @ (texts - texts.mean(0) * (count > 1)).T)
