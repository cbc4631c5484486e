"""The edits `relabel` and `exclude`. They change what a run makes of a photo, and never a file."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from mcbm.data.dataset import Dataset
from mcbm.data.photos import digest_of
from mcbm.runtime.errors import McbmError, nearest
from mcbm.runtime.names import spelled_as


@dataclass(frozen=True)
class Correction:
    digest: str
    name: str
    """The end of the photo's path, which tells identical files apart."""
    label: str | None
    """Its true class; None excludes it."""


def short_name(path: str | Path) -> str:
    return "/".join(Path(path).parts[-3:])


def corrections_for(dataset: Dataset, given: dict[Path, str | None]) -> list[Correction]:
    listed = dict(zip(dataset.photos.paths, dataset.photos.digests, strict=True))
    known, corrections = set(listed.values()), []
    for path, label in given.items():
        digest = digest_of(path) if path.is_file() else listed.get(str(path.absolute()))
        if digest is None or digest not in known:
            raise McbmError(f"{path} is not one of the run's photos.")
        label = label and spelled_as(label, dataset.classes)
        corrections.append(Correction(digest, short_name(path.absolute()), label))
    return corrections


def rows_of(dataset: Dataset, corrections: Sequence[Correction]) -> Iterator[list[int]]:
    """Yield the rows that each correction is about."""
    copies = defaultdict(list)
    for row, digest in enumerate(dataset.photos.digests if corrections else ()):
        copies[digest].append(row)
    for correction in corrections:
        rows = copies[correction.digest]
        yield [
            row for row in rows if short_name(dataset.photos.paths[row]) == correction.name
        ] or rows


def corrected(dataset: Dataset, corrections: Sequence[Correction]) -> Dataset:
    """Return the data set with the true labels, and with the excluded photos marked."""
    if not corrections:
        return dataset
    labels, used = dataset.labels.clone(), torch.ones_like(dataset.used)
    for correction, rows in zip(corrections, rows_of(dataset, corrections), strict=True):
        used[rows] = correction.label is not None
        if correction.label is not None:
            if correction.label not in dataset.classes:
                hint = nearest(correction.label, dataset.classes)
                raise McbmError(f"There is no class {correction.label!r}.{hint}")
            labels[rows] = dataset.classes.index(correction.label)
    left = labels[dataset.train][used[dataset.train]].bincount(minlength=len(dataset.classes))
    if not left.all():
        raise McbmError(f"{dataset.classes[left.argmin()]!r} would have no training photo left.")
    if not (used[dataset.val].any() and used[dataset.test].any()):
        raise McbmError("That would leave no validation photo, or no test photo.")
    if labels.equal(dataset.labels) and used.all():
        return dataset
    return replace(dataset, labels=labels, excluded=tuple((~used).nonzero()[:, 0].tolist()))
