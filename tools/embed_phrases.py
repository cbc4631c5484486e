"""Write the embeddings that ship with the built-in vocabularies: python -m tools.embed_phrases"""

import torch

from mcbm.config import SIGLIP, Compute
from mcbm.features.cells import COLOURS
from mcbm.store import records
from mcbm.words import shipped, subjects
from mcbm.words.clip import Clip
from mcbm.words.vocabulary import (
    RANDOM_WORDS,
    general,
    load_vocabulary,
    random_words,
)

DOMAINS = (None, "bird", "plant", "animal", "dermoscopy")


class Recorder(Clip):
    """Notes which prompts are asked for, and encodes none."""

    def __init__(self):
        self.asked = set()

    def texts(self, texts):
        self.asked.update(texts)
        return torch.full((len(texts), 1), 1.0)


def prompts():
    """Return those of a grounded fit in each domain, and of any fit without a domain."""
    clip, photos = Recorder(), torch.ones(2, 1)
    subjects.close_ups(clip, [*general().words, *random_words(RANDOM_WORDS, 0)])
    for vocabulary in map(load_vocabulary, DOMAINS):
        subjects.vocabulary_fits(clip, photos, torch.arange(2), vocabulary)
        subjects.close_ups(clip, [p.thing if p.colour else p.text for p in vocabulary.grounded])
        subjects.close_ups(clip, vocabulary.texts if vocabulary.field or vocabulary.caution else [])
        clip.texts([f"{colour} {vocabulary.surface or 'colour'}" for colour in COLOURS])
    plain = load_vocabulary(None)
    clip.contrasts(plain.phrases + plain.lookup(random_words(RANDOM_WORDS, 0)), plain)
    return sorted(clip.asked)


if __name__ == "__main__":
    clip, texts = Clip(SIGLIP, Compute(device="cpu", precision="bfloat16")), prompts()
    records.save(shipped.FILE, shipped.Packed.of(clip.backbone.net, texts, clip.texts(texts)))
