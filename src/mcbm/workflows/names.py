"""Listing a run's concepts and regions from its model file, without importing torch."""

from typing import Any

import pydantic

from mcbm.model.concept import Concept, Outline
from mcbm.report.concepts import describe_concepts, describe_regions
from mcbm.store import migrate, records
from mcbm.store.run import Folder

Plain = dict[str, Any]


def list_concepts(run: Folder) -> list[Plain]:
    saved = _read(run)
    return describe_concepts(_outline(saved["parts"]), saved["aucs"])


def list_regions(run: Folder) -> list[Plain]:
    return describe_regions(_outline(_read(run)["parts"]))


def _read(run: Folder) -> Plain:
    return migrate.model(records.load_plain(run.model_file()), run.path)


def _outline(parts: Plain) -> Outline:
    concepts = pydantic.TypeAdapter(list[Concept]).validate_python(parts["concepts"])
    head = next(head for head in parts["heads"] if head["level"] == parts["level"])
    return Outline(parts["classes"], concepts, parts["region_names"], head["weight"])
