"""Preparing a new fit's concepts, so that every edit finds the concept that it was made for."""

import math
from collections.abc import Collection, Sequence
from dataclasses import replace

import torch

from mcbm import maths
from mcbm.concepts.concept_set import ConceptSet, numbering
from mcbm.editing.behaviour import Behaviour, likeness, pair_up
from mcbm.editing.edits import ConfirmName, Drop, Edit, Merge, Reject, Rename, Skip
from mcbm.features.feature_set import FeatureSet
from mcbm.grounding.costs import costs_of
from mcbm.model.concept import Concept, Ref
from mcbm.model.layer import Layer
from mcbm.runtime.names import fold

_PRECEDENCE = 0.25


def worked_on(edits: Sequence[Edit]) -> set[str]:
    """Return the ids of the concepts whose detectors the edits rest on."""
    resting = (edit for edit in edits if not isinstance(edit, Drop) or edit.erase)
    resting = (edit for edit in resting if not isinstance(edit, Reject | Skip))
    return {ref.id for edit in resting for ref in edit.refs}


def with_known_ids(
    concept_set: ConceptSet,
    seen: FeatureSet,
    earlier: Behaviour | None,
    edits: Sequence[Edit],
    reserved: Collection[str],
) -> tuple[ConceptSet, dict[str, str]]:
    """Give each `reserved` id to the concept that behaves as its owner did, or to none.

    A concept that repeats a dropped one gets its id, so that the drop applies; a second repeat is
    left out. Also return, by each concept's id, the id of the earlier one that it matches.
    """
    origins, nearest = dict[int, str](), dict[int, str]()
    if earlier:
        alike = likeness(earlier, Behaviour.of(concept_set, seen))
        # Of two earlier concepts that are near copies, the one that was worked on goes first.
        wanted = worked_on(edits)
        first = torch.tensor([concept_id in wanted for concept_id in earlier.ids])[:, None]
        pairs = pair_up(alike + _PRECEDENCE * first * (alike > 0))
        origins = {k: earlier.ids[j] for k, j in pairs.items()}
        nearest = {
            k: earlier.ids[column.argmax()] for k, column in enumerate(alike.T) if column.any()
        }
    dropped = [ref for edit in edits if isinstance(edit, Drop | Reject) for ref in edit.refs]
    concepts, held = dict[int, Concept](), set(origins.values())
    for k, concept in enumerate(concept_set.concepts):
        if (origin := origins.get(k)) and origin in reserved:
            concepts[k] = replace(concept, id=origin)
        elif not (again := _dropped_as(concept, origin or nearest.get(k), dropped)):
            concepts[k] = concept.among(reserved)
        elif again not in held:
            concepts[k] = replace(concept, id=again)
            held.add(again)
    concepts = concepts or {0: concept_set.concepts[0].among(reserved)}
    old_ids = {renumbered.id: concept_set.concepts[k].id for k, renumbered in concepts.items()}
    patches = {
        new: concept_set.patches[old] for new, old in old_ids.items() if old in concept_set.patches
    }
    layer = (
        concept_set.layer.take(list(concepts))
        if len(concepts) < len(concept_set.concepts)
        else concept_set.layer
    )
    concept_set = replace(
        concept_set, concepts=list(concepts.values()), layer=layer, patches=patches
    )
    return concept_set, {concepts[k].id: origin for k, origin in origins.items() if k in concepts}


def _dropped_as(concept: Concept, match: str | None, dropped: list[Ref]) -> str | None:
    """Return the id of the dropped concept that this one repeats, by behaviour or by name."""
    name = None if concept.is_pattern else fold(concept.name)
    return next((ref.id for ref in dropped if ref.id == match or fold(ref.name) == name), None)


def with_earlier_detectors(
    concept_set: ConceptSet, seen: FeatureSet, earlier: ConceptSet, edits: Sequence[Edit]
) -> ConceptSet:
    """Put in the concepts that were worked on, as an earlier fit of the same backbone had them."""
    wanted, sample = worked_on(edits), seen.train[maths.sample_rows(len(seen.train), 256)]
    renamed = {
        ref.id for e in edits if isinstance(e, Rename | Merge | ConfirmName) for ref in e.refs
    }
    for j, old in enumerate(earlier.concepts):
        if old.id not in wanted or not _can_run(
            detector := earlier.layer.take([j]), earlier, concept_set
        ):
            continue
        k = Ref.to(old).find(concept_set.concepts)
        same = k is not None and concept_set.concepts[k].name == old.name
        if same and torch.allclose(
            concept_set.layer.take([k or 0])(sample), detector(sample), atol=1e-3
        ):
            continue
        concept = replace(old, column=None, latents=[])
        if not _same_regions(earlier, concept_set):
            concept = replace(concept, region=None, look=None)
        others = [(i, c) for i, c in enumerate(concept_set.concepts) if i != k]
        namesake = next((i for i, c in others if fold(c.name) == fold(old.name)), None)
        if namesake is not None and (
            old.id in renamed or concept_set.concepts[namesake].id in wanted
        ):
            concept, namesake = replace(concept, name=f"{old.name}, as it was"), None
        concept_set = concept_set.placed(k, concept, _suited(detector, old, concept_set, seen))
        if namesake is not None:
            concept_set = concept_set.take(
                [i for i in range(len(concept_set.concepts)) if i != namesake]
            )
        patches = {old.id: earlier.patches[old.id]} if old.id in earlier.patches else {}
        concept_set = replace(concept_set, patches=concept_set.patches | patches)
    return concept_set


def _same_regions(earlier: ConceptSet, concept_set: ConceptSet) -> bool:
    return numbering(earlier.regions) == numbering(concept_set.regions)


def _can_run(detector: Layer, earlier: ConceptSet, concept_set: ConceptSet) -> bool:
    if (detector.floor is None) != (concept_set.layer.floor is None):
        return False
    windows = bool(concept_set.regions and concept_set.regions.windows)
    return all(
        _same_regions(earlier, concept_set) and (windows or group.place.kind != "windows")
        for group in detector.probes
    )


def _suited(detector: Layer, old: Concept, concept_set: ConceptSet, seen: FeatureSet) -> Layer:
    """Give it costs for the classes that there are now."""
    detector = replace(detector, costs=None)
    if concept_set.layer.softness is None:
        return replace(detector, softness=None)
    costs = costs_of(detector, seen)
    if old.is_pattern:
        costs[:, 1] = torch.inf
    return replace(detector, costs=costs).with_softness(math.nan)
