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
from mcbm.data.known import Known, short_name
from mcbm.data.layouts import Data, read_layout, title_of
from mcbm.data.listing import Example, Listing
from mcbm.data.photos import Photos, check_photos, pixels_by_path
from mcbm.data.scale import on_one_scale
from mcbm.data.splits import assign_splits
from mcbm.errors import some
from mcbm.fields import added
from mcbm.runtime.errors import McbmError, nearest
from mcbm.runtime.names import fold, spelled_as
from mcbm.runtime.reading import Reading

MIN_TRAINING_PHOTOS = 10
_STILL = 0.25  # of its photos: a class that has kept this share has only been split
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
    replaced: dict[str, str] | None = added(None)
    """As in `Known`."""
    groups: list[int] | None = added(None)
    """For each row, the first row of the photos that must stay in one split with it."""
    normal: int | None = added(None)
    """The class that means that nothing was found, if there is one."""

    @cached_property
    def used(self) -> Tensor:
        """Flags the rows that are not excluded."""
        return ~torch.isin(torch.arange(len(self.labels)), torch.tensor(self.excluded))

    @cached_property
    def hidden(self) -> frozenset[str]:
        """The digests of the excluded photos."""
        return frozenset(self.photos.digests[row] for row in self.excluded)

    def now(self, digest: str) -> str:
        """Return the digest that a photo has today."""
        return (self.replaced or {}).get(digest, digest)

    @cached_property
    def label_of(self) -> dict[str, str]:
        """By digest."""
        labels = map(self.classes.__getitem__, self.labels.tolist())
        return dict(zip(self.photos.digests, labels, strict=True))

    def class_now(self, name: str, digests: Iterable[str]) -> str | None:
        """Return today's name of the class that had these photos. If all are gone, go by name."""
        labels = Counter(filter(None, (self.label_of.get(self.now(d)) for d in digests)))
        if labels[name] >= _STILL * labels.total():
            return name if name in self.classes else None
        return labels.most_common(1)[0][0]

    def with_normal(self, name: str | None) -> "Dataset":
        if not name:
            return self
        if (label := spelled_as(name, self.classes)) not in self.classes:
            raise McbmError(
                f"--normal names the class {name!r}, which the data set does not have."
                f'{nearest(name, self.classes)} Give one of {some(self.classes)}, or "" for none.'
            )
        return replace(self, normal=self.classes.index(label))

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

    @property
    def known(self) -> Known:
        photos = self.photos
        by_pixels = dict(zip(photos.pixels or (), photos.digests, strict=False))
        names = () if photos.pixels else map(short_name, photos.paths)
        by_path = dict(zip(names, photos.digests, strict=False))
        return Known(self.splits, by_pixels, by_path, self.replaced or {})


def load_dataset(
    data: Data,
    settings: DataSettings,
    seed: int,
    test: Data = None,
    tuned_on: Mapping[str, str] | None = None,
    known: Known | None = None,
) -> Dataset:
    """`test` is a data set in memory, which the settings cannot hold.

    `tuned_on` has, by digest, the splits with which the backbone was fine-tuned.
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
    if reading.bands and not any(e.path.suffix.lower() in (".tif", ".tiff") for e in examples):
        raise McbmError(f"--bands chooses among the bands of TIFF files, and {source} has none.")
    examples, digests = readable(examples, settings.skip_unreadable, reading)
    known, pixels = known or Known(), pixels_by_path(digests, reading)
    digests = known.recognise(digests, pixels)
    replaced = known.successors(digests)
    earlier = known.splits | {new: known.splits[old] for old, new in replaced.items()}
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
    photos = replace(photos, pixels=[pixels[example.path] for example in examples])
    examples = assign_splits(
        examples, photos, seed, earlier, tuned_on or {}, settings.join_near_copies
    )
    examples.sort(key=lambda example: _SPLITS.index(example.split or ""))
    counts = Counter(example.split for example in examples)
    if counts["train"] < MIN_TRAINING_PHOTOS or not counts["val"] or not counts["test"]:
        raise McbmError(
            f"{source} has too few images: {counts['train']} to train on, {counts['val']} to "
            f"validate and {counts['test']} to test. At least {MIN_TRAINING_PHOTOS}, 1 and 1 are "
            "needed, and about 20 photos a class make a useful start. Photos of one group, and "
            "near copies (but see --no-join-near-copies), stay in one split."
            + " A fit to a new --out splits the photos afresh."
            * bool(earlier)
        )
    _warn_of_thin_classes(examples, classes)
    sizes = counts["train"], counts["val"]
    dataset = assemble(examples, digests, classes, *sizes, settings.bit_depth, reading)
    photos = replace(dataset.photos, pixels=[pixels[example.path] for example in examples])
    first: dict[object, int] = {}
    groups = [first.setdefault(e.group or row, row) for row, e in enumerate(examples)]
    joined = groups if len(first) < len(groups) else None
    return replace(dataset, photos=photos, replaced=replaced or None, groups=joined)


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
