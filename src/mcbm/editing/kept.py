"""The patterns and variants that a person has worked on, which a later fit keeps as they are.

A named concept needs none of this: the later fit has one of the same name, and the same id.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

from mcbm.concepts.concept_set import ConceptSet
from mcbm.data.text import fold
from mcbm.editing.edits import Edit
from mcbm.features.feature_set import FeatureSet
from mcbm.grounding.costs import costs_of
from mcbm.model.concept import Concept
from mcbm.model.layer import Layer


def touched(draft: ConceptSet, edits: Sequence[Edit], edited: Sequence[Concept]) -> list[int]:
    """Return their places in the `draft`, of which the edits made the `edited` concepts."""
    ids = {own for edit in edits if edit.action != "drop" for own in edit.ids}
    ids |= {concept.id for concept in edited if concept.edited or concept.rules}
    taught = _taught(edits)
    return [
        k
        for k, concept in enumerate(draft.concepts)
        if concept.kind != "named" and (concept.id in ids or fold(concept.name) in taught)
    ]


def with_kept(
    found: ConceptSet,
    seen: FeatureSet,
    draft: ConceptSet,
    edits: Sequence[Edit],
    edited: Sequence[Concept],
) -> ConceptSet:
    """Put the touched concepts of an earlier `draft`, which has the same regions, first in `found`.

    One that still goes by its first name takes the place of a new concept of that name.
    """
    ids, names = {c.id for c in found.concepts}, {fold(c.name) for c in found.concepts}
    kept = [k for k in touched(draft, edits, edited) if draft.concepts[k].id not in ids]
    if not kept:
        return found
    in_use = _taught(edits) | {fold(c.name) for c in edited if c.kind != "named"}
    concepts = [replace(draft.concepts[k], column=None, latents=[]) for k in kept]
    for k, concept in enumerate(concepts):
        if fold(concept.name) in names - in_use:
            concepts[k] = replace(concept, name=f"{concept.name}, as it was")
    taken = {fold(concept.name) for concept in concepts}
    new = [k for k, concept in enumerate(found.concepts) if fold(concept.name) not in taken]
    layer = draft.layer.take(kept).with_softness(math.nan)
    return replace(
        found,
        concepts=[*concepts, *(found.concepts[k] for k in new)],
        layer=Layer.joined([replace(layer, costs=costs_of(layer, seen)), found.layer.take(new)]),
        patches=found.patches | _patches(draft, concepts),
    )


def _taught(edits: Sequence[Edit]) -> set[str]:
    return {fold(edit.new or "") for edit in edits if edit.action == "teach"}


def _patches(draft: ConceptSet, concepts: Sequence[Concept]) -> dict[str, dict[str, str]]:
    return {c.id: draft.patches[c.id] for c in concepts if c.id in draft.patches}
