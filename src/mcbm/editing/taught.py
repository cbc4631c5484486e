"""Concepts that are created, or corrected, by a user's answers."""

from collections.abc import Collection
from dataclasses import replace

import torch

from mcbm import progress
from mcbm.concepts.concept_set import Answers, ConceptSet, Held, Taught
from mcbm.concepts.corrections import excluded_by
from mcbm.concepts.learner import Learner
from mcbm.concepts.pointed import learn_from_points
from mcbm.concepts.spots import Spot
from mcbm.grounding.costs import costs_of
from mcbm.model.concept import Concept, Ref, joined_with
from mcbm.runtime.errors import McbmError
from mcbm.runtime.names import fold

_FEWEST_CHECKED = 3  # answers of each kind


def lesson_state(concept_set: ConceptSet, ref: Ref) -> tuple[int | None, Taught]:
    """Return the concept's place, if it exists, and what teaching it starts from.

    If no concept has the id, teaching continues from the answers given under the same name.
    """
    k = ref.find(concept_set.concepts)
    k = Ref("", ref.name).find(concept_set.concepts) if k is None else k
    concept = None if k is None else concept_set.concepts[k]
    name = concept.name if concept else ref.name
    live = {listed.id for listed in concept_set.concepts}
    gone = {
        fold(lesson.name): lesson for lesson in concept_set.taught.values() if lesson.id not in live
    }
    taught = concept_set.taught.get(concept.id) if concept else gone.get(fold(name))
    if concept and taught and not taught.dropped:
        return k, replace(taught, name=name)
    taught = taught or Taught("", name, {}, None, None)
    fresh = replace(taught, name=name, quality=None, dropped=False)
    if k is not None and concept:  # Only a name that was found in a place holds the concept there.
        region = concept.region if concept.admitted or concept.kind == "variant" else None
        base, held = concept_set.layer.take([k]), _held(concept_set, region)
        return k, replace(fresh, id=concept.id, base=base, held=held)
    names = enumerate(concept_set.region_names)
    region = next((r for r, title in names if title and fold(title) in ref.regions), None)
    id = taught.id or Concept(name, id=ref.id).among(concept_set.ids).id
    return None, replace(fresh, id=id, base=None, held=_held(concept_set, region))


def _held(concept_set: ConceptSet, region: int | None) -> Held:
    return None if region is None else joined_with(concept_set.region_names, region)


def teach(
    concept_set: ConceptSet,
    ref: Ref,
    answers: Answers,
    pages: dict[str, str],
    points: dict[str, Spot],
    learner: Learner,
) -> ConceptSet:
    """`pages` says on which each answer was given. One that only repeats keeps its first."""
    k, taught = lesson_state(concept_set, ref)
    earlier = {digest: answer for digest, answer in taught.answers.items() if digest not in answers}
    new = {d: page for d, page in pages.items() if (d, answers[d]) not in taught.answers.items()}
    pages = {digest: page for digest, page in taught.pages.items() if digest not in new} | new
    answers, hidden = earlier | answers, excluded_by(concept_set.corrections)
    points = {digest: spot for digest, spot in (taught.points | points).items() if answers[digest]}
    taught = replace(taught, answers=answers, pages=pages, points=points)
    usable = {digest: answer for digest, answer in taught.answers.items() if digest not in hidden}
    concept_set = replace(concept_set, taught=concept_set.taught | {taught.id: taught})
    if not len(learner.known(usable)[0]):  # Only "cannot tell", or photos that are gone.
        if k is None or taught.quality is None:
            return concept_set
        if taught.base is None:
            return without_concepts(concept_set, [k])
        return concept_set.placed(k, concept_set.concepts[k], taught.base)
    spots = [spot for digest, spot in points.items() if digest in usable]
    layer, region, quality, figures = (
        spots and learn_from_points(learner, usable, taught.rounds, spots)
    ) or learner.learn(usable, taught.rounds, taught.base, taught.held)
    concept_set.taught[taught.id] = replace(taught, quality=quality)
    fewest = min(quality.present, quality.absent)
    if concept_set.layer.floor is not None:
        layer = replace(layer, floor=torch.full_like(layer.bias, -1e6))
    if concept_set.layer.softness is not None:  # It keeps its degree, which tells classes apart.
        layer = replace(layer, softness=torch.zeros_like(layer.bias))
    seen = learner.seen
    costs = costs_of(layer, seen) if seen.regions else torch.ones(1, 2, len(seen.dataset.classes))
    layer = replace(layer, costs=costs if fewest or taught.base else costs + torch.inf)
    evidence = figures if fewest >= _FEWEST_CHECKED else None
    concept = Concept(taught.name, id=taught.id) if k is None else concept_set.concepts[k]
    concept = replace(concept.unchecked().judged(figures), evidence=evidence, region=region)
    return concept_set.placed(k, replace(concept, column=None, edited=True), layer)


def without_concepts(concept_set: ConceptSet, gone: Collection[int]) -> ConceptSet:
    """Remove the concepts at these places, and keep what they were taught."""
    rest = [k for k in range(len(concept_set.concepts)) if k not in gone]
    if not rest:
        raise McbmError("A model needs at least one concept, so not all can be dropped.")
    kept = {
        concept.id: replace(concept_set.taught[concept.id], name=concept.name, dropped=True)
        for concept in map(concept_set.concepts.__getitem__, gone)
        if concept.id in concept_set.taught
    }
    return replace(concept_set.take(rest), taught=concept_set.taught | kept)


def lessons_by_name(concept_set: ConceptSet) -> dict[str, Taught]:
    """Return what was taught, under the names that the concepts have now."""
    names, lessons = {c.id: c.name for c in concept_set.concepts}, dict[str, Taught]()
    for lesson in sorted(concept_set.taught.values(), key=lambda lesson: lesson.id in names):
        old = lessons.get(name := names.get(lesson.id, lesson.name), lesson)
        lessons[name] = replace(
            lesson, answers=old.answers | lesson.answers, pages=old.pages | lesson.pages
        )
    return lessons


def warn_of_one_sided(concept_set: ConceptSet) -> None:
    names = {concept.id: concept.name for concept in concept_set.concepts}
    for lesson in concept_set.taught.values():
        two_sided = lesson.quality and lesson.quality.present and lesson.quality.absent
        if not (lesson.dropped or lesson.base or two_sided):
            name = names.get(lesson.id, lesson.name)
            progress.warn(f"{name!r} needs both a present and an absent photo before it counts.")
