"""A model's concepts and regions as plain data."""

from dataclasses import asdict
from typing import Any

import numpy as np

from mcbm.model.concept import Outline


def describe_regions(model: Outline) -> list[dict[str, Any]]:
    return [
        {"id": r + 1, "name": name, "concepts": [c.name for c in model.concepts if c.region == r]}
        for r, name in enumerate(model.region_names)
    ]


def describe_concepts(model: Outline, aucs: list[float | None]) -> list[dict[str, Any]]:
    described = []
    for concept, weights, auc in zip(model.concepts, model.weight, aucs, strict=True):
        evidence, region = concept.evidence, concept.region
        users = np.argsort(-abs(weights), kind="stable")[: np.count_nonzero(weights)]
        described.append(
            {
                "id": concept.id,
                "name": concept.name,
                "kind": concept.kind,
                "named": concept.named,
                "confirmed": concept.confirmed,
                "review": concept.review and asdict(concept.review),
                "located": concept.located,
                "weak": concept.weak,
                "checked": concept.checked,
                "region": None if region is None else region + 1,
                "region_name": None if region is None else model.region_names[region],
                "class_share": concept.class_share,
                "support": concept.support,
                "seen_in": concept.seen_in,
                "name_score": evidence and evidence.score,
                "name_auc": evidence and evidence.auc,
                "name_auc_interval": evidence and evidence.interval,
                "too_few": bool(evidence and evidence.too_few),
                "random_word_auc": evidence and evidence.random_auc,
                "evidence": evidence and ("independent" if evidence.independent else "consistency"),
                "by_people": bool(evidence and evidence.by_people),
                "right_when_cited": concept.truth and asdict(concept.truth),
                "rules": concept.rules,
                "auc": auc,
                "latents": concept.latents,
                "edited": concept.edited,
                "classes": {model.classes[c]: float(weights[c]) for c in users},
            }
        )
    return described


def concepts_for_views(model: Outline, aucs: list[float | None]) -> list[dict[str, Any]]:
    return [
        described
        | {
            "classes": list(described["classes"].items()),
            "rules": list(concept.rules.items()),
            "unnamed": concept.is_pattern,
            "within_class": bool(concept.evidence and concept.evidence.within_class),
        }
        for described, concept in zip(describe_concepts(model, aucs), model.concepts, strict=True)
    ]
