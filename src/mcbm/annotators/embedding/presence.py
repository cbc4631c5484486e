"""Whether a phrase is in a photo at all, and whether a vocabulary has words for a data set.

Sunflowers may have more "snout" than other flowers, and still have none. So a phrase is compared
with random words on the same photo, and not with itself on other photos.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from mcbm.annotators.embedding.clip import Clip
from mcbm.annotators.embedding.vocabulary import (
    ANYTHING,
    RANDOM_WORDS,
    Phrase,
    Vocabulary,
    random_words,
)

_PRESENT, _DOUBT = 2.7, 0.3  # in deviations of the random words' scores
_SIBLING_DOUBT = 0.5
_SCATTERED = 0.1  # the deviation of the cosines; SigLIP's is about 0.02
_FITS = 0.65  # the best phrase's lead over the best random word, in the same deviations


def _random_scores(clip: Clip, embeddings: Tensor) -> Tensor:
    words = random_words(RANDOM_WORDS, 0)
    return embeddings @ clip.texts([f"a photo of something with {word}." for word in words]).T


def can_tell(clip: Clip, embeddings: Tensor) -> bool:
    """A model that knows few words scatters random ones widely, and then they are no baseline."""
    return bool(_random_scores(clip, embeddings).std(1).mean() < _SCATTERED)


def matches(clip: Clip, embeddings: Tensor, phrases: Sequence[Phrase]) -> Tensor:
    """Return cosines (N, phrases). The prompts name no subject, which would match every photo."""
    starts = {"scene": "a photo"}
    prompts = [f"{starts.get(p.kind, 'a photo of something')} with {p.text}." for p in phrases]
    return embeddings @ clip.texts(prompts).T


def _leads(clip: Clip, embeddings: Tensor, phrases: Sequence[Phrase]) -> tuple[Tensor, Tensor]:
    """Return the scores (N, phrases) and the random words' (N, words), standardised by those."""
    scores, chance = matches(clip, embeddings, phrases), _random_scores(clip, embeddings)
    mean, spread = chance.mean(1, keepdim=True), chance.std(1, keepdim=True).clamp_min(1e-6)
    return (scores - mean) / spread, (chance - mean) / spread


class Presence(NamedTuple):
    """Each is (photos, phrases)."""

    there: Tensor
    """The chance that the phrase or one of its siblings is in the photo."""
    which: Tensor
    """The chance that it is this one."""
    contrast: Tensor
    """Its score less its siblings' mean."""


def presence(clip: Clip, embeddings: Tensor, phrases: Sequence[Phrase]) -> Presence:
    def siblings(phrase: Phrase) -> tuple[Phrase, ...]:
        words = phrase.siblings or [phrase.word]
        return tuple(Phrase(word, phrase.thing, kind=phrase.kind) for word in words)

    # "Pink dots" matches anything pink, so the thing must also be there without its colour.
    things = {p: (Phrase(p.thing),) for p in phrases if p.colour and p.thing not in ANYTHING}
    groups = list(dict.fromkeys([*map(siblings, phrases), *things.values()]))
    leads = _leads(clip, embeddings, [phrase for group in groups for phrase in group])[0]
    leads = leads if can_tell(clip, embeddings) else leads + 3 * _PRESENT  # Only siblings compete.
    scores = dict(zip(groups, leads.split(list(map(len, groups)), dim=1), strict=True))
    found = Presence(*torch.zeros(3, len(embeddings), len(phrases)))
    for k, phrase in enumerate(phrases):
        group = scores[siblings(phrase)]
        own, best = group[:, (phrase.siblings or [phrase.word]).index(phrase.word)], group.amax(1)
        there = ((best - _PRESENT) / _DOUBT).sigmoid()
        bare = scores[things[phrase]][:, 0] if phrase in things else best
        found.there[:, k] = there.minimum(((bare - _PRESENT) / _DOUBT).sigmoid())
        sure = ((own - _PRESENT) / _DOUBT).sigmoid() / there.clamp_min(1e-9)
        found.which[:, k] = sure * ((own - best) / _SIBLING_DOUBT).exp()
        found.contrast[:, k] = own - group.mean(1) * (group.shape[1] > 1)
    return found


def vocabulary_fits(clip: Clip, embeddings: Tensor, labels: Tensor, vocabulary: Vocabulary) -> bool:
    """Say whether, for the typical class, some phrase clearly beats every random word."""
    if not can_tell(clip, embeddings):
        return True
    parts = [*vocabulary.parts, *vocabulary.wider, vocabulary.whole]
    phrases = {Phrase(p.thing) if p.thing and p.thing in parts else p for p in vocabulary.phrases}
    scores, chance = _leads(clip, embeddings, sorted(phrases, key=lambda phrase: phrase.text))
    classes = (labels == label for label in labels.unique())
    leads = [scores[rows].mean(0).max() - chance[rows].mean(0).max() for rows in classes]
    return bool(torch.stack(leads).quantile(0.5) > _FITS)
