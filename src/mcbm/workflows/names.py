"""Listing and renaming a run's concepts from its model file alone, without importing torch."""

from dataclasses import replace
from typing import Any

import pydantic

from mcbm import progress
from mcbm.concepts.class_names import check_name
from mcbm.data.text import fold, tidy
from mcbm.evaluation.cautions import name_cautions
from mcbm.model.concept import Concept, Outline, find_concept
from mcbm.report.concepts import concepts_for_views, describe_concepts, describe_regions
from mcbm.report.scripts import with_data_changed
from mcbm.store import migrate, records
from mcbm.store.lessons import read_lessons
from mcbm.store.run import PEOPLE_FILE, Folder, marker_text

Plain = dict[str, Any]


def list_concepts(run: Folder) -> list[Plain]:
    saved = _read(run)
    return describe_concepts(_outline(saved["parts"]), saved["aucs"])


def list_regions(run: Folder) -> list[Plain]:
    return describe_regions(_outline(_read(run)["parts"]))


def rename(run: Folder, old: str, new: str) -> dict[str, Plain] | None:
    """Leave the run as the same edit through `Editor` would, and return the metrics' change.

    If more follows from the rename than a new name, change nothing and return None.
    """
    run.model_file()
    with run.writing():
        saved, new = _read(run), tidy(new)
        if not _only_the_name_changes(run, saved, {fold(old), fold(new)}):
            return None
        parts, before = saved["parts"], saved["metrics"]
        model = _outline(parts)
        concept = model.concepts[find_concept(model.concepts, old)]
        check_name(new, [other for other in model.concepts if other is not concept], model.classes)
        parts["concepts"] = [c.renamed(new) if c is concept else c for c in model.concepts]
        model = replace(model, concepts=parts["concepts"])

        after = before | model.name_figures()
        after["edits"] = [*before["edits"], f"rename {old!r} as {new!r}"]
        kept = [own for own in before["warnings"] if own not in name_cautions(before)]
        after["warnings"] = [*kept, *name_cautions(after)]
        score = before[before["main_measure"]]
        scores = [*(saved["earlier_scores"] or [None] * len(saved["edits"])), score]
        edit = {"action": "rename", "names": [old], "new": new, "ids": [concept.id]}
        saved |= {"edits": [*saved["edits"], edit], "metrics": after, "earlier_scores": scores}

        def update(data: Plain) -> None:
            shown = data["run"]
            if any(before.get(name) != own for name, own in shown["metrics"].items()):
                raise ValueError("The page is of another model.")
            shown |= {"metrics": after, "accuracies": [*scores, score]}
            described = [*concepts_for_views(model, saved["aucs"]), *describe_regions(model)]
            for own, now in zip([*shown["concepts"], *shown["regions"]], described, strict=True):
                own |= now

        try:
            page = with_data_changed((run.path / "report.html").read_text("utf-8"), update)
        except (FileNotFoundError, ValueError, KeyError):
            return None
        run.publish(saved, after, page, marker_text(run.kept_settings()))
    for warning in after["warnings"]:
        if warning not in before["warnings"]:
            progress.warn(warning)
    return {"before": before, "after": after}


def _only_the_name_changes(run: Folder, saved: Plain, names: set[str]) -> bool:
    """Taught answers and a checked table go by names, and new answers wait for the next edit."""
    learned = {edit.get("lesson") for edit in saved["edits"]}
    return (
        not (run.path / PEOPLE_FILE).exists()
        and names.isdisjoint(map(fold, saved["answers"]))
        and (saved["metrics"]["vocabulary_fits"] or not saved["answers"])
        and all((own.id in learned) != own.undone for own in read_lessons(run.path))
    )


def _read(run: Folder) -> Plain:
    return migrate.model(records.load_plain(run.model_file()))


def _outline(parts: Plain) -> Outline:
    concepts = pydantic.TypeAdapter(list[Concept]).validate_python(parts["concepts"])
    head = next(head for head in parts["heads"] if head["level"] == parts["level"])
    return Outline(parts["classes"], concepts, parts["region_names"], head["weight"])
