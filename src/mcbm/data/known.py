"""The photos that a run has had, so that a later fit knows each again and keeps it in its split."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

from mcbm import progress
from mcbm.errors import counted

ClassSamples = dict[str, list[str]]
"""By a class's name: the digests of a few of its photos, by which it is known again."""
_SAMPLED = 16


@dataclass(frozen=True)
class Known:
    splits: dict[str, str] = field(default_factory=dict)
    """By digest, also of photos that are gone for now."""
    by_pixels: dict[str, str] = field(default_factory=dict)
    """Their digests."""
    by_path: dict[str, str] = field(default_factory=dict)
    """The digests of those whose pixels are not on record."""
    replaced: dict[str, str] = field(default_factory=dict)
    """From such a digest to that of the file which has taken its place."""

    def __or__(self, later: "Known") -> "Known":
        fields = zip(vars(self).values(), vars(later).values(), strict=True)
        both = Known(*(old | new for old, new in fields))
        return replace(both, by_path=later.by_path if later.splits else self.by_path)

    def recognise(self, digests: dict[Path, str], pixels: dict[Path, str]) -> dict[Path, str]:
        """Give each file the digest under which its photo is known, if it is."""
        return {
            path: digest if digest in self.splits else self.by_pixels.get(pixels[path], digest)
            for path, digest in digests.items()
        }

    def successors(self, digests: dict[Path, str]) -> dict[str, str]:
        """Return `replaced` for these files. Without pixels to go by, only the path can tell."""
        there = set(digests.values())
        earlier = {digest: self.by_path.get(short_name(path)) for path, digest in digests.items()}
        new = {
            old: digest
            for digest, old in earlier.items()
            if old and old not in there and digest not in self.splits
        }
        if new:
            progress.say(
                f"{counted(len(new), 'file')} changed since the last fit. Their corrections and "
                "answers stay with them."
            )
        return {old: digest for old, digest in self.replaced.items() if old not in there} | new


def short_name(path: str | Path) -> str:
    return "/".join(Path(path).parts[-3:])


def class_samples(label_of: Mapping[str, str], names: Iterable[str | None]) -> ClassSamples:
    """Sample those of the names that are classes. `label_of` is by digest."""
    members: ClassSamples = {name: [] for name in names if name}
    for digest, label in label_of.items():
        if label in members:
            members[label].append(digest)
    return {name: sorted(digests)[:_SAMPLED] for name, digests in members.items() if digests}
