"""The edit `teach`: a concept that is created, or corrected, by a user's answers."""

from dataclasses import replace

import torch

from mcbm import progress
from mcbm.concepts.concept_set import ConceptSet, Taught
from mcbm.data.text import fold
from mcbm.editing.teaching import Learner
from mcbm.errors import McbmError
from mcbm.grounding.costs import costs_of
from mcbm.model.concept import Concept, Evidence
from mcbm.model.layer import Layer
from mcbm.store.lessons import Answers

_FEWEST_CHECKED = 3  # answers of each kind


def lesson_state(found: ConceptSet, name: str) -> tuple[int | None, Taught]:
    """Return the concept of this name, if there is one, and what teaching it starts from."""
    names = [fold(concept.name) for concept in found.concepts]
    k, taught = (
        names.index(fold(name)) if fold(name) in names else None,
        found.taught.get(fold(name)),
    )
    if k is not None and taught and not taught.dropped:
        return k, taught
    answers = taught.answers if taught else {}
    if k is not None:  # Only a name that was found in a place holds the concept there.
        concept = found.concepts[k]
        region = concept.region if concept.admitted or concept.kind == "variant" else None
        return k, Taught(concept.name, answers, found.layer.take([k]), region)
    places = (
        r
        for r, own in enumerate(found.region_names)
        if own and f" {fold(own)} " in f" {fold(name)} "
    )
    return None, Taught(name, answers, None, next(places, None))


def teach(found: ConceptSet, name: str, answers: Answers, learner: Learner) -> ConceptSet:
    k, taught = lesson_state(found, name)
    earlier = {digest: answer for digest, answer in taught.answers.items() if digest not in answers}
    taught = replace(taught, answers=earlier | answers)
    found = replace(found, taught=found.taught | {fold(name): taught})
    if not len(learner.known(taught.answers)[0]):  # Only "cannot tell", or photos that are gone.
        if k is None or taught.quality is None:
            return found
        if taught.base is None and len(found.concepts) == 1:
            raise McbmError("A model needs at least one concept, so these answers must stay.")
        return _placed(found, k, found.concepts[k], taught.base)
    layer, region, quality, admitted = learner.learn(taught.answers, taught.base, taught.region)
    found.taught[fold(name)] = replace(taught, quality=quality)
    fewest = min(quality.present, quality.absent)
    if found.layer.floor is not None:
        layer = replace(layer, floor=torch.full_like(layer.bias, -1e6))
    seen = learner.seen
    costs = costs_of(layer, seen) if seen.regions else torch.ones(1, 2, len(seen.dataset.classes))
    layer = replace(layer, costs=costs if fewest or taught.base else costs + torch.inf)
    evidence = Evidence(quality.auc, None, True, False, True) if fewest >= _FEWEST_CHECKED else None
    concept = Concept(name).among(found.concepts) if k is None else found.concepts[k]
    concept = replace(concept, evidence=evidence, admitted=admitted, region=region)
    concept = replace(concept, column=None, edited=True)
    return _placed(found, k, concept, layer)


def _placed(found: ConceptSet, k: int | None, concept: Concept, layer: Layer | None) -> ConceptSet:
    """Put the concept in place of number `k`, or last. Without a layer it is removed."""
    count = len(found.concepts)
    order = [*range(count)]
    order[count if k is None else k : count if k is None else k + 1] = [count] * (layer is not None)
    concepts, joined = (
        [*found.concepts, concept],
        Layer.joined([found.layer, *filter(None, [layer])]),
    )
    return replace(found, concepts=[concepts[i] for i in order], layer=joined.take(order))


def warn_of_one_sided(found: ConceptSet) -> None:
    for taught in found.taught.values():
        quality = taught.quality
        if (
            not taught.dropped
            and not taught.base
            and not (quality and quality.present and quality.absent)
        ):
            progress.warn(
                f"{taught.name!r} needs both a present and an absent photo before it counts."
            )
