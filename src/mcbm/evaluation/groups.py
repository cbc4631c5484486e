"""Results for each value of each column of a table, such as each site or device."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from scipy.stats import hypergeom
from torch import Tensor

from mcbm.evaluation.metrics import share_of

_ALPHA = 0.05  # the chance that any group is wrongly called worse
Plain = dict[str, Any]


def by_group(
    columns: Mapping[str, Sequence[str | None]], said: Tensor, truth: Tensor, classes: list[str]
) -> dict[str, dict[str, Plain]]:
    """Each column has a value for each photo. A group is "worse" if its accuracy, or its recall of
    a class, is lower than that of the column's other groups, by Fisher's exact test."""
    right, tests, groups = said == truth, list[tuple[Plain, str, float]](), dict[str, Any]()
    for name, values in columns.items():
        known = torch.tensor([value is not None for value in values])
        for value in sorted(set(filter(None, values))):
            inside = torch.tensor([other == value for other in values])
            by_class = {classes[c]: truth == c for c in truth[inside].unique().tolist()}
            recalls = {label: share_of(right[inside & of]) for label, of in by_class.items()}
            accuracy, interval = share_of(right[inside])
            group: Plain = {
                "photos": int(inside.sum()),
                "accuracy": accuracy,
                "accuracy_interval": interval,
                "recall": {label: share for label, (share, _) in recalls.items()},
                "recall_interval": {label: ends for label, (_, ends) in recalls.items()},
                "photos_by_class": {c: int((inside & of).sum()) for c, of in by_class.items()},
                "worse": False,
                "worse_in": [],
            }
            groups.setdefault(name, {})[value] = group
            measures = {"accuracy": known} | {
                f"recall of {c}": known & of for c, of in by_class.items()
            }
            for measure, among in measures.items():
                counts = (among, among & ~right, among & inside, among & inside & ~right)
                total, mistakes, size, own = (int(flags.sum()) for flags in counts)
                if size < total:
                    tests.append((group, measure, hypergeom.sf(own - 1, total, mistakes, size)))
    for group, measure, chance in tests:
        if chance < _ALPHA / len(tests):
            group["worse"] = True
            group["worse_in"].append(measure)
    return groups
