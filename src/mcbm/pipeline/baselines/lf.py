"""LF-CBM's stages."""

from collections.abc import Iterator

import torch
from torch import Tensor

from mcbm.annotators.embedding import RANDOM_WORDS
from mcbm.annotators.sentences import embed_locally
from mcbm.annotators.vocabulary import random_words
from mcbm.baselines import label_free
from mcbm.concepts.draft import Draft
from mcbm.data.text import fold
from mcbm.pipeline.baselines.method import Method


class LabelFree(Method):
    def drafts(self) -> Iterator[Draft]:
        work, dataset, clip = self.work, self.dataset, self.clip.clip
        names = [name for name in self.concept_set() if len(name) <= label_free.MAX_LENGTH]
        if not names:
            return
        texts = [*names, *map(fold, dataset.classes)]
        vectors, random = clip.texts(texts), clip.texts(random_words(RANDOM_WORDS, 0))
        similarity = label_free.text_similarity(vectors, embed_locally(texts), random)
        unlike, distinct = label_free.filter_texts(similarity, len(names))
        vectors, embeddings = vectors[: len(names)], self.clip.embeddings
        appears = label_free.appears(embeddings[dataset.train], vectors, random)

        rows = torch.arange(dataset.seen.stop)
        train = rows[dataset.train] if work.keep is None else rows[dataset.train][work.keep]
        seed = self.settings.seed + (work.replicate or 0)
        weight, fit = work.stage(
            "projection",
            (clip.identity, names, train, seed),
            tuple[Tensor, Tensor],
            lambda: label_free.fit_projection(
                self.view.features, embeddings, vectors, train, rows[dataset.val], seed, work.device
            ),
        )
        faithful = fit > min(label_free.FAITHFUL, float(fit.median()))
        # All the filters; then without the one on near copies; then without the one on photos.
        for keep in (distinct & appears & faithful, unlike & appears & faithful, unlike & faithful):
            if kept := [name for name, ok in zip(names, keep, strict=True) if ok]:
                yield self.scored_draft(kept, kept, weight[keep], torch.zeros(len(kept)), False)
