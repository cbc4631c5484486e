"""Embeddings of concept names, to tell which of them mean the same."""

import json

import torch
from torch import Tensor
from torch.nn import functional

from mcbm import progress
from mcbm.annotators.asker import Asker
from mcbm.annotators.money import Price, price_of
from mcbm.annotators.server import RejectedError, Server
from mcbm.backbones import hub
from mcbm.config import LlmSettings
from mcbm.maths import chunks
from mcbm.store.answers import Answer
from mcbm.store.records import key

PAPER_EMBEDDER = "text-embedding-3-large"
LOCAL_EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
_PAPER_THRESHOLD = 0.98
_LOCAL_THRESHOLD = 0.98  # measured for this model: see docs/results.md
_BATCH = 64


def embed_names(
    names: list[str], domain: str | None, settings: LlmSettings, asker: Asker
) -> tuple[Tensor, float]:
    """Return unit embeddings, and the cosine above which two names are one concept."""
    texts = [f"This is a visual concept in the context of {domain or 'photos'}: {n}" for n in names]
    chosen = settings.embedder or f"openai:{PAPER_EMBEDDER}"
    remote = chosen.startswith("openai:")
    if remote and isinstance(asker.backend, Server):
        try:
            vectors = _remote(texts, chosen.removeprefix("openai:"), asker.backend, asker)
            return functional.normalize(vectors), settings.merge_threshold or _PAPER_THRESHOLD
        except RejectedError:
            if settings.embedder:
                raise
            progress.say(f"The server has no {PAPER_EMBEDDER}; merging with {LOCAL_EMBEDDER}.")
    vectors = embed_locally(texts, LOCAL_EMBEDDER if remote else chosen)
    return vectors, settings.merge_threshold or _LOCAL_THRESHOLD


def _remote(texts: list[str], model: str, server: Server, asker: Asker) -> Tensor:
    purse, price = asker.purse, price_of(model) or Price(asker.price.sent, 0)
    vectors = []
    for part in chunks(len(texts), _BATCH):
        request = key("embeddings", model, texts[part])
        if (answer := purse.store.get(request)) is None:
            most = sum(len(text.encode()) for text in texts[part])
            with purse.holding(price.of(most, 0)):
                found, tokens = server.embed(model, texts[part])
                answer = Answer(json.dumps(found), "", tokens, 0, price.of(tokens or most, 0))
                purse.charge(answer.usd)
                purse.store.put(request, answer)
        vectors += json.loads(answer.text)
    return torch.tensor(vectors, dtype=torch.float32)


@torch.inference_mode()
def embed_locally(texts: list[str], model: str = LOCAL_EMBEDDER) -> Tensor:
    """Mean-pool a sentence model's tokens."""
    with hub.fetching(model), hub.quiet_transformers() as transformers:
        tokenizer = transformers.AutoTokenizer.from_pretrained(model, trust_remote_code=False)
        net = transformers.AutoModel.from_pretrained(model, trust_remote_code=False)
    sums = []
    for part in chunks(len(texts), _BATCH):
        tokens = tokenizer(texts[part], padding=True, truncation=True, return_tensors="pt")
        sums.append((net(**tokens).last_hidden_state * tokens.attention_mask[..., None]).sum(1))
    return functional.normalize(torch.cat(sums).float())
