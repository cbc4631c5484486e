"""LF-CBM (Oikarinen et al., 2023): project the features onto an image-text model's similarities.

The published cut-offs are raw cosines of one CLIP model. Here each is measured from what the
same model gives for random words, so that they carry over to any other.
"""

from dataclasses import replace

import torch
from torch import Tensor

from mcbm import maths
from mcbm.annotators.llm.sentences import embed_locally
from mcbm.concepts.concept_set import ConceptSet
from mcbm.concepts.latents import fit_saliency
from mcbm.features.feature_set import FeatureSet
from mcbm.methods import candidates
from mcbm.methods.baseline import best_on_validation, scored
from mcbm.methods.study import Study
from mcbm.runtime.names import fold
from mcbm.store.stages import stage
from mcbm.words.embedder import Embedder
from mcbm.words.vocabulary import RANDOM_WORDS, random_words

MAX_LENGTH = 30
FAITHFUL = 0.45
"""The held-out cubed cosine that a concept must reach."""
_LIKE_A_CLASS = 0.85
_LIKE_EACH_OTHER = 0.90
_UNRELATED = 0.5  # where two unrelated texts are put on the scale of those two cut-offs
_STEPS = 1000
_CHECK_EVERY = 50
_ROWS = 50_000


estimate = candidates.estimate


def learn(study: Study) -> tuple[FeatureSet, ConceptSet]:
    features, annotators, settings = study.features, study.annotators, study.settings
    seen, cached = features.seen, study.cached
    classes, embedder = seen.dataset.classes, annotators.embedder(settings.annotator)
    names = candidates.candidates(annotators, classes, settings)
    options = []
    if names := [name for name in names if len(name) <= MAX_LENGTH]:
        texts, clip = [*names, *map(fold, classes)], embedder.clip
        vectors, random = clip.texts(texts), clip.texts(random_words(RANDOM_WORDS, 0))
        similarity = text_similarity(vectors, embed_locally(texts), random)
        unlike, distinct = filter_texts(similarity, len(names))
        shown = appears(embedder.embeddings[seen.dataset.train], vectors[: len(names)], random)
        seed = settings.seed + (study.replicate or 0)
        weight, fit = cached(fit_projection)(study.learning(seen), embedder, names, seed)
        faithful = fit > min(FAITHFUL, float(fit.median()))
        # All the filters; then without the one on near copies; then without the one on photos.
        for passed in (distinct & shown & faithful, unlike & shown & faithful, unlike & faithful):
            if kept := {name: name for name, ok in zip(names, passed, strict=True) if ok}:
                linear = weight[passed], torch.zeros(len(kept))
                options.append(scored(features, embedder, kept, linear))
    best = best_on_validation(options, seen, study)
    return features, replace(best, saliency=cached(fit_saliency)(seen))


def text_similarity(clip: Tensor, sentence: Tensor, random_clip: Tensor) -> Tensor:
    """Return 0.75 of the image-text model's rescaled cosine plus 0.25 of a sentence model's."""
    floor = float((random_clip @ random_clip.T).median())
    rescaled = _UNRELATED + (1 - _UNRELATED) * (clip @ clip.T - floor) / max(1 - floor, 1e-6)
    return 0.75 * rescaled + 0.25 * sentence @ sentence.T


def filter_texts(similarity: Tensor, concepts: int) -> tuple[Tensor, Tensor]:
    """Return which concepts are unlike every class, and which of those are also no near copy.

    `similarity` is among the concepts followed by the classes.
    """
    unlike = similarity[:concepts, concepts:].amax(1) < _LIKE_A_CLASS
    among, alive = similarity[:concepts, :concepts], unlike.clone()
    centrality = among.sum(1)
    for a, b in (among.triu(1) >= _LIKE_EACH_OTHER).nonzero().tolist():
        if alive[a] and alive[b]:
            alive[a if centrality[a] < centrality[b] else b] = False
    return unlike, alive


def appears(embeddings: Tensor, texts: Tensor, random_texts: Tensor) -> Tensor:
    """Say which texts match their five best photos better than the typical random word does."""
    both = torch.cat([texts, random_texts])
    rows = maths.top_rows(lambda part: embeddings[part] @ both.T, len(embeddings), 5)
    best = (embeddings[rows] * both[:, None]).sum(2).mean(1)
    return best[: len(texts)] > best[len(texts) :].median()


def cubed_cosine(a: Tensor, b: Tensor) -> Tensor:
    """Return, per column, the cosine of the centred and cubed values."""
    a, b = (maths.standardise(x) ** 3 for x in (a, b))
    return torch.cosine_similarity(a, b, dim=0)


@stage("projection")
def fit_projection(
    seen: FeatureSet, embedder: Embedder, names: list[str], seed: int
) -> tuple[Tensor, Tensor]:
    """Return the weight (K, D) that is best on validation photos, and its cubed cosines there."""
    features, embeddings, texts = seen.vectors, embedder.embeddings, embedder.clip.texts(names)
    rows, random, device = seen.dataset.used.nonzero()[:, 0], maths.generator(seed), seen.device
    train, held = rows[rows < seen.dataset.n_train], rows[rows >= seen.dataset.n_train]

    def load(rows: Tensor) -> tuple[Tensor, Tensor]:
        rows = rows[torch.randperm(len(rows), generator=random)[:_ROWS]]
        return features[rows].to(device), (embeddings[rows] @ texts.T).to(device)

    start = 2 * torch.rand(len(texts), features.shape[1], generator=random) - 1
    start /= features.shape[1] ** 0.5
    weight = start.to(device).requires_grad_()
    optimiser = torch.optim.Adam([weight], lr=1e-3)
    (x, target), (held_x, held_target) = load(train), load(held)
    best = start, cubed_cosine(held_x @ weight.detach().T, held_target).cpu()
    for step in range(1, _STEPS + 1):
        x, target = load(train) if len(train) > _ROWS else (x, target)
        with torch.enable_grad():
            optimiser.zero_grad()
            (-cubed_cosine(x @ weight.T, target).mean()).backward()
        optimiser.step()
        if step % _CHECK_EVERY == 0:
            fit = cubed_cosine(held_x @ weight.detach().T, held_target).cpu()
            if fit.mean() <= best[1].mean():
                break
            best = weight.detach().cpu().clone(), fit
    return best
