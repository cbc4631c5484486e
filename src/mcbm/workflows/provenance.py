"""The record of what made a model. It is passed on, so it has no path and no user's name."""

from dataclasses import asdict
from importlib.metadata import version
from typing import Any

from mcbm.concepts.corrections import corrected
from mcbm.editing.edits import Correct, Edit
from mcbm.errors import counted
from mcbm.report.folders import folders_of, without_folders
from mcbm.store.records import key
from mcbm.workflows.saved import Fitted, Saved


def record_of(saved: Saved, fitted: Fitted) -> dict[str, Any]:
    data, target = corrected(fitted.dataset, saved.corrections), saved.metrics.target
    photos = sorted((d, data.label_of[d], split) for d, split in data.splits.items())
    settings = without_folders(fitted.settings, folders_of(fitted.settings, fitted.dataset))
    return {
        "version": version("mcbm"),
        "fitted_by_version": fitted.facts.version,
        "photos": len(photos) - len(data.hidden),
        "photos_fingerprint": key([photo for photo in photos if photo[0] not in data.hidden]),
        "backbone_checksum": saved.backbone.removeprefix("backbone-"),
        "settings": settings,
        "target": target and asdict(target),
        "edits": [
            {
                "edit": _in_words(step.edit),
                "date": step.date or None,
                "applied": step.id in saved.holding,
            }
            for step in saved.edits
        ],
    }


def _in_words(edit: Edit) -> str:
    if isinstance(edit, Correct):
        return f"{edit.action} {counted(len(edit.photos), 'photo')}"
    return str(edit)
