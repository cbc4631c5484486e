"""A user's corrections, kept as a list that is replayed on whatever was fitted."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

import torch
from torch import Tensor

from mcbm import maths, progress
from mcbm.concepts.class_names import check_name
from mcbm.concepts.concept_set import ConceptSet
from mcbm.concepts.corrections import Correction, corrected
from mcbm.concepts.pattern import Pattern
from mcbm.data.text import MAX_NAME_LENGTH, fold
from mcbm.editing.rules import with_rule
from mcbm.editing.taught import teach
from mcbm.editing.teaching import Learner
from mcbm.errors import McbmError, some
from mcbm.features.feature_set import FeatureSet
from mcbm.model.concept import Concept, find_concept
from mcbm.model.layer import ConceptLayer, Layer
from mcbm.store.lessons import Answers

_STRAY = 0.1  # of a class
_NEAR_COPY = 0.9  # correlation on training photos


@dataclass(frozen=True)
class Edit:
    action: Literal[
        "rename",
        "drop",
        "merge",
        "add",
        "teach",
        "rule",
        "name-region",
        "remove",
        "relabel",
        "exclude",
    ]
    names: list[str] = field(default_factory=list)
    """The concepts that it acts on."""
    new: str | None = None
    erase: bool = False
    examples: list[str] = field(default_factory=list)
    """The files, in the run's own folder of examples, that define an added concept."""
    answers: Answers = field(default_factory=dict)
    lesson: str | None = None
    """The id under which those answers are stored."""
    rule: tuple[str, str] | None = None
    """A class, and one of `rules.RULES`."""
    region: int | None = None
    numbering: str | None = None
    """If it holds a region's number: the regions that the number belongs to."""
    pattern: Pattern | None = None
    photos: list[Correction] = field(default_factory=list)
    ids: list[str] = field(default_factory=list)
    """Those of the concepts in `names`."""
    every_pattern: bool = False
    """Whether it dropped all patterns, and so also drops those of a later fit."""

    def __str__(self) -> str:
        if self.pattern:
            return f"remove a shortcut of {self.pattern.label!r}"
        if self.photos:
            named = (own.name + f" as {own.label!r}" * bool(own.label) for own in self.photos)
            return f"{self.action} {some(named, 3)}"
        words = [self.action, ", ".join(map(repr, self.names)), "and erase" * self.erase]
        words += [] if self.region is None else [f"{self.region + 1} as"]
        words += [self.new and f"{'as ' * bool(self.names)}{self.new!r}"] if self.new else []
        words += [f"with {len(self.answers)} answers"] * bool(self.answers)
        words += [f"and {self.rule[0]!r}: {self.rule[1]}"] if self.rule else []
        return " ".join(filter(None, words))

    def tied_to(self, found: ConceptSet) -> "Edit":
        """Note what the names and the region's number mean now."""
        ids = [found.concepts[find_concept(found.concepts, name)].id for name in self.names]
        patterns = {concept.id for concept in found.concepts if concept.is_pattern}
        return replace(
            self,
            ids=ids,
            numbering=None if self.region is None else _numbering(found),
            every_pattern=self.action == "drop" and bool(patterns) and patterns <= set(ids),
        )

    def followed_to(self, concepts: Sequence[Concept]) -> "Edit":
        """Return it with the names that its concepts have among these.

        If a concept is gone, one of the same name takes its place; but no pattern, whose name is
        only a number. A drop goes on without those that have no match.
        """
        known = {concept.id: concept.name for concept in concepts}
        names = [concept.name for concept in concepts if concept.is_pattern] * self.every_pattern
        fault = None
        for name, own in itertools.zip_longest(self.names, self.ids):
            try:
                alike = concepts[find_concept(concepts, known.get(own, name))]
                if own and own != alike.id and alike.is_pattern:
                    raise McbmError(f"{name!r} was a pattern of another fit.")
                names.append(alike.name)
            except McbmError as error:
                fault = error
        if fault and not (self.action == "drop" and (names or self.every_pattern)):
            raise fault
        return replace(self, names=names)


def _numbering(found: ConceptSet) -> str | None:
    return found.regions.numbering if found.regions else None


def apply_edit(
    found: ConceptSet,
    edit: Edit,
    features: FeatureSet,
    learn: Callable[[Edit], ConceptSet],
    learner: Learner,
) -> ConceptSet:
    """Return the edited concepts. `learn` makes the one concept that an edit adds."""
    if edit.numbering and not edit.every_pattern and edit.numbering != _numbering(found):
        raise McbmError("Its numbers are those of another fit's regions.")
    edit = edit.followed_to(found.concepts)
    if edit.photos:
        corrected(features.dataset, corrections := [*found.corrections, *edit.photos])
        return replace(found, corrections=corrections)
    if edit.action == "teach":
        return teach(found, edit.new or "", edit.answers, learner)
    if edit.region is not None:
        return _region_named(found, edit.region, edit.new or "")
    if edit.rule:
        return with_rule(found, edit.names[0], *edit.rule, features.dataset.classes)
    renamed = {edit.names[0]: edit.new or ""} if edit.action == "rename" else {}
    return _answers_follow(_changed(found, edit, features, learn), renamed, edit.names)


def _answers_follow(
    found: ConceptSet, renamed: dict[str, str], gone: Sequence[str] = ()
) -> ConceptSet:
    """Move answers to their concept's new name. Those of a concept that is gone are kept."""
    old = {
        name: replace(own, dropped=own.dropped or name in map(fold, gone))
        for name, own in found.taught.items()
    }
    moved = {
        fold(new): replace(found.taught[fold(name)], name=new)
        for name, new in renamed.items()
        if old.pop(fold(name), None)
    }
    for name, own in moved.items():
        earlier = old[name].answers if name in old else {}
        old[name] = replace(own, answers=earlier | own.answers)
    return replace(found, taught=old)


def _region_named(found: ConceptSet, region: int, name: str) -> ConceptSet:
    names = list(found.region_names)
    if not 0 <= region < len(names):
        known = f"They run from 1 to {len(names)}." if names else "The run is not grounded."
        raise McbmError(f"There is no region {region + 1}. {known}")
    if not 0 < len(name) <= MAX_NAME_LENGTH:
        raise McbmError(f"A region's name must have 1 to {MAX_NAME_LENGTH} characters.")
    names[region], renamed = name, {}
    own = [concept for concept in found.concepts if concept.region == region and concept.look]
    taken = {fold(concept.name) for concept in found.concepts if concept not in own}
    for concept in own:
        options = (f"{concept.look} {name}{f', {n}' * (n > 1)}" for n in itertools.count(1))
        renamed[concept.name] = next(option for option in options if fold(option) not in taken)
        taken.add(fold(renamed[concept.name]))
    concepts = [replace(c, name=renamed.get(c.name, c.name)) for c in found.concepts]
    return _answers_follow(replace(found, concepts=concepts, region_names=names), renamed)


def _changed(
    found: ConceptSet, edit: Edit, features: FeatureSet, learn: Callable[[Edit], ConceptSet]
) -> ConceptSet:
    """Rename, drop, merge or add."""
    chosen = list(dict.fromkeys(find_concept(found.concepts, name) for name in edit.names))
    others = [k for k in range(len(found.concepts)) if k not in chosen]
    rest, train, dataset = [found.concepts[k] for k in others], features.train, features.dataset
    if edit.new is not None:
        check_name(edit.new, rest, dataset.classes)
    if edit.action == "add":
        return _with(found, learn(edit), train)
    if not chosen:
        return found
    first = found.concepts[chosen[0]]
    if edit.action == "rename":
        named = first.renamed(edit.new or "", fold(first.name) in found.taught)
        return replace(found, concepts=[named if c is first else c for c in found.concepts])
    layer = found.layer.take(others)
    if edit.action == "drop":
        if not others:
            raise McbmError("A model needs at least one concept, so not all can be dropped.")
        if edit.erase:
            layer = _erased(layer, found.layer.take(chosen), train, dataset.labels[dataset.train])
        return replace(found, concepts=rest, layer=layer)
    if len(chosen) < 2:
        raise McbmError("Merging needs at least two different concepts.")
    members = [found.concepts[k] for k in chosen]
    named = first.renamed(edit.new) if edit.new else replace(first, edited=True, admitted=False)
    doubts = [concept.evidence for concept in members if concept.weak and not edit.new]
    latents = [latent for concept in members for latent in concept.latents]
    rules = {c: rule for concept in reversed(members) for c, rule in concept.rules.items()}
    named = replace(named, rules=rules, latents=latents, evidence=doubts[0] if doubts else None)
    if len({concept.region for concept in members}) > 1:
        named = replace(named, region=None, look=None)
    merged = found.layer.take(chosen).averaged().standardised(train)
    return replace(found, concepts=[*rest, named], layer=Layer.joined([layer, merged]))


def _with(found: ConceptSet, added: ConceptSet, train: Tensor) -> ConceptSet:
    sample = train[maths.sample_rows(len(train), maths.CHUNK)]
    likeness = torch.cosine_similarity(found.layer(sample), added.layer(sample), dim=0)
    if likeness.max() > _NEAR_COPY:
        new, old = added.concepts[0].name, found.concepts[int(likeness.argmax())].name
        progress.warn(
            f"{new!r} is a near copy of {old!r} "
            f"(correlation {likeness.max():.2f}), so it adds little. Undo it, or merge the two."
        )
    concept = replace(added.concepts[0], column=None, edited=True).among(found.concepts)
    if added.scorer is not None and found.scorer is not None:
        concept = replace(concept, column=found.held_out.concepts)
        found = replace(
            found,
            held_out=found.held_out.beside(added.held_out),
            scorer=found.scorer.beside(added.scorer),
        )
    return replace(
        found, concepts=[*found.concepts, concept], layer=Layer.joined([found.layer, added.layer])
    )


def _erased(layer: Layer, dropped: Layer, features: Tensor, labels: Tensor) -> Layer:
    """Take out of every concept what comes and goes with the dropped ones within a class.

    Across classes, a shortcut goes along with all that is true of its class. Only photos of one
    class with and without it show its own effect, so its presence serves as an instrument.
    """
    rows = maths.sample_rows(len(features), 8 * maths.CHUNK)
    x, y = features[rows], labels[rows]
    present = (ConceptLayer(dropped).probability(dropped(x)) > 0.5).float()
    sums = torch.zeros(int(y.max()) + 1, present.shape[1]).index_add_(0, y, present)
    rates = (sums / torch.bincount(y).clamp_min(1)[:, None])[y]
    # A few stray detections in a class, or a few misses, are the detector's own errors.
    instrument = (present - rates) * ((rates - 0.5).abs() < 0.5 - _STRAY)
    if not instrument.any():
        raise McbmError(
            "No class has enough photos both with and without these concepts, so their effect "
            "cannot be told from the class's. Add such photos, or drop without --erase."
        )
    cause, effect = instrument.T @ dropped(x), instrument.T @ layer(x)
    carried = (torch.linalg.pinv(cause, rtol=0.2) @ effect).T
    return layer.minus(dropped, carried).standardised(features)
