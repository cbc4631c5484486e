"""A user's corrections, kept as a list that is replayed on whatever was fitted."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Literal

import torch
from torch import Tensor

from mcbm import maths
from mcbm.annotators.embedding.vocabulary import MAX_NAME_LENGTH
from mcbm.concepts.class_names import ClassNames
from mcbm.concepts.concept_set import ConceptSet
from mcbm.data.dataset import Dataset
from mcbm.data.text import fold
from mcbm.errors import McbmError
from mcbm.model.bottleneck import Concept, find_concept
from mcbm.model.layer import ConceptLayer, Layer

_STRAY = 0.1  # of a class


@dataclass(frozen=True)
class Edit:
    action: Literal["rename", "drop", "merge", "add"]
    names: list[str] = field(default_factory=list)
    """The concepts that it acts on."""
    new: str | None = None
    erase: bool = False
    examples: list[str] = field(default_factory=list)
    """The files, in the run's own folder of examples, that define an added concept."""

    def __str__(self) -> str:
        words = [self.action, ", ".join(map(repr, self.names)), "and erase" * self.erase]
        return " ".join(
            filter(None, [*words, self.new and f"{'as ' * bool(self.names)}{self.new!r}"])
        )


def apply_edit(
    found: ConceptSet,
    edit: Edit,
    dataset: Dataset,
    features: Tensor,
    learn: Callable[[Edit], ConceptSet],
) -> ConceptSet:
    """Return the edited concepts. `learn` makes the one concept that an edit adds."""
    chosen = list(dict.fromkeys(find_concept(found.concepts, name) for name in edit.names))
    others = [k for k in range(len(found.concepts)) if k not in chosen]
    rest, train = [found.concepts[k] for k in others], features[dataset.train]
    if edit.new is not None:
        _check_name(edit.new, rest, dataset.classes)
    if edit.action == "add":
        return _with(found, learn(edit))
    first = found.concepts[chosen[0]]
    # The evidence was for the old name.
    named = replace(first, name=edit.new or first.name, evidence=None, edited=True)
    if edit.new:
        named = replace(named, look=None, unnamed=False)
    if edit.action == "rename":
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
    doubts = [concept.evidence for concept in members if concept.weak and not edit.new]
    latents = [latent for concept in members for latent in concept.latents]
    named = replace(named, latents=latents, evidence=doubts[0] if doubts else None)
    if len({concept.region for concept in members}) > 1:
        named = replace(named, region=None, look=None)
    merged = found.layer.take(chosen).averaged().standardised(train)
    return replace(found, concepts=[*rest, named], layer=Layer.joined([layer, merged]))


def _check_name(name: str, others: list[Concept], classes: list[str]) -> None:
    if not 0 < len(name) <= MAX_NAME_LENGTH:
        raise McbmError(f"A concept's name must have 1 to {MAX_NAME_LENGTH} characters.")
    if any(fold(name) == fold(concept.name) for concept in others):
        raise McbmError(f"There already is a concept {name!r}. Merge them, or use another name.")
    if ClassNames(classes).is_class(name):
        raise McbmError(f"{name!r} is a class name, which explains nothing. Say what is seen.")


def _with(found: ConceptSet, added: ConceptSet) -> ConceptSet:
    concept = replace(added.concepts[0], column=None, edited=True)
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
