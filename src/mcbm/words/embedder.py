"""An image-text model's scores for phrases on the whole photos of one data set."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor
from torch.nn import functional

from mcbm import maths
from mcbm.data.dataset import Dataset
from mcbm.store.records import key
from mcbm.words.clip import Clip, prompts_for
from mcbm.words.vocabulary import Phrase, Vocabulary, random_words

_UNSURE = 0.25  # deviations either side of the threshold


@dataclass(frozen=True)
class Scorer:
    """Scores embeddings for some phrases, in deviations from the training photos' mean."""

    weight: Tensor
    """(phrases, embedding)"""
    bias: Tensor
    threshold: Tensor
    """The score between "absent" and "present"."""

    def __call__(self, embeddings: Tensor) -> Tensor:
        return functional.linear(embeddings, self.weight, self.bias)

    def labels(self, embeddings: Tensor) -> Tensor:
        """Return 1 for present, 0 for absent, and NaN where it is too close to call."""
        margin = self(embeddings) - self.threshold
        return (margin > 0).float().masked_fill(margin.abs() < _UNSURE, torch.nan)

    def take(self, columns: Tensor) -> "Scorer":
        return Scorer(self.weight[columns], self.bias[columns], self.threshold[columns])

    def beside(self, other: "Scorer") -> "Scorer":
        pairs = zip(vars(self).values(), vars(other).values(), strict=True)
        return Scorer(*(torch.cat(pair) for pair in pairs))


def split_point(scores: Tensor) -> Tensor:
    """Return, per column, the threshold of two-means clustering."""
    threshold = scores.mean(0)
    for _ in range(12):
        high = scores > threshold
        means = [(scores * side).sum(0) / side.sum(0).clamp_min(1) for side in (high, ~high)]
        threshold = (means[0] + means[1]) / 2
    return threshold


class Embedder:
    def __init__(self, clip: Clip, dataset: Dataset, vocabulary: Vocabulary) -> None:
        self.clip, self.vocabulary = clip, vocabulary
        self.photos, self.n_train, self._seen = dataset.photos, dataset.n_train, dataset.seen.stop
        self._used = dataset.used[dataset.train]

    @cached_property
    def cache_key(self) -> str:
        return key(self.clip.identity, self.vocabulary, self.photos.ids[: self.n_train], self._used)

    @cached_property
    def embeddings(self) -> Tensor:
        """The embeddings of the training and validation photos."""
        return self.clip.photos(self.photos.take(range(self._seen)))

    @cached_property
    def _sample(self) -> Tensor:
        rows = maths.sample_rows(self.n_train, maths.CHUNK)
        return self.clip.photos(self.photos.take(rows[self._used[rows]].tolist()))

    @cached_property
    def mean(self) -> Tensor:
        return self._sample.mean(0)

    def scorer(self, names: Sequence[str]) -> Scorer:
        """Return the scorer for any names, from their words alone."""
        phrases = self.vocabulary.lookup(names)
        whole, word = self.clip.contrasts(phrases, self.vocabulary)
        # A look is seen better with its word alone added. For a detail, such as the colour of a
        # bill, the word alone means the whole bird, so its share is taken out instead.
        share = torch.ones(len(phrases))
        detail = torch.tensor([phrase.kind == "detail" for phrase in phrases])
        centred = self._sample - self.mean
        a, b = centred @ whole[detail].T, centred @ word[detail].T
        share[detail] = -(a * b).sum(0) / (b * b).sum(0).clamp_min(1e-12)
        return self.calibrated(whole + share[:, None] * word)

    def random_scorer(self, count: int, seed: int) -> Scorer:
        """Return the scorer for random words, which are each other's siblings."""
        directions = self.whole(list(map(Phrase, random_words(count, seed))))
        return self.calibrated(directions - directions.mean(0) * (count > 1))

    def whole(self, phrases: Sequence[Phrase]) -> Tensor:
        return self.clip.texts([prompts_for(p, p.word, self.vocabulary)[0] for p in phrases])

    def calibrated(self, directions: Tensor) -> Scorer:
        directions = functional.normalize(directions)
        parts = []
        for columns in maths.chunks(len(directions)):
            scores = self._sample @ directions[columns].T
            spread = scores.std(0).clamp_min(1e-9)
            parts.append((spread, -scores.mean(0) / spread, split_point(maths.standardise(scores))))
        spread, bias, threshold = (torch.cat(part) for part in zip(*parts, strict=True))
        return Scorer(directions / spread[:, None], bias, threshold)
