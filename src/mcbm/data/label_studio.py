"""Label Studio's CSV export of image classes."""

import re
from urllib.parse import parse_qs, unquote, urlsplit

from mcbm import progress
from mcbm.data.tables import Table
from mcbm.errors import MULTI_LABEL, some
from mcbm.runtime.errors import McbmError

_ITS_OWN = ("annotation_id", "annotator", "created_at", "updated_at", "lead_time", "id")


def is_export(table: Table) -> bool:
    return {"annotation_id", "annotator"} <= set(table.header)


def as_plain_table(table: Table, image: int, label: str | None) -> Table:
    """Name the column of choices "label", and leave out the tasks that nobody has answered."""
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
    if len(rows) < len(table.rows):
        progress.warn(f"{len(table.rows) - len(rows)} tasks have no class, and are left out.")
    header = [
        label or "label" if k == candidates[0] else name for k, name in enumerate(table.header)
    ]
    return Table(table.path, header, rows)


def file_names(cell: str) -> list[str]:
    """Return what the file may be called that a cell names, which may be an address."""
    if not re.match(r"/data/|\w+://", cell):
        return [cell]
    address = urlsplit(cell)
    path = parse_qs(address.query).get("d", [unquote(address.path)])[0]
    name = path.rpartition("/")[2]
    uploaded = re.sub(r"^[0-9a-f]{8}-", "", name) if "/upload/" in path else name
    return [cell, path, name, uploaded, uploaded.replace("_", " ")]
