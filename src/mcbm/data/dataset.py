"""A checked and split data set."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import torch
from torch import Tensor

from mcbm import progress
from mcbm.config import DataSettings
from mcbm.data.crops import cut_out
from mcbm.data.layouts import Data, read_layout, title_of
from mcbm.data.listing import Example, Listing
from mcbm.data.photos import Photos, check_photos
from mcbm.data.scale import on_one_scale
from mcbm.data.splits import assign_splits
from mcbm.errors import some
from mcbm.fields import added
from mcbm.runtime.errors import McbmError, nearest
from mcbm.runtime.names import fold
from mcbm.runtime.reading import Reading

MIN_TRAINING_PHOTOS = 10
_SPLITS = ("train", "val", "test")


@dataclass(frozen=True)
class Dataset:
    """Rows run train, validation, test, so that a split of any array is a view of it."""

    photos: Photos
    labels: Tensor
    classes: list[str]
    n_train: int
    n_val: int
    excluded: tuple[int, ...] = added(())
    """The rows that nothing learns from, and that count nowhere."""

    @cached_property
    def used(self) -> Tensor:
        """Flags the rows that are not excluded."""
        return ~torch.isin(torch.arange(len(self.labels)), torch.tensor(self.excluded))

    def without(self, rows: Iterable[int]) -> "Dataset":
        return replace(self, excluded=tuple(sorted({*self.excluded, *rows})))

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
        digests = self.photos.digests
        return {d: split for split in _SPLITS[::-1] for d in digests[getattr(self, split)]}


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
    listing, source = read_layout(data, settings.columns, settings.images), title_of(data)
    examples, test = listing.examples, settings.test if test is None else test
    if test is not None:
        if any(example.split == "test" for example in examples):
            progress.warn(f"The test split of {source} is left out in favour of {title_of(test)}.")
        extra = held_out_part(read_layout(test, settings.columns, settings.images))
        examples = [example for example in examples if example.split != "test"]
        examples += [replace(example, split="test") for example in extra]
    reading = _chosen(settings)
    examples, digests = readable(examples, settings.skip_unreadable, reading)
    trained = {example.label for example in examples if example.split in (None, "train")}
    classes = [name for name in listing.order if name in trained] or sorted(trained)
    classes += sorted(trained.difference(classes))
    if len(classes) < 2:
        raise McbmError(
            f"{source} has training photos of {len(classes)} class ({some(classes) or 'none'}), "
            "and a classifier needs at least two classes. Give each class a folder of its own."
        )
    examples = match_classes(examples, classes)
    photos = on_one_scale(_photos_of(examples, digests, reading), len(examples), settings.bit_depth)
    examples = assign_splits(examples, photos, seed, known or {}, settings.join_near_copies)
    examples.sort(key=lambda example: _SPLITS.index(example.split or ""))
    counts = Counter(example.split for example in examples)
    if counts["train"] < MIN_TRAINING_PHOTOS or not counts["val"] or not counts["test"]:
        raise McbmError(
            f"{source} has too few images: {counts['train']} to train on, {counts['val']} to "
            f"validate and {counts['test']} to test. At least {MIN_TRAINING_PHOTOS}, 1 and 1 are "
            "needed, and about 20 photos a class make a useful start. Photos of one group, and "
            "near copies (but see --no-join-near-copies), stay in one split."
        )
    _warn_of_thin_classes(examples, classes)
    sizes = counts["train"], counts["val"]
    return assemble(examples, digests, classes, *sizes, settings.bit_depth, reading)


def _chosen(settings: DataSettings) -> Reading:
    if settings.value_range and not settings.value_range[0] < settings.value_range[1]:
        raise McbmError("--value-range takes the value for black, and then a higher one for white.")
    return Reading(True, settings.value_range, settings.bands, settings.page)


def held_out_part(listing: Listing) -> list[Example]:
    """Return the test split, else the validation split, else everything."""
    parts = ([e for e in listing.examples if e.split == split] for split in ("test", "val"))
    return next(filter(None, parts), listing.examples)


def readable(
    examples: list[Example], skip: bool, reading: Reading
) -> tuple[list[Example], dict[Path, str]]:
    """Return the examples that decode, in an order that no table's sorting changes."""
    digests = check_photos(list(dict.fromkeys(example.path for example in examples)), skip, reading)
    if any(example.box for example in examples):
        return readable(cut_out(examples, digests, reading), skip, reading)
    kept = (example for example in examples if example.path in digests)
    return sorted(kept, key=lambda example: (example.label, example.path.parts)), digests


def match_classes(examples: list[Example], classes: Sequence[str]) -> list[Example]:
    """Spell every label as the training split does."""
    alike = Counter(map(fold, classes))
    spelling = {fold(name): name for name in classes if alike[fold(name)] == 1}
    known = set(classes)
    matched = {}
    for label in sorted({example.label for example in examples}):
        if label not in known and fold(label) not in spelling:
            raise McbmError(
                f"The class {label!r} has no training photos, so it cannot be predicted."
                f"{nearest(label, classes)} Rename it, add training photos, or remove it."
            )
        matched[label] = label if label in known else spelling[fold(label)]
    return [replace(example, label=matched[example.label]) for example in examples]


def assemble(
    examples: list[Example],
    digests: dict[Path, str],
    classes: list[str],
    n_train: int,
    n_val: int,
    bits: int | None,
    reading: Reading,
) -> Dataset:
    number = {name: i for i, name in enumerate(classes)}
    photos = on_one_scale(_photos_of(examples, digests, reading), n_train + n_val, bits)
    labels = torch.tensor([number[example.label] for example in examples])
    return Dataset(photos, labels, classes, n_train, n_val)


def _photos_of(examples: list[Example], digests: dict[Path, str], reading: Reading) -> Photos:
    paths = [example.path for example in examples]
    return Photos(list(map(str, paths)), [digests[p] for p in paths], None, reading).managed()


def _warn_of_thin_classes(examples: list[Example], classes: list[str]) -> None:
    counts = Counter((example.split, example.label) for example in examples)
    if thin := [name for name in classes if counts["train", name] < 3]:
        progress.warn(f"These classes have under three training photos: {some(thin)}.")
    if untested := [name for name in classes if not counts["test", name]]:
        progress.warn(f"These classes have no test photos, so are not scored: {some(untested)}.")
