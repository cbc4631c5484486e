"""The edits `relabel`, `exclude` and `include`. They never change a file."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from mcbm.data.dataset import Dataset
from mcbm.data.known import short_name
from mcbm.runtime.errors import McbmError, nearest
from mcbm.runtime.names import spelled_as

EXCLUDED = "an excluded photo"


@dataclass(frozen=True)
class Correction:
    digest: str
    name: str
    """The end of the photo's path. The correction holds for all its copies."""
    label: str | None
    """Its true class; None excludes it."""


def corrections_for(dataset: Dataset, given: dict[Path, str | None]) -> list[Correction]:
    corrections = []
    for path, label in given.items():
        if (digest := dataset.photos.find(path)) is None:
            raise McbmError(f"{path} is not one of the run's photos.")
        label = label and spelled_as(label, dataset.classes)
        corrections.append(Correction(digest, short_name(path.absolute()), label))
    return corrections


def excluded_by(corrections: Iterable[Correction]) -> set[str]:
    return {correction.digest for correction in corrections if correction.label is None}


def corrected(dataset: Dataset, corrections: Sequence[Correction]) -> Dataset:
    """Return the data set with the true labels, and with the excluded photos marked."""
    if not corrections:
        return dataset
    given = {c.digest: c.label for c in corrections if c.label is not None}
    number, hidden = {name: k for k, name in enumerate(dataset.classes)}, excluded_by(corrections)
    if unknown := [label for label in given.values() if label not in number]:
        raise McbmError(f"There is no class {unknown[0]!r}.{nearest(unknown[0], number)}")
    rows = zip(dataset.photos.digests, dataset.labels.tolist(), strict=True)
    labels = torch.tensor([number[given[d]] if d in given else label for d, label in rows])
    used = torch.tensor([digest not in hidden for digest in dataset.photos.digests])
    left = labels[dataset.train][used[dataset.train]].bincount(minlength=len(dataset.classes))
    if not left.all():
        raise McbmError(f"{dataset.classes[left.argmin()]!r} would have no training photo left.")
    if not (used[dataset.val].any() and used[dataset.test].any()):
        raise McbmError("That would leave no validation photo, or no test photo.")
    if labels.equal(dataset.labels) and used.all():
        return dataset
    return replace(dataset, labels=labels, excluded=tuple((~used).nonzero()[:, 0].tolist()))


def without_names(text: str, dataset: Dataset) -> str:
    """Take the paths of excluded photos out of a message."""
    for path in (dataset.photos.paths[row] for row in dataset.excluded):
        text = text.replace(path, EXCLUDED).replace(short_name(path), EXCLUDED)
    return text
