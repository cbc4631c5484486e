"""Ternary concept labels: present, absent or not annotated (paper, equation 2)."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from mcbm import maths
from mcbm.data.dataset import Dataset
from mcbm.words.clip import Clip
from mcbm.words.embedder import Scorer

_TEST_PHOTOS = 200


@dataclass(frozen=True)
class Labels:
    """Only what is known is held, sorted by row."""

    rows: Tensor
    columns: Tensor
    present: Tensor
    concepts: int

    @classmethod
    def of(cls, answers: Iterable[tuple[int, Tensor, Tensor]], concepts: int) -> "Labels":
        """Gather (concept, rows, probabilities). An unknown answer is not an "absent"."""
        empty = torch.zeros(0, dtype=torch.int32)
        parts = [(empty, empty, empty.bool())]
        for concept, rows, probability in answers:
            known = probability.isfinite()
            rows = rows[known].int()
            parts.append((rows, torch.full_like(rows, concept), probability[known] > 0.5))
        rows, columns, present = (torch.cat(part) for part in zip(*parts, strict=True))
        order = rows.argsort(stable=True)
        return cls(rows[order], columns[order], present[order], concepts)

    @classmethod
    def of_test_photos(cls, scorer: Scorer, clip: Clip, dataset: Dataset) -> "Labels":
        rows = labelled_test_rows(dataset)
        return cls.of_rows(rows, scorer.labels(clip.photos(dataset.photos.take(rows.tolist()))))

    @classmethod
    def of_rows(cls, rows: Tensor, labels: Tensor) -> "Labels":
        return cls.of(((k, rows, column) for k, column in enumerate(labels.T)), labels.shape[1])

    def __call__(self, rows: slice) -> Tensor:
        bounds = torch.tensor([rows.start, rows.stop], dtype=torch.int32)
        span = slice(*torch.searchsorted(self.rows, bounds).tolist())
        dense = torch.full((rows.stop - rows.start, self.concepts), torch.nan)
        dense[self.rows[span] - rows.start, self.columns[span]] = self.present[span].float()
        return dense

    def answers(self) -> list[tuple[int, Tensor, Tensor]]:
        """Return (concept, rows, present) for each concept, in the form that `of` takes."""
        counts = torch.bincount(self.columns, minlength=self.concepts).tolist()
        groups = self.columns.argsort(stable=True).split(counts)
        return [(k, self.rows[g].long(), self.present[g].float()) for k, g in enumerate(groups)]

    def take(self, concepts: Sequence[int]) -> "Labels":
        answers = self.answers()
        return Labels.of(((k, *answers[old][1:]) for k, old in enumerate(concepts)), len(concepts))

    def within(self, split: slice) -> "Labels":
        inside = (self.rows >= split.start) & (self.rows < split.stop)
        return Labels(self.rows[inside], self.columns[inside], self.present[inside], self.concepts)

    def beside(self, other: "Labels") -> "Labels":
        moved = [(self.concepts + k, rows, present) for k, rows, present in other.answers()]
        return Labels.of([*self.answers(), *moved], self.concepts + other.concepts)

    def learnable(self) -> Tensor:
        """Say for each concept whether it is labelled both present and absent."""
        sides = (self.columns[self.present], self.columns[~self.present])
        return torch.stack([torch.bincount(s, minlength=self.concepts) > 0 for s in sides]).all(0)


def labelled_test_rows(dataset: Dataset) -> Tensor:
    """Return the sample of test photos that an image-text model labels, for concepts' ROC-AUC."""
    start, stop = dataset.test.start, len(dataset.photos)
    return start + maths.sample_rows(stop - start, _TEST_PHOTOS)
