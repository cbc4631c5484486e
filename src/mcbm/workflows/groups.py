"""A table's groups of test photos. The run keeps them, so that its report follows every edit."""

from contextlib import suppress
from itertools import compress
from pathlib import Path
from typing import Any

from torch import Tensor

from mcbm.data.dataset import Dataset
from mcbm.evaluation.groups import by_group
from mcbm.evaluation.metrics import decide
from mcbm.inspection.metadata import read_metadata
from mcbm.model.bottleneck import Bottleneck
from mcbm.store import records
from mcbm.store.run import Folder

GROUPS_FILE = "groups.safetensors"
Groups = dict[str, dict[str, str]]
"""By column, and by a test photo's digest."""


def read_groups(table: Path, data: Dataset) -> Groups:
    digests = data.photos.digests[data.test]
    return {
        name: {
            digest: value for digest, value in zip(digests, values[data.test], strict=True) if value
        }
        for name, values in read_metadata(table, data, data.test).items()
    }


def stored_groups(run: Folder) -> Groups:
    with suppress(records.DamagedError):
        return records.load(run.path / GROUPS_FILE, Groups)
    return {}


def results_of(groups: Groups, parts: Bottleneck, data: Dataset, values: Tensor) -> dict[str, Any]:
    """`values` are the test photos' concept values."""
    used = data.used[data.test]
    digests = list(compress(data.photos.digests[data.test], used.tolist()))
    columns = {name: list(map(column.get, digests)) for name, column in groups.items()}
    said, truth = decide(parts.head(), values[used])[1], data.labels[data.test][used]
    return by_group(columns, said, truth, data.classes)
