"""All that is known of older run formats. Each function gives what this version would have stored.

Format 1 has no regions, taught answers or stored vocabulary. Format 2 has no concept ids, and its
grounded concepts are variants. Records are migrated as they are read, and rewritten by an edit.
"""

import json
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from mcbm.store.records import key

FORMAT = 3
Plain = dict[str, Any]

_NO_WORDS = "The vocabulary does not fit these photos"


def kept_settings(marker: Plain) -> Plain:
    return {"grounding": "off"} if marker["format"] == 1 else marker.get("settings", {})


def model(record: Plain) -> Plain:
    """Migrate the record of `model.safetensors`."""
    if record.get("format") == FORMAT:
        return record
    parts, metrics = record["parts"], record["metrics"]
    parts["saliency"], parts["directions"] = parts.pop("lens"), parts.pop("patterns")
    parts.setdefault("region_names", [])
    _concepts(parts["concepts"], bool(parts.get("regions")), metrics["labelled_by"])
    head = next(head for head in parts["heads"] if head["level"] == parts["level"])
    used = [
        c for c, weights in zip(parts["concepts"], head["weight"], strict=True) if weights.any()
    ]
    metrics["named_share"] = None  # It takes the test photos' features, so the next edit adds it.
    metrics["patterns_used"] = sum(concept["kind"] == "pattern" for concept in used)
    metrics["vocabulary_fits"], metrics["refused_phrases"] = _has_words(metrics["warnings"]), []
    record["earlier_scores"] = record.get("earlier_scores") or [None] * len(record["edits"])
    return {"answers": {}} | record | {"format": FORMAT}


def fit(record: Plain) -> Plain:
    """Migrate the record of `fitted-HASH.safetensors`."""
    if record.get("format") == FORMAT:
        return record
    draft, warnings = record["draft"], record["warnings"]
    draft["saliency"], draft["vocabulary_fits"] = draft.pop("lens", None), _has_words(warnings)
    _concepts(draft["concepts"], bool(draft.get("regions")), draft["labelled_by"])
    record["warnings"] = [warning for warning in warnings if _has_words([warning])]
    record["settings"].setdefault("grounding", "off")
    return record | {"format": FORMAT}


def _has_words(warnings: Iterable[str]) -> bool:
    return not any(warning.startswith(_NO_WORDS) for warning in warnings)


def _concepts(concepts: list[Plain], grounded: bool, labelled_by: str) -> None:
    """Where SigLIP labelled, every grounded concept that has latents was mixed with them."""
    for concept in concepts:
        mixed = grounded and labelled_by.startswith("siglip") and bool(concept["latents"])
        evidence = concept.get("evidence") or {}
        unnamed = concept.pop("unnamed", False)
        concept["kind"] = "pattern" if unnamed else "variant" if mixed else "named"
        concept["admitted"] = evidence.get("auc") is not None and (
            not mixed or evidence.get("by_people", False)
        )
        if concept.get("column") is not None:
            concept["id"] = key("column", concept["column"], concept["latents"][:1])


def backbone_ids(backbone: Any) -> list[str]:
    """Return what the name of this backbone's folder may be made from, the current form first."""
    return [backbone.identity, backbone.fingerprint]


def thumbnail(name: str, text: str) -> tuple[str, bool]:
    """Return a stored thumbnail's URL, and whether it shows only the model's crop."""
    form = name.partition("-")[2]
    return json.loads(text)[0] if form == "whole" else text, not form


def is_server_fault(fault: str, text: str, input_tokens: int) -> bool:
    """Format 1 stored an error with status 200, and a filter's, as an empty reply."""
    return fault in ("malformed", "refused") and not (text or input_tokens)


def state_dict(module: Any, state: Plain, prefix: str, *_: Any) -> None:
    """A hook for `Model`: a state dict of format 1 has only the backbone, the layer and a head."""
    if f"{prefix}_head.weight" in state and f"{prefix}_head.temperature" not in state:
        if f"{prefix}_floor" in state:
            state[f"{prefix}_layer.floor"] = state.pop(f"{prefix}_floor")
        for name, value in module.state_dict(prefix=prefix).items():
            if not name.startswith(f"{prefix}_backbone."):
                state.setdefault(name, value)


def edits(stored: list[Any], draft: list[Any], edited: list[Any]) -> list[Any]:
    """Give ids to the edits that have only names, from the concepts before and after all edits."""
    ids, migrated = {concept.name.casefold(): concept.id for concept in draft}, []
    patterns = {concept.id for concept in draft if concept.is_pattern}
    none_left = patterns and not any(concept.is_pattern for concept in edited)
    for edit in stored:
        own = [ids.get(name.casefold(), "") for name in edit.names]
        if edit.action in ("rename", "merge"):
            ids = {name: known for name, known in ids.items() if known not in own}
        if edit.names and not edit.ids:
            every = bool(edit.action == "drop" and edit.numbering and none_left)
            edit = replace(edit, ids=own, every_pattern=every)
        migrated.append(edit)
    return migrated
