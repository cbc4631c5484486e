"""How an image-text model names looks and regions, and answers about whole photos."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from mcbm import maths
from mcbm.annotators.respondent import Proposal, Question
from mcbm.concepts.examples import Examples
from mcbm.discovery.regions import layout
from mcbm.features.regions import visibility
from mcbm.grounding.regions import RegionExamples
from mcbm.recipe import RECIPE
from mcbm.runtime.errors import McbmError
from mcbm.words.dense import region_embeddings
from mcbm.words.embedder import Embedder
from mcbm.words.parts import name_parts
from mcbm.words.vocabulary import RANDOM_WORDS, Phrase, Vocabulary, random_words

_PROPOSALS = 24


def suggest(
    embedder: Embedder, latents: Sequence[Examples], forbidden: Callable[[str], bool]
) -> list[list[Proposal]]:
    names = [text for text in embedder.vocabulary.texts if not forbidden(text)]
    if not names:
        raise McbmError("Every phrase of the vocabulary holds a class name. Add others.")
    scorer = embedder.scorer(names)
    # A word that the model cannot see varies over the photos no more than a random word.
    random_length = embedder.random_scorer(RANDOM_WORDS, 0).weight.norm(dim=1).median()
    seen = (random_length / scorer.weight.norm(dim=1) / RECIPE.paper.clearly_seen).clamp(max=1) ** 2
    scorer = replace(scorer, weight=scorer.weight * seen[:, None], bias=scorer.bias * seen)
    proposals = []
    for part in maths.chunks(len(latents), 256):
        fits = scorer(torch.stack([_contrast(embedder, latent) for latent in latents[part]]))
        fits = torch.where(fits > 0, fits * _presence(embedder, names, latents[part]), fits)
        for latent, fit in zip(latents[part], fits, strict=True):
            values, columns = fit.topk(min(len(names), _PROPOSALS + len(latent.rejected)))
            ranked = map(Proposal, (names[c] for c in columns.tolist()), values.tolist())
            proposals.append([p for p in ranked if p.name not in latent.rejected])
    return proposals


def _contrast(embedder: Embedder, latent: Examples) -> Tensor:
    """Return the embedding that a name should score highly: top photos minus the others."""

    def mean(rows: Tensor) -> Tensor:
        return embedder.embeddings[rows].mean(0) if len(rows) else embedder.mean

    # The mean of all training photos stands for the random ones, without their noise.
    return mean(latent.top) - RECIPE.paper.near_misses * (mean(latent.nearest) - embedder.mean)


def _presence(embedder: Embedder, names: Sequence[str], latents: Sequence[Examples]) -> Tensor:
    """Say from 0 to 1 how well each phrase matches a latent's photos, without any contrast.

    Sunflowers may have more "snout" than other flowers, and still have none.
    """
    phrases = embedder.vocabulary.lookup(names)
    photos = torch.stack([embedder.embeddings[latent.top].mean(0) for latent in latents])
    chance = photos @ embedder.whole(list(map(Phrase, random_words(RANDOM_WORDS, 0)))).T
    above = (photos @ embedder.whole(phrases).T - chance.mean(1, True)) / chance.std(1)[:, None]
    above = above.nan_to_num(0).clamp_min(0) + 0.5
    # A setting matches less even where it is right. If the other prompts name a subject and
    # its own does not, nothing can be told from that.
    scene = (
        RECIPE.paper.surely_present * 0.7
        if embedder.vocabulary.subject == Vocabulary.subject
        else 1e-9
    )
    enough = torch.tensor(
        [scene if p.kind == "scene" else RECIPE.paper.surely_present for p in phrases]
    )
    return (above / above.amax(1, True) / enough).clamp(max=1) ** 2


def answer(embedder: Embedder, questions: Sequence[Question]) -> list[Tensor]:
    if not questions:
        return []
    names = {name: i for i, name in enumerate({q.concept: 0 for q in questions})}
    scorer = embedder.scorer(list(names))
    answers, asked = [], torch.cat([question.rows for question in questions]).unique()
    embeddings = embedder.clip.photos(embedder.photos.take(asked.tolist()))
    for question in questions:
        of_concept = scorer.take(torch.tensor([names[question.concept]]))
        if len(question.references):
            like = embedder.calibrated(
                (embedder.embeddings[question.references] - embedder.mean).mean(0, True)
            )
            of_concept = embedder.calibrated(
                torch.lerp(of_concept.weight, like.weight, RECIPE.paper.references)
            )
        shown = embeddings[torch.searchsorted(asked, question.rows)]
        answers.append((2 * (of_concept(shown) - of_concept.threshold)).sigmoid()[:, 0])
    return answers


def name_regions(embedder: Embedder, shown: RegionExamples) -> dict[str, list[int]]:
    vocabulary, photos = embedder.vocabulary, embedder.photos.take(shown.rows.tolist())
    if not (shown.on_subject and vocabulary.has_sketch):
        return {}
    inside = region_embeddings(embedder.clip, photos, shown.masks, shown.view, photos)
    visible = visibility(shown.masks.flatten(2))
    typical = (inside * visible[..., None]).sum(0) / visible.sum(0)[:, None].clamp_min(1e-9)
    prompts = [f"a photo of the {part} of {vocabulary.subject}." for part in vocabulary.parts]
    texts = embedder.clip.texts(prompts) + embedder.clip.texts(list(vocabulary.parts))
    subject = slice(shown.on_subject)
    return name_parts(typical[subject] @ texts.T, layout(shown.masks[:, subject]), vocabulary)
