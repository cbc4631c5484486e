"""Concepts that are created, or corrected, by a user's answers."""

from collections.abc import Collection
from dataclasses import replace

import torch

from mcbm import progress
from mcbm.concepts.concept_set import Answers, ConceptSet, Held, Taught
from mcbm.editing.teaching import Learner
from mcbm.errors import McbmError
from mcbm.grounding.costs import costs_of
from mcbm.model.concept import Concept, Ref, joined_with
from mcbm.runtime.names import fold

_FEWEST_CHECKED = 3  # answers of each kind


def lesson_state(found: ConceptSet, ref: Ref) -> tuple[int | None, Taught]:
    """Return the concept's place, if it exists, and what teaching it starts from.

    Answers are about a name. So if no concept has the id, they go on from those of that name.
    """
    k = ref.find(found.concepts)
    k = Ref("", ref.name).find(found.concepts) if k is None else k
    concept = None if k is None else found.concepts[k]
    name = concept.name if concept else ref.name
    live = {own.id for own in found.concepts}
    gone = {fold(own.name): own for own in found.taught.values() if own.id not in live}
    taught = found.taught.get(concept.id) if concept else gone.get(fold(name))
    if concept and taught and not taught.dropped:
        return k, replace(taught, name=name)
    answers = taught.answers if taught else {}
    if k is not None and concept:  # Only a name that was found in a place holds the concept there.
        region = concept.region if concept.admitted or concept.kind == "variant" else None
        return k, Taught(concept.id, name, answers, found.layer.take([k]), _held(found, region))
    names = enumerate(found.region_names)
    place = next((r for r, own in names if own and f" {fold(own)} " in f" {fold(name)} "), None)
    id = taught.id if taught else Concept(name, id=ref.id).among(found.ids).id
    return None, Taught(id, name, answers, None, _held(found, place))


def _held(found: ConceptSet, region: int | None) -> Held:
    return None if region is None else joined_with(found.region_names, region)


def teach(found: ConceptSet, ref: Ref, answers: Answers, learner: Learner) -> ConceptSet:
    k, taught = lesson_state(found, ref)
    earlier = {digest: answer for digest, answer in taught.answers.items() if digest not in answers}
    taught = replace(taught, answers=earlier | answers)
    found = replace(found, taught=found.taught | {taught.id: taught})
    if not len(learner.known(taught.answers)[0]):  # Only "cannot tell", or photos that are gone.
        if k is None or taught.quality is None:
            return found
        if taught.base is None:
            return without_concepts(found, [k])
        return found.placed(k, found.concepts[k], taught.base)
    layer, region, quality, own, admitted = learner.learn(taught.answers, taught.base, taught.held)
    found.taught[taught.id] = replace(taught, quality=quality)
    fewest = min(quality.present, quality.absent)
    if found.layer.floor is not None:
        layer = replace(layer, floor=torch.full_like(layer.bias, -1e6))
    seen = learner.seen
    costs = costs_of(layer, seen) if seen.regions else torch.ones(1, 2, len(seen.dataset.classes))
    layer = replace(layer, costs=costs if fewest or taught.base else costs + torch.inf)
    evidence = own if fewest >= _FEWEST_CHECKED else None
    concept = Concept(taught.name, id=taught.id) if k is None else found.concepts[k]
    concept = replace(concept, evidence=evidence, admitted=admitted, region=region)
    return found.placed(k, replace(concept, column=None, edited=True), layer)


def without_concepts(found: ConceptSet, gone: Collection[int]) -> ConceptSet:
    """Their answers are kept."""
    rest = [k for k in range(len(found.concepts)) if k not in gone]
    if not rest:
        raise McbmError("A model needs at least one concept, so not all can be dropped.")
    kept = {
        own.id: replace(found.taught[own.id], name=own.name, dropped=True)
        for own in map(found.concepts.__getitem__, gone)
        if own.id in found.taught
    }
    return replace(found.take(rest), taught=found.taught | kept)


def answers_by_name(found: ConceptSet) -> dict[str, Answers]:
    names, answers = {concept.id: concept.name for concept in found.concepts}, dict[str, Answers]()
    for own in sorted(found.taught.values(), key=lambda own: own.id in names):
        name = names.get(own.id, own.name)
        answers[name] = answers.get(name, {}) | own.answers
    return answers


def warn_of_one_sided(found: ConceptSet) -> None:
    names = {concept.id: concept.name for concept in found.concepts}
    for own in found.taught.values():
        two_sided = own.quality and own.quality.present and own.quality.absent
        if not (own.dropped or own.base or two_sided):
            name = names.get(own.id, own.name)
            progress.warn(f"{name!r} needs both a present and an absent photo before it counts.")
