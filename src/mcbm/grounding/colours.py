"""The colour of a region that has a name, by an image-text model and by its pixels."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from mcbm import maths
from mcbm.data.dataset import Dataset
from mcbm.data.sampling import training_sample
from mcbm.features.cells import COLOURS
from mcbm.features.feature_set import FeatureSet
from mcbm.features.regions import colours_in
from mcbm.recipe import RECIPE
from mcbm.runtime.names import fold
from mcbm.words.dense import region_embeddings
from mcbm.words.embedder import Embedder
from mcbm.words.vocabulary import Phrase, random_words


def scored_rows(dataset: Dataset) -> Tensor:
    """A sample of training photos, so that the cost of scoring does not grow with the data."""
    return training_sample(
        dataset, max(RECIPE.scoring.photos, RECIPE.scoring.photos_per_class * len(dataset.classes))
    )


def part_of(phrase: Phrase, region_names: Sequence[str | None]) -> int | None:
    """Return the region that has the name of the phrase's thing."""
    names = [name and fold(name) for name in region_names]
    return names.index(fold(phrase.thing)) if phrase.thing and fold(phrase.thing) in names else None


def colour_directions(embedder: Embedder, typical: Tensor) -> Tensor:
    """Return (D, colours), scaled so that the scores of `typical` embeddings have a spread of 1."""
    surface = embedder.vocabulary.surface or "colour"
    texts = embedder.clip.texts([f"{colour} {surface}" for colour in COLOURS])
    texts = (texts - texts.mean(0)).T
    return texts / (typical @ texts).std(0).mean().clamp_min(1e-9)


def colour_chances(scores: Tensor, features: Tensor) -> Tensor:
    """Pixels know the colour but not the light; the model knows the light but blurs the parts."""
    return (scores + (colours_in(features) + RECIPE.scoring.trace).log()).softmax(-1)


class _View(NamedTuple):
    embeddings: Tensor
    """(N, R, D)"""
    features: Tensor
    """(N, R, F)"""


@dataclass(frozen=True)
class RegionScorer:
    embedder: Embedder
    seen: FeatureSet
    region_names: list[str | None]

    @cached_property
    def _training(self) -> _View:
        return self._view(self.seen, scored_rows(self.seen.dataset))

    def _view(self, features: FeatureSet, rows: Tensor) -> _View:
        photos, clip = features.dataset.photos.take(rows.tolist()), self.embedder.clip
        parts = [features.masks(part) for part in rows.split(512)]
        steps = features.extractor().backbone.spec.preprocess
        training = self.seen.dataset.photos.take(scored_rows(self.seen.dataset).tolist())
        inside = region_embeddings(clip, photos, torch.cat(parts), steps, training)
        return _View(inside, features.by_region(rows))

    def region_of(self, phrase: Phrase) -> int | None:
        """Return the region whose colour the phrase tells, if it tells one's."""
        return part_of(phrase, self.region_names) if phrase.colour else None

    def chances(self, phrases: Sequence[Phrase], test: tuple[FeatureSet, Tensor] | None) -> Tensor:
        """Return (photos, phrases), for the scored photos or for some rows of `test`."""
        training = self._training
        view = self._view(*test) if test else training
        typical = training.embeddings[training.features[..., 0] > 0.25]
        scores = view.embeddings @ colour_directions(self.embedder, typical)
        chances = colour_chances(scores, view.features) * view.features[..., :1]
        regions = [self.region_of(phrase) for phrase in phrases]
        colours = [list(COLOURS).index(phrase.colour or "") for phrase in phrases]
        trust = [RECIPE.scoring.detail if phrase.kind == "detail" else 1 for phrase in phrases]
        return chances[:, torch.tensor(regions), colours] * torch.tensor(trust)

    def random(self, count: int, seed: int, region: int) -> Tensor:
        """Return the standardised scores (photos, count) of random words in a region."""
        prompts = [f"a photo of something with {word}." for word in random_words(count, seed)]
        texts = self.embedder.clip.texts(prompts)
        texts = texts - texts.mean(0) * (count > 1)
        return maths.standardise(self._training.embeddings[:, region] @ texts.T)
