"""Label Studio's exports of image classes: CSV, JSON and JSON-MIN."""

import json
import re
from collections import defaultdict
from pathlib import Path
from typing import Any
from urllib.parse import parse_qs, unquote, urlsplit

from mcbm import progress
from mcbm.data.tables import Table, cell_text, rows_of_records
from mcbm.data.text import read_text
from mcbm.errors import MULTI_LABEL, some
from mcbm.runtime.errors import McbmError, brief

_ITS_OWN = ("annotation_id", "annotator", "created_at", "updated_at", "lead_time", "id")


def is_export(table: Table) -> bool:
    return {"annotation_id", "annotator"} <= set(table.header)


def is_json(path: Path) -> bool:
    """Say whether a file is a JSON list. COCO's is an object."""
    return path.suffix.lower() == ".json" and read_text(path).lstrip().startswith("[")


def read_json(path: Path) -> Table:
    """Return a list of tasks with a row for each annotation, as the CSV has."""
    try:
        records = [record for task in json.loads(read_text(path)) for record in _flattened(task)]
        header, *rows = ([cell_text(cell) for cell in row] for row in rows_of_records(records))
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        raise McbmError(f"{path} cannot be read as a list of tasks: {brief(error)}") from error
    return Table(path, header, dict(enumerate(rows, start=1)))


def _flattened(task: dict[str, Any]) -> list[dict[str, Any]]:
    if "annotations" not in task:  # JSON-MIN
        return [task]
    data = {name: cell for name, cell in task["data"].items() if name not in ("choice", "label")}
    done = [note for note in task["annotations"] if not note.get("was_cancelled")]
    records = []
    for note in done or [{}]:
        record = data | {"annotation_id": note.get("id"), "annotator": note.get("completed_by")}
        results = note.get("result", [])
        choices = [result for result in results if result["type"] == "choices"]
        for result in choices:
            chosen = result["value"]["choices"]
            name = result["from_name"] if len(choices) > 1 else "choice"
            record[name] = chosen[0] if len(chosen) == 1 else {"choices": chosen} if chosen else ""
        records.append(record | ({"choice": results} if results and not choices else {}))
    return records


def as_plain_table(table: Table, image: int, label: str | None) -> Table:
    """Name the column of choices "label", and keep a row for each photo that has a majority."""
    others = [k for k, name in enumerate(table.header) if k != image and name not in _ITS_OWN]
    candidates = [table.require(label)] if label else table.find(["choice", "label"])[:1] or others
    if len(candidates) != 1:
        raise McbmError(
            f"Which column of {table.path} has the class? Name one of "
            f"{some(table.header[k] for k in others)} with --columns.label."
        )
    rows = {line: row for line, row in table.rows.items() if row[candidates[0]]}
    for line, row in rows.items():
        if row[candidates[0]].startswith('{"choices"'):
            raise table.error(line, f"it has several choices, so the table {MULTI_LABEL}")
        if row[candidates[0]].startswith("[{"):
            raise table.error(line, "it has regions. Export the project as COCO, VOC or YOLO.")
    if blank := {row[image] for row in table.rows.values()} - {row[image] for row in rows.values()}:
        progress.warn(f"{len(blank)} tasks have no class, and are left out.")
    rows = _majorities(rows, image, candidates[0])
    header = [
        label or "label" if k == candidates[0] else name for k, name in enumerate(table.header)
    ]
    return Table(table.path, header, rows)


def _majorities(rows: dict[int, list[str]], image: int, label: int) -> dict[int, list[str]]:
    votes = defaultdict[str, defaultdict[str, list[int]]](lambda: defaultdict(list))
    for line, row in rows.items():
        votes[row[image]][row[label]].append(line)
    ranked = {photo: sorted(by.values(), key=len, reverse=True) for photo, by in votes.items()}
    disputed = {photo: lines for photo, lines in ranked.items() if len(lines) > 1}
    ties = {photo for photo, lines in disputed.items() if len(lines[0]) == len(lines[1])}
    if disputed:
        progress.warn(
            f"The annotators disagree on {len(disputed)} photos. {len(disputed) - len(ties)} get "
            f"the majority's class, and {len(ties)} ties are left out."
        )
    return {lines[0][0]: rows[lines[0][0]] for photo, lines in ranked.items() if photo not in ties}


def file_names(cell: str) -> list[str]:
    """Return what the file may be called that a cell names, which may be an address."""
    if not re.match(r"/data/|\w+://", cell):
        return [cell]
    address = urlsplit(cell)
    path = parse_qs(address.query).get("d", [unquote(address.path)])[0]
    name = path.rpartition("/")[2]
    uploaded = re.sub(r"^[0-9a-f]{8}-", "", name) if "/upload/" in path else name
    return [cell, path, name, uploaded, uploaded.replace("_", " ")]
