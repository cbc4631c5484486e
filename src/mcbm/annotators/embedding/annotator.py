"""The local annotator: an image-text model that chooses names from a vocabulary."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor
from torch.nn import functional

from mcbm import maths
from mcbm.annotators.embedding.clip import Clip, prompts_for
from mcbm.annotators.embedding.dense import region_embeddings
from mcbm.annotators.embedding.parts import name_parts
from mcbm.annotators.embedding.subjects import vocabulary_fits
from mcbm.annotators.embedding.vocabulary import RANDOM_WORDS, Phrase, Vocabulary, random_words
from mcbm.annotators.roles import Annotator, Examples, Proposal, Question, RegionExamples
from mcbm.data.dataset import Dataset
from mcbm.discovery.regions import layout
from mcbm.features.regions import visibility
from mcbm.runtime.errors import McbmError
from mcbm.store.records import key

_PROPOSALS = 24
_NEAREST_WEIGHT = 0.25  # more makes names describe the difference, not the photos
_CLEARLY_SEEN = 2.0  # times a random word's spread
_UNSURE = 0.25  # deviations either side of the threshold
_REFERENCE_WEIGHT = 0.35
_SURELY_PRESENT = 0.7  # of the best phrase's lead over random words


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


class EmbeddingAnnotator(Annotator):
    """Costs nothing per label, so it can score every photo: see `scorer`."""

    def __init__(self, clip: Clip, dataset: Dataset, vocabulary: Vocabulary) -> None:
        self.clip, self.vocabulary = clip, vocabulary
        self.photos, self.n_train, self._seen = dataset.photos, dataset.n_train, dataset.seen.stop

    @cached_property
    def cache_key(self) -> str:
        return key(self.clip.identity, self.vocabulary, self.photos.ids[: self.n_train])

    @cached_property
    def embeddings(self) -> Tensor:
        """The embeddings of the training and validation photos."""
        return self.clip.photos(self.photos.take(range(self._seen)))

    @cached_property
    def _sample(self) -> Tensor:
        rows = maths.sample_rows(self.n_train, maths.CHUNK)
        return self.clip.photos(self.photos.take(rows.tolist()))

    def scorer(self, names: Sequence[str]) -> Scorer:
        """Return the scorer for any names, from their words alone."""
        phrases = self.vocabulary.lookup(names)
        whole, word = self.clip.contrasts(phrases, self.vocabulary)
        # A look is seen better with its word alone added. For a detail, such as the colour of a
        # bill, the word alone means the whole bird, so its share is taken out instead.
        share = torch.ones(len(phrases))
        detail = torch.tensor([phrase.kind == "detail" for phrase in phrases])
        centred = self._sample - self._sample.mean(0)
        a, b = centred @ whole[detail].T, centred @ word[detail].T
        share[detail] = -(a * b).sum(0) / (b * b).sum(0).clamp_min(1e-12)
        return self._calibrated(whole + share[:, None] * word)

    def random_scorer(self, count: int, seed: int) -> Scorer:
        """Return the scorer for random words, which are each other's siblings."""
        directions = self._whole(list(map(Phrase, random_words(count, seed))))
        return self._calibrated(directions - directions.mean(0) * (count > 1))

    def _whole(self, phrases: Sequence[Phrase]) -> Tensor:
        return self.clip.texts([prompts_for(p, p.word, self.vocabulary)[0] for p in phrases])

    def _presence(self, names: Sequence[str], latents: Sequence[Examples]) -> Tensor:
        """Say from 0 to 1 how well each phrase matches a latent's photos, without any contrast.

        Sunflowers may have more "snout" than other flowers, and still have none.
        """
        phrases = self.vocabulary.lookup(names)
        photos = torch.stack([self.embeddings[latent.top].mean(0) for latent in latents])
        chance = photos @ self._whole(list(map(Phrase, random_words(RANDOM_WORDS, 0)))).T
        above = (photos @ self._whole(phrases).T - chance.mean(1, True)) / chance.std(1)[:, None]
        above = above.nan_to_num(0).clamp_min(0) + 0.5
        # A setting matches less even where it is right. If the other prompts name a subject and
        # its own does not, nothing can be told from that.
        scene = _SURELY_PRESENT * 0.7 if self.vocabulary.subject == Vocabulary.subject else 1e-9
        enough = torch.tensor([scene if p.kind == "scene" else _SURELY_PRESENT for p in phrases])
        return (above / above.amax(1, True) / enough).clamp(max=1) ** 2

    def _calibrated(self, directions: Tensor) -> Scorer:
        directions = functional.normalize(directions)
        parts = []
        for columns in maths.chunks(len(directions)):
            scores = self._sample @ directions[columns].T
            spread = scores.std(0).clamp_min(1e-9)
            parts.append((spread, -scores.mean(0) / spread, split_point(maths.standardise(scores))))
        spread, bias, threshold = (torch.cat(part) for part in zip(*parts, strict=True))
        return Scorer(directions / spread[:, None], bias, threshold)

    def contrast(self, latent: Examples) -> Tensor:
        """Return the embedding that a name should score highly: top photos minus the others."""

        def mean(rows: Tensor) -> Tensor:
            return self.embeddings[rows].mean(0) if len(rows) else self._mean

        # The mean of all training photos stands for the random ones, without their noise.
        return mean(latent.top) - _NEAREST_WEIGHT * (mean(latent.nearest) - self._mean)

    @cached_property
    def _mean(self) -> Tensor:
        return self._sample.mean(0)

    def has_words_for(self, rows: Tensor, classes: Tensor) -> bool:
        embeddings = self.clip.photos(self.photos.take(rows.tolist()))
        return vocabulary_fits(self.clip, embeddings, classes, self.vocabulary)

    def propose(
        self, latents: Sequence[Examples], forbidden: Callable[[str], bool]
    ) -> list[list[Proposal]]:
        names = [text for text in self.vocabulary.texts if not forbidden(text)]
        if not names:
            raise McbmError("Every phrase of the vocabulary holds a class name. Add others.")
        scorer = self.scorer(names)
        # A word that the model cannot see varies over the photos no more than a random word.
        random_length = self.random_scorer(RANDOM_WORDS, 0).weight.norm(dim=1).median()
        seen = (random_length / scorer.weight.norm(dim=1) / _CLEARLY_SEEN).clamp(max=1) ** 2
        scorer = replace(scorer, weight=scorer.weight * seen[:, None], bias=scorer.bias * seen)
        proposals = []
        for part in maths.chunks(len(latents), 256):
            fits = scorer(torch.stack([self.contrast(latent) for latent in latents[part]]))
            fits = torch.where(fits > 0, fits * self._presence(names, latents[part]), fits)
            for latent, fit in zip(latents[part], fits, strict=True):
                values, columns = fit.topk(min(len(names), _PROPOSALS + len(latent.rejected)))
                ranked = map(Proposal, (names[c] for c in columns.tolist()), values.tolist())
                proposals.append([p for p in ranked if p.name not in latent.rejected])
        return proposals

    def answer(self, questions: Sequence[Question]) -> list[Tensor]:
        if not questions:
            return []
        names = {name: i for i, name in enumerate({q.concept: 0 for q in questions})}
        scorer = self.scorer(list(names))
        answers, asked = [], torch.cat([question.rows for question in questions]).unique()
        embeddings = self.clip.photos(self.photos.take(asked.tolist()))
        for question in questions:
            of_concept = scorer.take(torch.tensor([names[question.concept]]))
            if len(question.references):
                like = self._calibrated(
                    (self.embeddings[question.references] - self._mean).mean(0, True)
                )
                of_concept = self._calibrated(
                    torch.lerp(of_concept.weight, like.weight, _REFERENCE_WEIGHT)
                )
            shown = embeddings[torch.searchsorted(asked, question.rows)]
            answers.append((2 * (of_concept(shown) - of_concept.threshold)).sigmoid()[:, 0])
        return answers

    def name_regions(self, shown: RegionExamples) -> dict[str, list[int]]:
        vocabulary, photos = self.vocabulary, self.photos.take(shown.rows.tolist())
        if not (shown.on_subject and vocabulary.has_sketch):
            return {}
        inside = region_embeddings(self.clip, photos, shown.masks, shown.view, photos)
        visible = visibility(shown.masks.flatten(2))
        typical = (inside * visible[..., None]).sum(0) / visible.sum(0)[:, None].clamp_min(1e-9)
        prompts = [f"a photo of the {part} of {vocabulary.subject}." for part in vocabulary.parts]
        texts = self.clip.texts(prompts) + self.clip.texts(list(vocabulary.parts))
        subject = slice(shown.on_subject)
        return name_parts(typical[subject] @ texts.T, layout(shown.masks[:, subject]), vocabulary)
