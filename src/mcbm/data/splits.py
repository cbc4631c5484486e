"""Seeded, stratified splits that keep related photos together."""

import hashlib
from collections import Counter, defaultdict
from collections.abc import Mapping
from pathlib import Path

import scipy

from mcbm import progress
from mcbm.data.listing import Entry
from mcbm.errors import McbmError, some

TEST_SHARE = 0.2
VALIDATION_SHARE = 0.1


def assign_splits(
    entries: list[Entry], digests: dict[Path, str], seed: int, known: Mapping[str, str]
) -> list[Entry]:
    """Give every entry a split: the one that the data set states, else the `known` one."""
    given = {entry.split for entry in entries}
    _check_given(entries, digests)
    rename: dict[str | None, str] = {None: "train"}
    if "val" in given and "test" not in given:
        progress.say("There is no test split: the validation photos serve as one.")
        rename["val"] = "test"
    entries = [e._replace(split=rename.get(e.split, e.split)) for e in entries]
    if not given & {"val", "test"}:
        progress.warn(
            "The data set has no test split, so 20% of its photos are held out as one. If your "
            "own model was trained on these photos, its test accuracy is too high: use --test."
        )
        entries = _hold_out(entries, digests, "test", TEST_SHARE, seed, known)
    if not any(entry.split == "val" for entry in entries):
        entries = _hold_out(entries, digests, "val", VALIDATION_SHARE, seed, known)
    seen = {digests[entry.path] for entry in entries if entry.split != "test"}
    seen |= {digest for digest, split in known.items() if split != "test"}
    if copies := {e.path for e in entries if e.split == "test" and digests[e.path] in seen}:
        progress.warn(
            f"{len(copies)} test photos are duplicates of photos that the model or its backbone "
            f"learns from, and are left out of the score: {some(sorted(copies), 3)}."
        )
    return [entry for entry in entries if not (entry.split == "test" and entry.path in copies)]


def _check_given(entries: list[Entry], digests: dict[Path, str]) -> None:
    groups, copies = defaultdict(set), defaultdict(list)
    for entry in entries:
        groups[entry.group].add(entry.split or "train")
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
    split: str,
    share: float,
    seed: int,
    known: Mapping[str, str],
) -> list[Entry]:
    """Move `share` of each class from train to `split`, but never a class's last photo."""
    train = [row for row, entry in enumerate(entries) if entry.split == "train"]
    related = scipy.cluster.hierarchy.DisjointSet(train)
    first: dict[tuple[str, str], int] = {}
    for row in train:
        entry = entries[row]
        for tie in (("content", digests[entry.path]), ("group", entry.group or "")):
            if tie[1]:
                related.merge(row, first.setdefault(tie, row))

    def earlier(rows: list[int]) -> set[str | None]:
        """A former test photo that is now given for training counts as new."""
        splits = {known.get(digests[entries[row].path]) for row in rows}
        return splits & {"train", "val", split}

    def place(rows: list[int]) -> tuple[bool, bytes, int]:
        # By name, not by position: one more photo leaves the others where they were.
        name = f"{seed} {split} {entries[rows[0]].path.stem}"
        return not earlier(rows), hashlib.sha256(name.encode(errors="replace")).digest(), rows[0]

    left = Counter(entries[row].label for row in train)
    quota = {label: max(1, round(share * count)) for label, count in left.items()}
    moved = set()
    for rows in sorted(map(sorted, related.subsets()), key=place):
        labels, was = Counter(entries[row].label for row in rows), earlier(rows)
        wanted = was == {split} if was else all(quota[label] > 0 for label in labels)
        if wanted and all(left[label] > count for label, count in labels.items()):
            moved.update(rows)
            for label, count in labels.items():
                quota[label] -= count
                left[label] -= count
    return [e._replace(split=split) if row in moved else e for row, e in enumerate(entries)]
