"""A user's table of facts about the photos, such as their site or device."""

from collections import Counter
from itertools import pairwise
from pathlib import Path

import numpy as np
from scipy.stats import chi2_contingency, contingency
from torch import Tensor

from mcbm import progress
from mcbm.data.dataset import Dataset
from mcbm.data.lookup import PhotoIndex
from mcbm.data.tables import IMAGE_COLUMNS, is_blank, numbers, read_table, spelling
from mcbm.errors import some
from mcbm.runtime.errors import McbmError
from mcbm.runtime.names import fold, tidy

Column = list[str | None]
"""A value for each photo of the data set, such as "Oslo" or "up to 40"."""

_MOST_VALUES, _MOST_GRADES = 50, 8
_PREDICTS = 0.2  # of the errors that guessing the commonest class makes


def read_metadata(path: Path, dataset: Dataset, needed: slice = slice(None)) -> dict[str, Column]:
    """Warn if it lacks any of the rows that are `needed`."""
    table, paths = read_table(path), dataset.photos.paths
    image, index = table.find(IMAGE_COLUMNS)[0], PhotoIndex(map(Path, paths))
    cells: dict[str, list[str]] = {}
    for line, row in table.rows.items():
        if len(matches := index.matches(row[image])) > 1:
            meant = some(map(str, matches), 2)
            raise table.error(line, f"it could mean {meant}. Give more of the path.")
        row_cells = [tidy(cell) if k != image else "" for k, cell in enumerate(row)]
        if matches and cells.setdefault(str(matches[0]), row_cells) != row_cells:
            raise table.error(line, f"{matches[0]} has other values in an earlier row. Keep one.")
    which = "photos" if needed == slice(None) else "test photos"
    lacking = [photo for photo in paths[needed] if photo not in cells]
    if len(lacking) == len(paths[needed]):
        raise McbmError(f"No row of {path} names one of the run's {which}.")
    if lacking:
        progress.warn(f"{path.name} has no row for {len(lacking):,} of the run's {which}.")
    columns, skipped = {}, []
    for k, heading in enumerate(table.header):
        name = tidy(heading) or f"column {k + 1}"
        name += f" (column {k + 1})" * (name in columns)
        values = [cells[p][k] if p in cells and not is_blank(cells[p][k]) else None for p in paths]
        if any(values):
            column = _grouped(values, dataset.classes)
            if isinstance(column, str):
                skipped.append(f"{name} ({column})")
            else:
                columns[name] = column
    if skipped:
        progress.warn(f"These columns of {path.name} are skipped: {some(skipped, len(skipped))}.")
    return columns


def _grouped(values: Column, classes: list[str]) -> Column | str:
    """Numbers are cut into quarters. A column that makes no groups gives the reason."""
    amount = numbers(filter(None, values))
    plain = {v: f"{amount[v]:.12g}" if v in amount else spelling(v) for v in set(values) if v}
    canonical = [value and plain[value] for value in values]
    shown = {plain[value]: value for value, _ in Counter(values).most_common()[::-1] if value}
    words = [value for value in shown.values() if value not in amount]
    if words and len(shown) - len(words) > max(_MOST_GRADES, len(words)):
        return f"numbers, but also {words[0]!r}"
    numeric = not words
    if not numeric and {*map(fold, shown)} <= {*map(fold, classes)}:
        return "the classes themselves"
    if numeric and len(shown) > _MOST_GRADES:
        amounts = [amount[value] if value else np.nan for value in values]
        edges = np.unique(np.nanquantile(amounts, [0.25, 0.5, 0.75], method="lower"))
        between = (f"above {a:g} and up to {b:g}" for a, b in pairwise(edges))
        ranges = [f"up to {edges[0]:g}", *between, f"above {edges[-1]:g}"]
        quarters = zip(canonical, edges.searchsorted(amounts), strict=True)
        return [value and ranges[quarter] for value, quarter in quarters]
    if not 1 < len(shown) <= _MOST_VALUES:
        return f"{len(shown)} different values" if len(shown) > 1 else "always the same"
    return [value and (value if numeric else shown[value]) for value in canonical]


def warn_if_predictive(columns: dict[str, Column], labels: Tensor) -> None:
    for name, values in columns.items():
        known = [row for row, value in enumerate(values) if value]
        table = contingency.crosstab([values[row] for row in known], labels[known].numpy()).count
        if min(table.shape) < 2 or chi2_contingency(table).pvalue * len(columns) > 0.01:
            continue
        # With all classes weighing the same, so that a site with only a rare class shows too.
        shares = table / table.sum(0)
        guessed, chance = shares.max(1).sum() / table.shape[1], 1 / table.shape[1]
        best = min(table.shape) / table.shape[1]
        if guessed - chance > _PREDICTS * (best - chance):
            progress.warn(
                f"The column {name!r} predicts the class: alone it gives {guessed:.0%} balanced "
                f"accuracy, where chance is {chance:.0%}. The model may have learned to tell "
                "that from a photo, and not its subject."
            )
