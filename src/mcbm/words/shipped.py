"""SigLIP base's embeddings of the built-in vocabularies' prompts, which ship with the package.

SigLIP needs every prompt padded to 64 tokens, so three prompts cost as much as a photo.
`python -m tools.embed_phrases` writes the file.
"""

from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional

from mcbm.store import records

FILE = Path(__file__).parent / "vocabularies" / "embeddings.safetensors"


@dataclass(frozen=True)
class Packed:
    """A byte a value, which keeps the cosine of centred embeddings above 0.999."""

    model: str
    texts: list[str]
    codes: Tensor
    mean: Tensor
    step: Tensor

    @classmethod
    def of(cls, net: nn.Module, texts: list[str], vectors: Tensor) -> "Packed":
        mean = vectors.mean(0)
        step = (vectors - mean).abs().amax(0) / 127
        return cls(_mark(net), texts, ((vectors - mean) / step).round().to(torch.int8), mean, step)


def embeddings(net: nn.Module) -> dict[str, Tensor]:
    """Return them by prompt; none if they are of other weights."""
    if records.peek(FILE, "model") != _mark(net):
        return {}
    packed = records.load(FILE, Packed)
    vectors = functional.normalize(packed.codes * packed.step + packed.mean)
    return dict(zip(packed.texts, vectors, strict=True))


def _mark(net: nn.Module) -> str:
    """Hash a few values of every weight, also of the text encoder, which is not kept."""
    values = [weight.flatten()[:16] for weight in net.parameters()]
    return records.key(values, getattr(net, "text_mark", None))
