"""What an inspection found, as it is stored and as users get it."""

from collections.abc import Mapping, Sequence, Set
from dataclasses import asdict, dataclass
from typing import Any

from mcbm.concepts.mark import Box, Mark
from mcbm.data.dataset import Dataset
from mcbm.data.duplicates import Duplicate
from mcbm.inspection.candidates import Candidate
from mcbm.inspection.experiment import Effect
from mcbm.inspection.labels import Doubt
from mcbm.inspection.slices import Slice, Title, in_words

NO_EFFECT = 0.03
_SHOWN = 24  # photos of a shortcut or a slice
SPLITS = ("train", "validation", "test")


@dataclass(frozen=True)
class Picture:
    """One trial of an experiment. The photos are data URLs of the backbone's crop."""

    kind: str
    before: str
    after: str
    box: Box
    probability_before: float
    probability_after: float
    photos: list[str] | None = None
    """The digests of those that it shows, or shows a part of, if they are known."""

    def shows_none_of(self, digests: Set[str]) -> bool:
        return digests.isdisjoint(self.photos or digests)


@dataclass(frozen=True)
class Trial:
    effect: Effect
    pictures: list[Picture]


@dataclass(frozen=True)
class Shortcut:
    id: str
    candidate: Candidate
    black_box: Effect | None
    trial: Trial
    after_removal: Trial | None = None
    cost: float | None = None
    """The test accuracy that its removal would cost, if that was tried."""

    @property
    def is_suspect(self) -> bool:
        """Whether the evidence is firm: it is in many photos, is foreign and sways the model."""
        effect, candidate = self.trial.effect, self.candidate
        sways = bool(effect.significant) and effect.size >= NO_EFFECT
        return sways and candidate.firmly_foreign


@dataclass(frozen=True)
class Findings:
    photos: str
    """The key of the photos that the rows count."""
    model: str
    """The key of the model that was inspected."""
    shortcuts: list[Shortcut]
    slices: list[Slice]
    doubts: list[Doubt]
    duplicates: list[Duplicate]
    warnings: list[str]


def split_of(dataset: Dataset, row: int) -> int:
    return (row >= dataset.val.start) + (row >= dataset.test.start)


def describe(
    findings: Findings,
    dataset: Dataset,
    checked: set[int],
    removed: Sequence[Mark],
    titles: Mapping[str, Title],
    pictures: bool,
) -> dict[str, Any]:
    """Leave out what the user has since settled: `dataset` has their labels and exclusions.

    They have `checked` the labels of some rows. `titles` has the concepts as they are now, by id.
    """
    paths, labels, names = dataset.photos.paths, dataset.labels.tolist(), dataset.classes
    gone = set(dataset.excluded)
    path_of = {d: paths[row] for row, d in enumerate(dataset.photos.digests) if row not in gone}
    return {
        "shortcuts": [
            _shortcut(
                shortcut, path_of, dataset.hidden, shortcut.candidate.mark in removed, pictures
            )
            for shortcut in findings.shortcuts
        ],
        "slices": [
            {
                name: value
                for name, value in asdict(failing).items()
                if name not in ("rows", "terms")
            }
            | (in_words(failing.terms, titles) if failing.terms else {})
            | {
                "interval": list(failing.interval),
                "photos": [paths[row] for row in failing.rows if row not in gone],
            }
            for failing in findings.slices
        ],
        "doubtful_labels": [
            {
                "image": paths[doubt.row],
                "label": names[labels[doubt.row]],
                "suggested": names[doubt.suggested],
                "probability": doubt.probability,
            }
            for doubt in sorted(findings.doubts, key=lambda doubt: -doubt.probability)
            if doubt.row not in checked and labels[doubt.row] != doubt.suggested
        ],
        "duplicates": [
            {
                "images": [paths[row] for row in copies.rows],
                "labels": [names[labels[row]] for row in copies.rows],
                "splits": [SPLITS[split_of(dataset, row)] for row in copies.rows],
                "similarity": copies.similarity,
            }
            for copies in findings.duplicates
            if gone.isdisjoint(copies.rows)
            and len({(labels[row], split_of(dataset, row)) for row in copies.rows}) > 1
        ],
        "warnings": findings.warnings,
    }


def _shortcut(
    shortcut: Shortcut, path_of: dict[str, str], hidden: Set[str], removed: bool, pictures: bool
) -> dict[str, Any]:
    candidate, trial = shortcut.candidate, (removed and shortcut.after_removal) or shortcut.trial
    places = [place for place in candidate.mark.places if place.digest in path_of][:_SHOWN]
    shown = [picture for picture in trial.pictures if picture.shows_none_of(hidden)]
    examples = [{n: v for n, v in asdict(picture).items() if n != "photos"} for picture in shown]
    described = {
        "id": shortcut.id,
        "label": candidate.mark.label,
        "effect": trial.effect.size,
        **asdict(trial.effect),
        "black_box_effect": shortcut.black_box and shortcut.black_box.size,
        "foreign": candidate.signs,
        "share": candidate.share,
        "share_elsewhere": candidate.share_elsewhere,
        "removed": removed,
        "suspect": shortcut.is_suspect and not removed,
        "cost": None if removed else shortcut.cost,
        "effect_before": shortcut.trial.effect.size if removed else None,
        "photos": [{"image": path_of[place.digest], "box": list(place.box)} for place in places],
    }
    return described | ({"examples": examples} if pictures else {})
