"""A run's stored findings, as they stand after its edits."""

from contextlib import suppress
from typing import Any

from mcbm.concepts.corrections import corrected
from mcbm.data.dataset import Dataset
from mcbm.inspection.findings import Findings, describe
from mcbm.inspection.slices import titles_of
from mcbm.store import migrate, records
from mcbm.store.run import Folder
from mcbm.workflows.saved import Saved

FINDINGS_FILE = "findings.safetensors"


def photos_key(dataset: Dataset) -> str:
    return records.key(dataset.photos.digests, dataset.classes, dataset.n_train, dataset.n_val)


def model_key(saved: Saved) -> str:
    """Return a hash of what the model computes, which a rename does not change."""
    parts = saved.parts
    shift = [parts.point.shift] if parts.point else []
    return records.key(parts.layer.bias, parts.head().weight, saved.corrections, *shift)


def read_findings(run: Folder, dataset: Dataset) -> Findings | None:
    """Return the last inspection's findings, if it was of these photos."""
    with suppress(records.DamagedError):
        findings = records.load(run.path / FINDINGS_FILE, Findings, migrate.findings)
        return findings if findings.photos == photos_key(dataset) else None
    return None


def current_findings(
    run: Folder, saved: Saved, dataset: Dataset, pictures: bool
) -> dict[str, Any] | None:
    if (findings := read_findings(run, dataset)) is None:
        return None
    dataset, touched = corrected(dataset, saved.corrections), {c.digest for c in saved.corrections}
    checked = {row for row, digest in enumerate(dataset.photos.digests) if digest in touched}
    titles = titles_of(saved.parts.concepts)
    described = describe(findings, dataset, checked, saved.removed, titles, pictures)
    return described | {"outdated": findings.model != model_key(saved)}
