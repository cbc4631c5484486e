"""Seeded, stratified splits that keep related photos together."""

import hashlib
from collections import Counter, defaultdict
from collections.abc import Hashable, Mapping, Sequence
from pathlib import Path

import scipy

from mcbm import progress
from mcbm.data.duplicates import miniatures, near_copy_sets
from mcbm.data.listing import Entry
from mcbm.data.photos import Photos
from mcbm.errors import McbmError, some

TEST_SHARE = 0.2
VALIDATION_SHARE = 0.1

Ties = Sequence[Hashable]
"""For each photo, a value that it shares with those that must be in its split; or none."""


def assign_splits(
    entries: list[Entry], photos: Photos, seed: int, known: Mapping[str, str], near_copies: bool
) -> list[Entry]:
    """Give every entry a split: the one that the data set states, else the `known` one."""
    given = {entry.split for entry in entries}
    digests = dict(zip((entry.path for entry in entries), photos.digests, strict=True))
    wholes = (entry.cut_from and f"the boxes of {entry.cut_from}" for entry in entries)
    sources = [whole or patient for whole, patient in zip(wholes, _patients(photos), strict=True)]
    _check_given(entries, digests, sources)
    rename: dict[str | None, str] = {None: "train"}
    if "val" in given and "test" not in given:
        progress.say("There is no test split: the validation photos serve as one.")
        rename["val"] = "test"
    entries = [e._replace(split=rename.get(e.split, e.split)) for e in entries]
    ties: list[Ties] = [photos.digests, sources, [entry.group for entry in entries]]
    if near_copies and not {"val", "test"} <= given:
        ties.append(_near_copies(entries, photos))
    if not given & {"val", "test"}:
        progress.warn(
            "The data set has no test split, so 20% of its photos are held out as one. If your "
            "own model was trained on these photos, its test accuracy is too high: use --test."
        )
        entries = _hold_out(entries, digests, ties, "test", TEST_SHARE, seed, known)
    if not any(entry.split == "val" for entry in entries):
        entries = _hold_out(entries, digests, ties, "val", VALIDATION_SHARE, seed, known)
    seen = {digests[entry.path] for entry in entries if entry.split != "test"}
    seen |= {digest for digest, split in known.items() if split != "test"}
    if copies := {e.path for e in entries if e.split == "test" and digests[e.path] in seen}:
        progress.warn(
            f"{len(copies)} test photos are duplicates of photos that the model or its backbone "
            f"learns from, and are left out of the score: {some(sorted(copies), 3)}."
        )
    return [entry for entry in entries if not (entry.split == "test" and entry.path in copies)]


def _patients(photos: Photos) -> Ties:
    """Group photos by patient. A group is called after a file, so no message names a patient."""
    first: dict[str, str] = {}
    pairs = zip(photos.traits(), photos.paths, strict=True)
    patients = [trait.patient and first.setdefault(trait.patient, path) for trait, path in pairs]
    if len(first) == 1 and all(patients):
        progress.warn("All DICOM files name the same patient, so they are split by photo.")
        return [None] * len(photos)
    return [patient and f"the patient of {patient}" for patient in patients]


def _near_copies(entries: list[Entry], photos: Photos) -> Ties:
    """Join training photos as loosely as still leaves something of each class to hold out."""
    rows = [row for row, entry in enumerate(entries) if entry.split == "train"]
    labels = [entries[row].label for row in rows]
    sizes = Counter(labels)
    for sets in near_copy_sets(miniatures(photos.take(rows))) if len(rows) > 1 else ():
        shared = Counter(zip(sets, labels, strict=True))
        whole = {label for (_, label), n in shared.items() if n > max(2, 0.8 * sizes[label])}
        if not whole:
            if joined := sum(count for count in Counter(sets).values() if count > 1):
                progress.say(f"{joined} photos are near copies of others, and stay in their split.")
            number = dict(zip(rows, sets + 1, strict=True))
            return [number.get(row) for row in range(len(entries))]
    if len(rows) > 1:
        progress.warn(
            f"Nearly all photos of {some(sorted(whole))} are near copies of one another, so those "
            "that are held out flatter the model. Add other photos, or give a --test set."
        )
    return [None] * len(entries)


def _check_given(entries: list[Entry], digests: dict[Path, str], sources: Ties) -> None:
    groups, copies = defaultdict(set), defaultdict(list)
    for entry, source in zip(entries, sources, strict=True):
        for group in (entry.group, source):
            groups[group].add(entry.split or "train")
        copies[digests[entry.path]].append(entry)
    if straddling := [name for name, splits in groups.items() if name and len(splits) > 1]:
        raise McbmError(
            f"These groups have photos in more than one split: {some(straddling)}. Move each "
            "group into one split, or remove the splits so that they are made here."
        )
    if clashes := [same for same in copies.values() if len({e.label for e in same}) > 1]:
        pairs = (" = ".join(str(entry.path) for entry in same) for same in clashes)
        progress.warn(f"Identical photos (duplicates) have different labels: {some(pairs, 3)}.")


def _hold_out(
    entries: list[Entry],
    digests: dict[Path, str],
    ties: list[Ties],
    split: str,
    share: float,
    seed: int,
    known: Mapping[str, str],
) -> list[Entry]:
    """Move `share` of each class from train to `split`, but never a class's last photo."""
    train = [row for row, entry in enumerate(entries) if entry.split == "train"]
    related = scipy.cluster.hierarchy.DisjointSet(train)
    for tie in ties:
        first: dict[Hashable, int] = {}
        for row in filter(tie.__getitem__, train):
            related.merge(row, first.setdefault(tie[row], row))

    def earlier(rows: list[int]) -> set[str | None]:
        """Return these photos' earlier splits. A test photo now given for training has none."""
        splits = {known.get(digests[entries[row].path]) for row in rows}
        return splits & {"train", "val", split}

    left = Counter(entries[row].label for row in train)
    wanted_of = {label: max(1, round(share * count)) for label, count in left.items()}
    quota, moved = dict(wanted_of), set()

    def excess(rows: list[int]) -> int:
        """Return the group's size if it has over twice the photos that a class needs, or else 0."""
        labels = Counter(entries[row].label for row in rows)
        return len(rows) * any(n > 2 * wanted_of[label] for label, n in labels.items())

    def place(rows: list[int]) -> tuple[bool, int, bytes, int]:
        # By name, not by position: one more photo leaves the others where they were.
        name = f"{seed} {split} {entries[rows[0]].path.stem}".encode(errors="replace")
        return not earlier(rows), excess(rows), hashlib.sha256(name).digest(), rows[0]

    for rows in sorted(map(sorted, related.subsets()), key=place):
        labels, was = Counter(entries[row].label for row in rows), earlier(rows)
        unserved = any(quota[label] == wanted_of[label] for label in labels)
        room = all(quota[label] > 0 for label in labels) and not excess(rows)
        wanted = was == {split} if was else room or (unserved and 2 * len(rows) <= len(train))
        if wanted and all(left[label] > count for label, count in labels.items()):
            moved.update(rows)
            for label, count in labels.items():
                quota[label] -= count
                left[label] -= count
    return [e._replace(split=split) if row in moved else e for row, e in enumerate(entries)]
