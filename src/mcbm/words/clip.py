"""Unit embeddings of photos and of phrases, from SigLIP or any CLIP-like model."""

from collections import ChainMap
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from mcbm.backbones import hub
from mcbm.backbones.devices import has_fast_bfloat16, pick_device
from mcbm.backbones.int8 import Int8Backbone
from mcbm.backbones.loading import load_backbone
from mcbm.backbones.preprocess import Preprocess
from mcbm.backbones.purpose import Purpose
from mcbm.config import BackboneSettings, Compute
from mcbm.data.photos import Photos, digest_of
from mcbm.features.extract import Extractor
from mcbm.maths import chunks
from mcbm.runtime.errors import McbmError
from mcbm.store.cache import VectorCache
from mcbm.store.records import key
from mcbm.words import shipped
from mcbm.words.vocabulary import Phrase, Vocabulary

_BATCH, _QUICK = 8, 64  # phrases at once, and the most that need no progress bar
_TOKENISER = ("tokenizer*", "*.model", "vocab.*", "merges.txt")


class Clip:
    def __init__(self, model: str, compute: Compute, like: Photos | None = None) -> None:
        """Photos are read as `like` reads its own, if a method ships this model as its backbone."""
        self.model = model
        self.device = pick_device(compute.device)
        named, purpose = BackboneSettings(backbone=model), Purpose()
        if like:
            reading = replace(like.reading, colour_managed=True)
            purpose = Purpose(bit_depth=like.bits, reading=reading)
        self.backbone = load_backbone(named, self.device, purpose=purpose)
        if not hasattr(self.backbone.net, "get_text_features"):
            raise McbmError(f"{model} has no text encoder. Name a SigLIP or CLIP-like model.")
        self.extract = Extractor(self.backbone, compute, Path(model).name, annotator=True)
        fast = compute.precision == "auto" and has_fast_bfloat16(self.device)
        self._text_dtype = "bfloat16" if fast or compute.precision == "bfloat16" else "float32"
        self._text_identity = key(self.backbone.fingerprint, self._text_dtype, self._text_encoder())
        self._shipped = shipped.embeddings(self.backbone.net) if compute.precision == "auto" else {}

    def _text_encoder(self) -> list[object]:
        """Identify the text encoder's weights and tokeniser, which the fingerprint leaves out."""
        files = (file for glob in _TOKENISER for file in sorted(Path(self.model).glob(glob)))
        return [getattr(self.backbone.net, "text_mark", None), *map(digest_of, files)]

    @property
    def identity(self) -> str:
        images = self.extract.rounded
        int8 = images.precision == "int8"
        return key(self._text_identity, images.identity) if int8 else self._text_identity

    def encode_all_phrases(self) -> None:
        """Do without the shipped embeddings, which are rounded."""
        self._shipped = {}

    def use_int8(self) -> None:
        """Embed photos as a fit did whose trial of int8 passed, and so find them in the cache."""
        if self.device.type == "cpu":
            self.extract.round_as(Int8Backbone(self.backbone))

    def photos(self, photos: Photos) -> Tensor:
        embeddings = self.extract(photos)
        for rows in chunks(len(embeddings)):
            embeddings[rows] = functional.normalize(embeddings[rows])
        return embeddings

    def squares(self, photos: Photos, boxes: Tensor, view: Preprocess) -> Tensor:
        """Embed one box of each photo. Boxes are (N, 4), as fractions of `view`'s crop."""
        steps, corners = self.backbone.spec.preprocess, boxes.tolist()
        ids = [key(photo_id, box, view) for photo_id, box in zip(photos.ids, corners, strict=True)]

        def square(row: int) -> Tensor:
            return steps.stack([view.part(photos.open(row), corners[row], steps.size)])[0]

        return functional.normalize(self.extract.drawn("squares", ids, square))

    @cached_property
    def _text_model(self) -> tuple[Any, Any]:
        net = hub.pretrained("AutoModel", self.model, dtype=self._text_dtype)
        net.vision_model = None
        return net.to(self.device), hub.pretrained("AutoTokenizer", self.model)

    def texts(self, texts: Sequence[str]) -> Tensor:
        new = sorted(set(texts).difference(self._shipped))
        out = VectorCache(self._text_identity, "text").fill(
            [key(text) for text in new],
            torch.zeros(len(new), *self.backbone.shapes["features"]),
            lambda rows: self._encode([new[row] for row in rows]),
            _BATCH,
            "Reading phrases" if len(new) > _QUICK else None,
        )
        known = ChainMap(self._shipped, dict(zip(new, out, strict=True)))
        return torch.stack([known[text].float() for text in texts]) if texts else out

    @torch.inference_mode()
    def _encode(self, texts: list[str]) -> Tensor:
        net, tokenizer = self._text_model
        # Every batch has one shape, or a text's last digits would depend on the texts beside it.
        # SigLIP also needs this padding, since it reads its last position.
        tokens = tokenizer(
            [text.lower() for text in texts + texts[:1] * (_BATCH - len(texts))],
            padding="max_length",
            max_length=min(77, net.config.text_config.max_position_embeddings),
            truncation=True,
            return_tensors="pt",
        )
        embeddings = net.get_text_features(**tokens.to(self.device)).pooler_output
        return functional.normalize(embeddings.float())[: len(texts)].cpu()

    def contrasts(self, phrases: Sequence[Phrase], vocabulary: Vocabulary) -> tuple[Tensor, Tensor]:
        """Return two directions per phrase: the whole phrase, and its first word alone.

        Each is the phrase minus the mean of its siblings, which cancels all that they share.
        """

        def prompts(phrase: Phrase, word: str | None) -> tuple[str, ...]:
            return prompts_for(phrase, word, vocabulary)

        def rivals(phrase: Phrase) -> Iterable[str | None]:
            return phrase.siblings if len(phrase.siblings) > 1 else [None]

        texts = sorted({t for p in phrases for w in (p.word, *rivals(p)) for t in prompts(p, w)})
        embedded = dict(zip(texts, self.texts(texts), strict=True))

        def embed(phrase: Phrase, words: Iterable[str | None]) -> Tensor:
            rows = [[embedded[text] for text in prompts(phrase, word)] for word in words]
            return torch.stack([torch.stack(row) for row in rows]).mean(0)

        differences = [embed(p, [p.word]) - embed(p, rivals(p)) for p in phrases]
        whole = torch.stack([difference[0] for difference in differences])
        return whole, torch.stack([difference[1:].sum(0) for difference in differences])


def prompts_for(phrase: Phrase, word: str | None, vocabulary: Vocabulary) -> tuple[str, ...]:
    """Return the prompt for the whole phrase and then any for its word; None is no phrase."""
    subject = vocabulary.subject
    start = "a photo" if phrase.kind == "scene" else f"a photo of {subject}"
    whole = f"{start} with {word} {phrase.thing}".strip() + "." if word else f"{start}."
    if phrase.kind not in ("look", "detail"):
        return (whole,)
    noun = subject.removeprefix("a ").removeprefix("an ").replace("something", "object")
    word = word or ""
    return whole, f"a photo of a {word} {noun}.", word, f"{word} {vocabulary.surface or noun}"
