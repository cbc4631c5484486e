"""A user's rules on which way a concept may count for a class."""

from dataclasses import replace

import torch

from mcbm import progress
from mcbm.concepts.concept_set import ConceptSet
from mcbm.data.dataset import Dataset
from mcbm.model.concept import Concept
from mcbm.model.layer import Layer
from mcbm.runtime.errors import McbmError, nearest
from mcbm.runtime.names import spelled_as

RULES = ("for", "against", "never", "free")


def with_rule(concept_set: ConceptSet, k: int, label: str, rule: str, data: Dataset) -> ConceptSet:
    classes = data.classes
    if rule not in RULES:
        raise McbmError(f"There is no rule {rule!r}. Choose from {', '.join(RULES)}.")
    if (label := spelled_as(label, classes)) not in classes:
        raise McbmError(f"There is no class {label!r}.{nearest(label, classes)}")
    if classes.index(label) == data.normal and rule in ("for", "never"):
        raise McbmError(
            f"{label!r} is the normal class: every concept in use counts against it. Give the rule "
            "for another class, or drop the concept."
        )
    concepts = list(concept_set.concepts)
    rules = concepts[k].rules | {label: rule}
    concepts[k] = replace(
        concepts[k], rules={c: kept for c, kept in rules.items() if kept != "free"}
    )
    return replace(concept_set, concepts=concepts)


def merged_rules(members: list[Concept]) -> dict[str, str]:
    """Keep every member's rules. Two that conflict become "never", which obeys both."""
    rules: dict[str, str] = {}
    for label, rule in (item for concept in members for item in concept.rules.items()):
        if rules.setdefault(label, rule) != rule:
            rules[label] = "never"
            progress.warn(
                f"The merged concepts have different rules for {label!r}. To obey both, the new "
                "one never counts for or against it."
            )
    return rules


def under_rules(concept_set: ConceptSet, classes: list[str]) -> Layer:
    """Return the layer with the user's rules in its costs, where they outrank the annotator's."""
    if not any(concept.rules for concept in concept_set.concepts):
        return concept_set.layer
    costs = concept_set.layer.with_costs(len(classes)).costs
    assert costs is not None
    costs = costs.clone()
    for k, concept in enumerate(concept_set.concepts):
        for label, rule in concept.rules.items():
            allowed = torch.tensor([rule == "for", rule == "against"])
            costs[k, :, classes.index(label)] = torch.where(allowed, 1, torch.inf)
    return replace(concept_set.layer, costs=costs)
