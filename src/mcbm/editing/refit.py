"""Preparing a new fit's concepts, so that every edit finds the concept that it was made for."""

import math
from collections.abc import Collection, Sequence
from dataclasses import replace

import torch

from mcbm import maths
from mcbm.concepts.concept_set import ConceptSet, numbering
from mcbm.editing.behaviour import Behaviour, likeness, pair_up
from mcbm.editing.edits import Drop, Edit, Merge, Rename
from mcbm.features.feature_set import FeatureSet
from mcbm.grounding.costs import costs_of
from mcbm.model.concept import Concept, Ref
from mcbm.model.layer import Layer
from mcbm.runtime.names import fold

_PRECEDENCE = 0.25


def worked_on(edits: Sequence[Edit]) -> set[str]:
    """Return the ids of the concepts whose detectors the edits rest on."""
    resting = (edit for edit in edits if not isinstance(edit, Drop) or edit.erase)
    return {own.id for edit in resting for own in edit.refs}


def with_known_ids(
    found: ConceptSet,
    seen: FeatureSet,
    earlier: Behaviour | None,
    edits: Sequence[Edit],
    reserved: Collection[str],
) -> tuple[ConceptSet, dict[str, str]]:
    """Give each `reserved` id to the concept that behaves as its owner did, or to none.

    What is a dropped concept again is left out, unless it takes that one's id. Also return, by
    each concept's id, that of the earlier one that it matches.
    """
    origins, nearest = dict[int, str](), dict[int, str]()
    if earlier:
        alike = likeness(earlier, Behaviour.of(found, seen))
        # Of two earlier concepts that are near copies, the one that was worked on goes first.
        wanted = worked_on(edits)
        first = torch.tensor([own in wanted for own in earlier.ids])[:, None]
        pairs = pair_up(alike + _PRECEDENCE * first * (alike > 0))
        origins = {k: earlier.ids[j] for k, j in pairs.items()}
        nearest = {k: earlier.ids[own.argmax()] for k, own in enumerate(alike.T) if own.any()}
    dropped = [own for edit in edits if isinstance(edit, Drop) for own in edit.refs]
    concepts, held = dict[int, Concept](), set(origins.values())
    for k, concept in enumerate(found.concepts):
        if (origin := origins.get(k)) and origin in reserved:
            concepts[k] = replace(concept, id=origin)
        elif not (again := _dropped_as(concept, origin or nearest.get(k), dropped)):
            concepts[k] = concept.among(reserved)
        elif again not in held:
            concepts[k] = replace(concept, id=again)
            held.add(again)
    concepts = concepts or {0: found.concepts[0].among(reserved)}
    old_ids = {own.id: found.concepts[k].id for k, own in concepts.items()}
    patches = {new: found.patches[old] for new, old in old_ids.items() if old in found.patches}
    layer = found.layer.take(list(concepts)) if len(concepts) < len(found.concepts) else found.layer
    found = replace(found, concepts=list(concepts.values()), layer=layer, patches=patches)
    return found, {concepts[k].id: origin for k, origin in origins.items() if k in concepts}


def _dropped_as(concept: Concept, match: str | None, dropped: list[Ref]) -> str | None:
    """A named concept stands for its name, so a name that was dropped is not brought back."""
    name = None if concept.is_pattern else fold(concept.name)
    return next((own.id for own in dropped if own.id == match or fold(own.name) == name), None)


def with_earlier_detectors(
    found: ConceptSet, seen: FeatureSet, earlier: ConceptSet, edits: Sequence[Edit]
) -> ConceptSet:
    """Put in the concepts that were worked on, as an earlier fit of the same backbone had them."""
    wanted, sample = worked_on(edits), seen.train[maths.sample_rows(len(seen.train), 256)]
    renamed = {own.id for e in edits if isinstance(e, Rename | Merge) for own in e.refs}
    for j, old in enumerate(earlier.concepts):
        if old.id not in wanted or not _can_run(
            detector := earlier.layer.take([j]), earlier, found
        ):
            continue
        k = Ref.to(old).find(found.concepts)
        same = k is not None and found.concepts[k].name == old.name
        if same and torch.allclose(found.layer.take([k or 0])(sample), detector(sample), atol=1e-3):
            continue
        concept = replace(old, column=None, latents=[])
        if not _same_regions(earlier, found):
            concept = replace(concept, region=None, look=None)
        others = [(i, c) for i, c in enumerate(found.concepts) if i != k]
        namesake = next((i for i, c in others if fold(c.name) == fold(old.name)), None)
        if namesake is not None and (old.id in renamed or found.concepts[namesake].id in wanted):
            concept, namesake = replace(concept, name=f"{old.name}, as it was"), None
        found = found.placed(k, concept, _suited(detector, old, found, seen))
        if namesake is not None:
            found = found.take([i for i in range(len(found.concepts)) if i != namesake])
        patches = {old.id: earlier.patches[old.id]} if old.id in earlier.patches else {}
        found = replace(found, patches=found.patches | patches)
    return found


def _same_regions(earlier: ConceptSet, found: ConceptSet) -> bool:
    return numbering(earlier.regions) == numbering(found.regions)


def _can_run(detector: Layer, earlier: ConceptSet, found: ConceptSet) -> bool:
    if (detector.floor is None) != (found.layer.floor is None):
        return False
    if detector.probes is None:
        return True
    windows = bool(found.regions and found.regions.windows)
    return _same_regions(earlier, found) and (windows or bool((detector.probes.region >= 0).all()))


def _suited(detector: Layer, old: Concept, found: ConceptSet, seen: FeatureSet) -> Layer:
    """Give it costs for the classes that there are now."""
    detector = replace(detector, costs=None)
    if found.layer.softness is None:
        return replace(detector, softness=None)
    costs = costs_of(detector, seen)
    if old.is_pattern:
        costs[:, 1] = torch.inf
    return replace(detector, costs=costs).with_softness(math.nan)
