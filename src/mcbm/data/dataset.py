"""A checked and split data set."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch

from mcbm import progress
from mcbm.config import DataSettings
from mcbm.data.crops import cut_out
from mcbm.data.layouts import Data, read_layout
from mcbm.data.listing import Entry, Listing
from mcbm.data.photos import Photos, check_photos
from mcbm.data.scale import on_one_scale
from mcbm.data.splits import assign_splits
from mcbm.errors import McbmError, nearest, some
from mcbm.runtime.names import fold
from mcbm.runtime.reading import Reading

MIN_TRAINING_PHOTOS = 10
_SPLITS = ("train", "val", "test")


@dataclass(frozen=True)
class Dataset:
    """Rows run train, validation, test, so that a split of any array is a view of it."""

    photos: Photos
    labels: torch.Tensor
    classes: list[str]
    n_train: int
    n_val: int

    @property
    def train(self) -> slice:
        return slice(0, self.n_train)

    @property
    def val(self) -> slice:
        return slice(self.n_train, self.n_train + self.n_val)

    @property
    def seen(self) -> slice:
        """Training and validation rows: all that fitting may look at."""
        return slice(0, self.n_train + self.n_val)

    @property
    def test(self) -> slice:
        return slice(self.n_train + self.n_val, len(self.labels))

    @property
    def splits(self) -> dict[str, str]:
        """By digest."""
        return {
            d: candidate
            for candidate in _SPLITS[::-1]
            for d in self.photos.digests[getattr(self, candidate)]
        }


def load_dataset(
    data: Data,
    settings: DataSettings,
    seed: int,
    test: Data = None,
    known: Mapping[str, str] | None = None,
) -> Dataset:
    """`test` is a data set in memory, which the settings cannot hold.

    `known` has, by digest, the splits with which the backbone was fine-tuned.
    """
    listing, source = read_layout(data, settings.columns, settings.images), _title(data)
    entries, test = listing.entries, settings.test if test is None else test
    if test is not None:
        if any(entry.split == "test" for entry in entries):
            progress.warn(f"The test split of {source} is left out in favour of {_title(test)}.")
        extra = held_out_part(read_layout(test, settings.columns, settings.images))
        entries = [entry for entry in entries if entry.split != "test"]
        entries += [entry._replace(split="test") for entry in extra]
    reading = _chosen(settings)
    entries, digests = readable(entries, settings.skip_unreadable, reading)
    trained = {entry.label for entry in entries if entry.split in (None, "train")}
    classes = [name for name in listing.order if name in trained] or sorted(trained)
    classes += sorted(trained.difference(classes))
    if len(classes) < 2:
        raise McbmError(
            f"{source} has training photos of {len(classes)} class ({some(classes) or 'none'}), "
            "and a classifier needs at least two classes. Give each class a folder of its own."
        )
    entries = match_classes(entries, classes)
    photos = on_one_scale(_photos_of(entries, digests, reading), len(entries), settings.bit_depth)
    entries = assign_splits(entries, photos, seed, known or {}, settings.join_near_copies)
    entries.sort(key=lambda entry: _SPLITS.index(entry.split or ""))
    counts = Counter(entry.split for entry in entries)
    if counts["train"] < MIN_TRAINING_PHOTOS or not counts["val"] or not counts["test"]:
        raise McbmError(
            f"{source} has too few images: {counts['train']} to train on, {counts['val']} to "
            f"validate and {counts['test']} to test. At least {MIN_TRAINING_PHOTOS}, 1 and 1 are "
            "needed, and about 20 photos a class make a useful start. Photos of one group, and "
            "near copies (but see --no-join-near-copies), stay in one split."
        )
    _warn_of_thin_classes(entries, classes)
    sizes = counts["train"], counts["val"]
    return assemble(entries, digests, classes, *sizes, settings.bit_depth, reading)


def _chosen(settings: DataSettings) -> Reading:
    if settings.value_range and not settings.value_range[0] < settings.value_range[1]:
        raise McbmError("--value-range takes the value for black, and then a higher one for white.")
    return Reading(True, settings.value_range, settings.bands, settings.page)


def _title(data: Data) -> str:
    return str(data) if isinstance(data, str | Path) else f"this {type(data).__name__}"


def held_out_part(listing: Listing) -> list[Entry]:
    """Return the test split, else the validation split, else everything."""
    parts = ([e for e in listing.entries if e.split == split] for split in ("test", "val"))
    return next(filter(None, parts), listing.entries)


def readable(
    entries: list[Entry], skip: bool, reading: Reading
) -> tuple[list[Entry], dict[Path, str]]:
    """Return the entries that decode, in an order that no table's sorting changes."""
    digests = check_photos(list(dict.fromkeys(entry.path for entry in entries)), skip, reading)
    if any(entry.box for entry in entries):
        return readable(cut_out(entries, digests, reading), skip, reading)
    kept = (entry for entry in entries if entry.path in digests)
    return sorted(kept, key=lambda entry: (entry.label, entry.path.parts)), digests


def match_classes(entries: list[Entry], classes: Sequence[str]) -> list[Entry]:
    """Spell every label as the training split does."""
    alike = Counter(map(fold, classes))
    spelling = {fold(name): name for name in classes if alike[fold(name)] == 1}
    known = set(classes)
    matched = {}
    for label in sorted({entry.label for entry in entries}):
        if label not in known and fold(label) not in spelling:
            raise McbmError(
                f"The class {label!r} has no training photos, so it cannot be predicted."
                f"{nearest(label, classes)} Rename it, add training photos, or remove it."
            )
        matched[label] = label if label in known else spelling[fold(label)]
    return [entry._replace(label=matched[entry.label]) for entry in entries]


def assemble(
    entries: list[Entry],
    digests: dict[Path, str],
    classes: list[str],
    n_train: int,
    n_val: int,
    bits: int | None,
    reading: Reading,
) -> Dataset:
    number = {name: i for i, name in enumerate(classes)}
    photos = on_one_scale(_photos_of(entries, digests, reading), n_train + n_val, bits)
    labels = torch.tensor([number[entry.label] for entry in entries])
    return Dataset(photos, labels, classes, n_train, n_val)


def _photos_of(entries: list[Entry], digests: dict[Path, str], reading: Reading) -> Photos:
    paths = [entry.path for entry in entries]
    return Photos(list(map(str, paths)), [digests[p] for p in paths], None, reading).managed()


def _warn_of_thin_classes(entries: list[Entry], classes: list[str]) -> None:
    counts = Counter((entry.split, entry.label) for entry in entries)
    if thin := [name for name in classes if counts["train", name] < 3]:
        progress.warn(f"These classes have under three training photos: {some(thin)}.")
    if untested := [name for name in classes if not counts["test", name]]:
        progress.warn(f"These classes have no test photos, so are not scored: {some(untested)}.")
