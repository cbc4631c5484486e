"""What photos show, as far as an image-text model can tell, and which words that rules out.

Sunflowers may have more "snout" than other flowers, and still have none.
"""

import re
from collections.abc import Sequence
from itertools import chain

import torch
from torch import Tensor
from torch.nn import functional

from mcbm.recipe import RECIPE
from mcbm.words.clip import Clip
from mcbm.words.vocabulary import (
    RANDOM_WORDS,
    Phrase,
    Vocabulary,
    general,
    random_words,
)

_SCATTERED = 0.1  # the deviation of the cosines; SigLIP's is about 0.02


def _random_scores(clip: Clip, embeddings: Tensor) -> Tensor:
    words = random_words(RANDOM_WORDS, 0)
    return embeddings @ clip.texts([f"a photo of something with {word}." for word in words]).T


def can_tell(clip: Clip, embeddings: Tensor) -> bool:
    """Say whether the model knows enough words: if not, it scores random ones erratically."""
    return bool(_random_scores(clip, embeddings).std(1).mean() < _SCATTERED)


def often(flags: Tensor, labels: Tensor) -> Tensor:
    """Flag the classes of which many photos are flagged."""
    return torch.bincount(labels, flags.float()) >= RECIPE.naming.often * torch.bincount(labels)


def fields_of_classes(clip: Clip, embeddings: Tensor, labels: Tensor) -> dict[str, Tensor]:
    """Flag, for each field, the classes whose photos often show one of its subjects."""
    known = general()
    subjects = list(dict.fromkeys(chain(*known.subjects.values(), known.unknown)))
    shown = (embeddings @ clip.texts([f"a photo of {subject}." for subject in subjects]).T).argmax(
        1
    )
    by_field, blind = {"": torch.bincount(labels) >= 0}, not can_tell(clip, embeddings)
    for field, field_subjects in known.fields.items():
        inside = torch.tensor([subject in field_subjects for subject in subjects])[shown]
        by_field[field] = blind | often(inside, labels)
    return by_field


def is_foreign(clip: Clip, embeddings: Tensor, labels: Tensor, vocabulary: Vocabulary) -> bool:
    """Say whether each of its phrases needs a field that no class is of."""
    fields, everyday = fields_of_classes(clip, embeddings, labels), set(general().phrases)
    seen = {field for field, classes in fields.items() if classes.any()}
    return not any(
        phrase.field in seen and (phrase not in everyday or seen != {""})
        for phrase in vocabulary.grounded
    )


def synonyms(clip: Clip, texts: Sequence[str], classes: Sequence[str]) -> Tensor:
    """Flag the texts that mean the same as a class's name."""
    names = [re.sub(r"[\W\d_]+", " ", name).strip() for name in classes]
    centre = close_ups(clip, general().words).mean(0)
    ours, theirs = (functional.normalize(close_ups(clip, x) - centre) for x in (texts, names))
    return (ours @ theirs.T).amax(1) > RECIPE.naming.synonym


def close_ups(clip: Clip, texts: Sequence[str]) -> Tensor:
    return clip.texts([f"a close-up photo of {text}." for text in texts])


def vocabulary_fits(clip: Clip, embeddings: Tensor, labels: Tensor, vocabulary: Vocabulary) -> bool:
    """Say whether its field is seen, and some phrase beats every random word on a typical class."""
    if not can_tell(clip, embeddings):
        return True
    parts = [*vocabulary.parts, *vocabulary.wider, vocabulary.whole]
    phrases = {Phrase(p.thing) if p.thing and p.thing in parts else p for p in vocabulary.phrases}
    # The prompts name no subject, which would match every photo.
    prompts = {f"a photo {'of something ' * (p.kind != 'scene')}with {p.text}." for p in phrases}
    chance = _random_scores(clip, embeddings)
    mean, spread = chance.mean(1, keepdim=True), chance.std(1, keepdim=True).clamp_min(1e-6)
    scores = embeddings @ clip.texts(sorted(prompts)).T
    scores, chance = (scores - mean) / spread, (chance - mean) / spread
    classes = (labels == label for label in labels.unique())
    leads = [scores[rows].mean(0).max() - chance[rows].mean(0).max() for rows in classes]
    seen = fields_of_classes(clip, embeddings, labels)[vocabulary.field].any()
    return bool(seen and torch.stack(leads).quantile(0.5) > RECIPE.naming.fits)
