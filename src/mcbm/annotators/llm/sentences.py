"""Embeddings of concept names, to tell which of them mean the same."""

import json
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from mcbm import progress
from mcbm.annotators.llm.budget import Price, price_of
from mcbm.annotators.llm.client import Client, RejectedError
from mcbm.annotators.llm.local import LocalModel
from mcbm.annotators.respondent import Cost, Unasked
from mcbm.backbones import hub
from mcbm.config import LlmSettings
from mcbm.maths import chunks
from mcbm.store.answers import Answer
from mcbm.store.records import key

PAPER_EMBEDDER = "text-embedding-3-large"
LOCAL_EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
_PAPER_THRESHOLD = 0.98
# Of 40 model-written pairs, this merges 9 of 20 rewordings, and none of 20 that differ in meaning.
_LOCAL_THRESHOLD = 0.98
_BATCH = 64


def embed_names(
    names: list[str], domain: str | None, settings: LlmSettings, client: Client
) -> tuple[Tensor, float]:
    """Return unit embeddings, and the cosine above which two names are one concept."""
    texts = [f"This is a visual concept in the context of {domain or 'photos'}: {n}" for n in names]
    chosen = settings.embedder or f"openai:{PAPER_EMBEDDER}"
    remote = chosen.startswith("openai:")
    if remote:
        try:
            vectors = _remote(texts, chosen.removeprefix("openai:"), client)
            return functional.normalize(vectors), settings.merge_threshold or _PAPER_THRESHOLD
        except RejectedError:
            if settings.embedder and client.backend.host != LocalModel.host:
                raise
            progress.say(f"{chosen} is not available; merging with {LOCAL_EMBEDDER}.")
    vectors = embed_locally(texts, LOCAL_EMBEDDER if remote else chosen)
    return vectors, settings.merge_threshold or _LOCAL_THRESHOLD


def _remote(texts: list[str], model: str, client: Client) -> Tensor:
    budget, price = client.budget, price_of(model) or Price(client.price.sent, 0)
    vectors = []
    for part in chunks(len(texts), _BATCH):
        request = key("embeddings", model, texts[part])
        if (answer := budget.store.get(request)) is None:
            most = sum(len(text.encode()) for text in texts[part])
            if budget.dry:
                raise Unasked(Cost(1, most, 0, price.of(most, 0)))
            with budget.holding(partial(price.of, most, 0)):
                embedded, tokens = client.backend.embed(model, texts[part])
                answer = Answer(json.dumps(embedded), "", tokens, 0, price.of(tokens or most, 0))
                budget.charge(answer.usd)
                budget.store.put(request, answer)
        vectors += json.loads(answer.text)
    return torch.tensor(vectors, dtype=torch.float32)


@torch.inference_mode()
def embed_locally(texts: list[str], model: str = LOCAL_EMBEDDER) -> Tensor:
    """Mean-pool a sentence model's tokens."""
    tokenizer, net = hub.pretrained("AutoTokenizer", model), hub.pretrained("AutoModel", model)
    sums = []
    for part in chunks(len(texts), _BATCH):
        tokens = tokenizer(texts[part], padding=True, truncation=True, return_tensors="pt")
        sums.append((net(**tokens).last_hidden_state * tokens.attention_mask[..., None]).sum(1))
    return functional.normalize(torch.cat(sums).float())
