"""Seeded, stratified splits that keep related photos together."""

import hashlib
from collections import Counter, defaultdict
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import scipy
import torch

from mcbm import progress
from mcbm.data.duplicates import near_copy_sets
from mcbm.data.listing import Example
from mcbm.data.photos import Photos
from mcbm.errors import some
from mcbm.runtime.errors import McbmError

TEST_SHARE = 0.2
VALIDATION_SHARE = 0.1

Ties = Sequence[Hashable]
"""For each photo, a value that it shares with those that must be in its split; or none."""


def assign_splits(
    examples: list[Example],
    photos: Photos,
    seed: int,
    earlier: Mapping[str, str],
    tuned_on: Mapping[str, str],
    near_copies: bool,
) -> list[Example]:
    """Give every example the split that the data set states, or else the one that it has had.

    That is the one which the backbone was `tuned_on`, or that of an `earlier` fit.
    """
    known = {**earlier, **tuned_on}
    given = {example.split for example in examples}
    digests = dict(zip((example.path for example in examples), photos.digests, strict=True))
    wholes = (example.cut_from and f"the boxes of {example.cut_from}" for example in examples)
    sources = [whole or patient for whole, patient in zip(wholes, _patients(photos), strict=True)]
    _check_given(examples, digests, sources)
    rename: dict[str | None, str] = {None: "train"}
    if "val" in given and "test" not in given:
        progress.say("There is no test split: the validation photos serve as one.")
        rename["val"] = "test"
    examples = [replace(e, split=rename.get(e.split, e.split)) for e in examples]
    ties: list[Ties] = [photos.digests, sources, [example.group for example in examples]]
    if near_copies and not {"val", "test"} <= given:
        ties.append(_near_copies(examples, photos, not given & {"val", "test"}))
    examples = _joined(examples, ties)
    if not given & {"val", "test"}:
        progress.warn(
            "The data set has no test split, so 20% of its photos are held out as one. If your "
            "own model was trained on these photos, its test accuracy is too high: use --test."
        )
        examples = _hold_out(examples, digests, "test", TEST_SHARE, seed, known)
    if not any(example.split == "val" for example in examples):
        examples = _hold_out(examples, digests, "val", VALIDATION_SHARE, seed, known)
    seen = {digests[example.path] for example in examples if example.split != "test"}
    seen |= {digest for digest, split in tuned_on.items() if split != "test"}
    if copies := {e.path for e in examples if e.split == "test" and digests[e.path] in seen}:
        progress.warn(
            f"{len(copies)} test photos are duplicates of photos that the model or its backbone "
            f"learns from, and are left out of the score: {some(sorted(copies), 3)}."
        )
    return [
        example for example in examples if not (example.split == "test" and example.path in copies)
    ]


def _joined(examples: list[Example], ties: list[Ties]) -> list[Example]:
    """Give one group to all photos of a split that are tied to each other, however indirectly."""
    related = scipy.cluster.hierarchy.DisjointSet(range(len(examples)))
    for tie in ties:
        first: dict[Hashable, int] = {}
        for row in filter(tie.__getitem__, range(len(examples))):
            related.merge(row, first.setdefault((examples[row].split, tie[row]), row))
    return [replace(example, group=str(related[row])) for row, example in enumerate(examples)]


def _patients(photos: Photos) -> Ties:
    """Group photos by patient. A group is called after a file, so no message names a patient."""
    first: dict[str, str] = {}
    pairs = zip(photos.traits(), photos.paths, strict=True)
    patients = [trait.patient and first.setdefault(trait.patient, path) for trait, path in pairs]
    if len(first) == 1 and all(patients):
        progress.warn("All DICOM files name the same patient, so they are split by photo.")
        return [None] * len(photos)
    return [patient and f"the patient of {patient}" for patient in patients]


def _near_copies(examples: list[Example], photos: Photos, for_test: bool) -> Ties:
    """Join training photos as loosely as still leaves something of each class to hold out."""
    rows = [row for row, example in enumerate(examples) if example.split == "train"]
    labels = [examples[row].label for row in rows]
    sizes = Counter(labels)
    classes = torch.from_numpy(np.unique(labels, return_inverse=True)[1])
    for sets in near_copy_sets(photos.take(rows), classes) if len(rows) > 1 else ():
        shared = Counter(zip(sets, labels, strict=True))
        whole = {label for (_, label), n in shared.items() if n > max(2, 0.8 * sizes[label])}
        if not whole:
            if joined := sum(count for count in Counter(sets).values() if count > 1):
                progress.say(
                    f"{joined:,} photos are near copies of others, and stay in their split."
                )
            number = dict(zip(rows, sets + 1, strict=True))
            return [number.get(row) for row in range(len(examples))]
    if for_test and len(rows) > 1:
        raise McbmError(
            f"Nearly all photos of {some(sorted(whole))} are near copies of one another, so none "
            "can test the model fairly. Add other photos, or give a --test set. If they are "
            "different things that look alike, pass --no-join-near-copies."
        )
    return [None] * len(examples)


def _check_given(examples: list[Example], digests: dict[Path, str], sources: Ties) -> None:
    groups, copies = defaultdict(set), defaultdict(list)
    for example, source in zip(examples, sources, strict=True):
        for group in (example.group, source):
            groups[group].add(example.split or "train")
        copies[digests[example.path]].append(example)
    if straddling := [name for name, splits in groups.items() if name and len(splits) > 1]:
        raise McbmError(
            f"These groups have photos in more than one split: {some(straddling)}. Move each "
            "group into one split, or remove the splits so that they are made here. If a column "
            'was wrongly taken for groups, pass --columns.group "".'
        )
    if clashes := [same for same in copies.values() if len({e.label for e in same}) > 1]:
        pairs = (" = ".join(str(example.path) for example in same) for same in clashes)
        progress.warn(f"Identical photos (duplicates) have different labels: {some(pairs, 3)}.")


def _hold_out(
    examples: list[Example],
    digests: dict[Path, str],
    split: str,
    share: float,
    seed: int,
    known: Mapping[str, str],
) -> list[Example]:
    """Move `share` of each class from train to `split`, but never a class's last photo."""
    train = [row for row, example in enumerate(examples) if example.split == "train"]
    related = defaultdict(list)
    for row in train:
        related[examples[row].group].append(row)

    def earlier(rows: list[int]) -> set[str | None]:
        """Return these photos' earlier splits. A test photo now given for training has none."""
        splits = {known.get(digests[examples[row].path]) for row in rows}
        return splits & {"train", "val", split}

    left = Counter(examples[row].label for row in train)
    wanted_of = {label: max(1, round(share * count)) for label, count in left.items()}
    quota, moved = dict(wanted_of), set()

    def excess(rows: list[int]) -> int:
        """Return the group's size if it has over twice the photos that a class needs, or else 0."""
        labels = Counter(examples[row].label for row in rows)
        return len(rows) * any(n > 2 * wanted_of[label] for label, n in labels.items())

    def place(rows: list[int]) -> tuple[bool, int, bytes, int]:
        # By name, not by position: one more photo leaves the others where they were.
        name = f"{seed} {split} {examples[rows[0]].path.stem}".encode(errors="replace")
        return not earlier(rows), excess(rows), hashlib.sha256(name).digest(), rows[0]

    # Validation photos stay what they were, or the run would pay for other answers.
    for rows in related.values() if split == "val" else ():
        if {known.get(digests[examples[row].path]) for row in rows} == {"train", "val"}:
            rows[:] = [row for row in rows if earlier([row]) == {"val"}]
    for rows in sorted(related.values(), key=place):
        labels, was = Counter(examples[row].label for row in rows), earlier(rows)
        unserved = any(quota[label] == wanted_of[label] for label in labels)
        room = all(quota[label] > 0 for label in labels) and not excess(rows)
        wanted = was == {split} if was else room or (unserved and 2 * len(rows) <= len(train))
        if wanted and all(left[label] > count for label, count in labels.items()):
            moved.update(rows)
            for label, count in labels.items():
                quota[label] -= count
                left[label] -= count
    return [replace(e, split=split) if row in moved else e for row, e in enumerate(examples)]
