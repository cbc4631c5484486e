"""Merging concepts, adding one, and erasing some from the others."""

from dataclasses import replace

import torch
from torch import Tensor

from mcbm import maths, progress
from mcbm.concepts.concept_set import ConceptSet
from mcbm.editing.rules import merged_rules
from mcbm.editing.taught import without_concepts
from mcbm.model.layer import ConceptLayer, Layer, described
from mcbm.runtime.errors import McbmError

_STRAY = 0.1  # of a class
_HOME = 0.75  # of the highest share of any class that has a concept
_NEAR_COPY = 0.9  # correlation on training photos


def merged(
    concept_set: ConceptSet, chosen: list[int], name: str | None, train: maths.Rows
) -> ConceptSet:
    """Put their average last, with the first one's id.

    Its border is learned from where any of them is present. The average of their borders would
    miss most photos that have only one.
    """
    if len(chosen) < 2:
        raise McbmError("Merging needs at least two different concepts.")
    first, *_ = members = [concept_set.concepts[k] for k in chosen]
    concept = first.renamed(name) if name else replace(first, edited=True)
    doubts = (member.evidence for member in members if member.weak and not name)
    concept = replace(
        concept,
        rules=merged_rules(members),
        latents=[latent for member in members for latent in member.latents],
        evidence=next(doubts, None),
        admitted=False,
        former=None,
    )
    if len({member.region for member in members}) > 1:
        concept = replace(concept, region=None, look=None)
    parts = concept_set.layer.take(chosen)

    def any_present(rows: slice) -> Tensor:
        return (parts(train[rows]) > ConceptLayer(parts).border).any(1, keepdim=True).float()

    average = described(parts.averaged().standardised(train), train, any_present)
    return without_concepts(concept_set.placed(None, concept, average), chosen)


def joined(concept_set: ConceptSet, added: ConceptSet, id: str, train: maths.Rows) -> ConceptSet:
    sample = train[maths.sample_rows(len(train), maths.CHUNK)]
    likeness = torch.cosine_similarity(concept_set.layer(sample), added.layer(sample), dim=0)
    if likeness.max() > _NEAR_COPY:
        new, old = added.concepts[0].name, concept_set.concepts[int(likeness.argmax())].name
        progress.warn(
            f"{new!r} is a near copy of {old!r} "
            f"(correlation {likeness.max():.2f}), so it adds little. Undo it, or merge the two."
        )
    concept = replace(added.concepts[0], column=None, edited=True, id=id).among(concept_set.ids)
    if added.scorer is not None and concept_set.scorer is not None:
        concept = replace(concept, column=concept_set.held_out.concepts)
        concept_set = replace(
            concept_set,
            held_out=concept_set.held_out.beside(added.held_out),
            scorer=concept_set.scorer.beside(added.scorer),
        )
    return replace(
        concept_set,
        concepts=[*concept_set.concepts, concept],
        layer=Layer.joined([concept_set.layer, added.layer]),
    )


def erased(layer: Layer, dropped: Layer, features: maths.Rows, labels: Tensor) -> Layer:
    """Take out of every concept what comes and goes with the dropped ones within a class.

    Across classes, a shortcut goes along with all that is true of its class. Only photos of one
    class with and without it show its own effect, so its presence serves as an instrument. That
    must be the class that has it most: in any other, the detector may fire on something else.
    """
    rows = maths.sample_rows(len(features), 8 * maths.CHUNK)
    x, y = features[rows], labels[rows]
    present = (ConceptLayer(dropped).probability(dropped(x)) > 0.5).float()
    rates = maths.class_means(present, y)[y]
    # A few stray detections in a class, or a few misses, are the detector's own errors.
    if ((rates.amax(0) - 0.5).abs() >= 0.5 - _STRAY).any():
        raise McbmError(
            "The class in which a concept is most seen needs enough photos both with and without "
            "it, or its effect cannot be told from the class's. Use `mcbm inspect --remove`, add "
            "such photos, or drop without --erase."
        )
    instrument = (present - rates) * (rates >= _HOME * rates.amax(0))
    cause, effect = instrument.T @ dropped(x), instrument.T @ layer(x)
    carried = (torch.linalg.pinv(cause, rtol=0.2) @ effect).T
    return layer.minus(dropped, carried).standardised(features)
