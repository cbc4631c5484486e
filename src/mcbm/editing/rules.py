"""A user's rules on which way a concept may count for a class."""

from dataclasses import replace

import torch

from mcbm.concepts.concept_set import ConceptSet
from mcbm.data.text import fold
from mcbm.errors import McbmError, nearest
from mcbm.model.concept import find_concept
from mcbm.model.layer import Layer

RULES = ("for", "against", "never", "free")


def with_rule(
    found: ConceptSet, name: str, label: str, rule: str, classes: list[str]
) -> ConceptSet:
    if rule not in RULES:
        raise McbmError(f"There is no rule {rule!r}. Choose from {', '.join(RULES)}.")
    alike = [label] if label in classes else [c for c in classes if fold(c) == fold(label)]
    if not alike:
        raise McbmError(f"There is no class {label!r}.{nearest(label, classes)}")
    concepts, k = list(found.concepts), find_concept(found.concepts, name)
    rules = concepts[k].rules | {alike[0]: rule}
    concepts[k] = replace(concepts[k], rules={c: own for c, own in rules.items() if own != "free"})
    return replace(found, concepts=concepts)


def under_rules(found: ConceptSet, classes: list[str]) -> Layer:
    """Return the layer with the user's rules in its costs, where they outrank the annotator's."""
    if not any(concept.rules for concept in found.concepts):
        return found.layer
    costs = found.layer.with_costs(len(classes)).costs
    assert costs is not None
    costs = costs.clone()
    for k, concept in enumerate(found.concepts):
        for label, rule in concept.rules.items():
            allowed = torch.tensor([rule == "for", rule == "against"])
            costs[k, :, classes.index(label)] = torch.where(allowed, 1, torch.inf)
    return replace(found.layer, costs=costs)
