"""Concept labels made by people: a table, a filled-in sheet, or CUB's attribute files."""

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from pathlib import Path

import torch
from torch import Tensor

from mcbm import progress
from mcbm.annotators.roles import Annotator, Examples, Proposal, Question
from mcbm.data.layouts import cub_root, cub_table
from mcbm.data.lookup import PhotoIndex
from mcbm.data.photos import Photos
from mcbm.data.tables import IMAGE_COLUMNS, Table, read_table, truth
from mcbm.data.text import fold, read_text
from mcbm.errors import McbmError, some
from mcbm.store.records import key

_UNKNOWN = ("", "-1", "?", "-", "na", "n/a", "nan", "unknown")
_CUB_LABELS = "image_attribute_labels.txt"
_CUB_NOT_VISIBLE = "1"

_Cell = tuple[str, str, bool]  # photo, concept, present


class TableAnnotator(Annotator):
    concepts: list[str]

    def __init__(self, source: Path, photos: Photos, n_train: int) -> None:
        paths = [Path(path) for path in photos.paths]
        index, place = PhotoIndex(paths), {path: row for row, path in enumerate(paths)}
        rows: dict[str, int | None] = {}
        names: dict[str, str] = {}
        cells: dict[str, dict[int, bool]] = {}
        for photo, concept, present in _read(source):
            if photo not in rows:
                found = index.matches(photo)
                if len(found) > 1:
                    raise McbmError(
                        f"In {source}, {photo} could be {some(found)}. Give more of it."
                    )
                rows[photo] = place[found[0]] if found else None
            if concept not in names:
                names[concept] = next((n for n in cells if fold(n) == fold(concept)), concept)
            column = cells.setdefault(names[concept], {})
            if (row := rows[photo]) is not None and column.setdefault(row, present) != present:
                raise McbmError(f"{source} says both yes and no for {concept!r} in {photo}.")
        if not any(cells.values()):
            raise McbmError(f"{source} has no 0 or 1 label for any photo of the data set.")
        if strangers := [photo for photo, row in rows.items() if row is None]:
            progress.warn(
                f"{source} labels photos that are not in the data set: {some(strangers, 3)}."
            )

        self.concepts = list(cells)
        self.n_train = n_train
        self.labels = torch.full((len(photos), len(cells)), -1, dtype=torch.int8)
        for number, column in enumerate(cells.values()):
            self.labels[list(column), number] = torch.tensor(
                list(column.values()), dtype=torch.int8
            )

    @cached_property
    def cache_key(self) -> str:
        return key(self.concepts, self.labels)

    def propose(
        self, latents: Sequence[Examples], forbidden: Callable[[str], bool]
    ) -> list[list[Proposal]]:
        """Match each latent to the concept that it has the best ROC-AUC for on training photos."""
        allowed = torch.tensor([not forbidden(name) for name in self.concepts])
        yes, no = ((self.labels[: self.n_train] == value).sum(0) for value in (1, 0))
        proposals = []
        for latent in latents:
            # Inactive photos all tie at zero, so only the active ones need ranking.
            hits, misses = (self.labels[latent.active] == value for value in (1, 0))
            wins = (hits * (no - misses.cumsum(0))).sum(0)
            ties = (yes - hits.sum(0)) * (no - misses.sum(0))
            aucs = ((wins + ties / 2) / (yes * no)).nan_to_num(0) * allowed
            best = int(aucs.argmax())
            proposals.append([Proposal(self.concepts[best])] if aucs[best] > 0.5 else [])
        return proposals

    def answer(self, questions: Sequence[Question]) -> list[Tensor]:
        return [self._column(question.concept)[question.rows] for question in questions]

    def _column(self, concept: str) -> Tensor:
        for name, column in zip(self.concepts, self.labels.T, strict=True):
            if fold(name) == fold(concept):
                return column.float().masked_fill(column < 0, torch.nan)
        return torch.full((len(self.labels),), torch.nan)


def _read(source: Path) -> Iterator[_Cell]:
    if source.name == _CUB_LABELS:
        return _cub_cells(source.parent.parent)
    if source.is_dir():
        return _cub_cells(source.parent if source.name == "attributes" else source)
    table = read_table(source)
    image = table.find(IMAGE_COLUMNS)[0]
    concept, answer = table.find(["concept"]), table.find(["present", "label", "value", "answer"])
    if concept and answer:
        return _cells(table, image, [answer[0]], concept[0])

    def holds_labels(column: int) -> bool:
        filled = [
            row[column] for row in table.rows.values() if row[column].casefold() not in _UNKNOWN
        ]
        return 2 * sum(truth(cell) is None for cell in filled) < len(filled)

    others = [i for i, name in enumerate(table.header) if name and i != image]
    if ignored := [table.header[i] for i in others if not holds_labels(i)]:
        progress.warn(f"These columns of {source} hold no 0 or 1 labels: {some(ignored)}.")
    return _cells(table, image, [i for i in others if table.header[i] not in ignored], None)


def _cells(table: Table, image: int, columns: list[int], concept: int | None) -> Iterator[_Cell]:
    known = {}
    for line, row in table.rows.items():
        for column in columns:
            cell = row[column]
            if cell not in known:
                known[cell] = truth(cell)
                if known[cell] is None and cell.casefold().removesuffix(".0") not in _UNKNOWN:
                    raise table.error(line, f"{cell!r} is not 1, 0 or empty. Correct it.")
            if (present := known[cell]) is not None:
                yield row[image], table.header[column] if concept is None else row[concept], present


def _cub_cells(folder: Path) -> Iterator[_Cell]:
    root = cub_root(folder) or folder
    places = (root / "attributes", root, root.parent)
    listed = next((p / "attributes.txt" for p in places if (p / "attributes.txt").is_file()), None)
    if listed is None:
        raise McbmError(
            f"{folder} is not a table, and CUB's attributes.txt is not in or beside it."
        )
    names, files = cub_table(listed), cub_table(root / "images.txt")
    path = root / "attributes" / _CUB_LABELS
    for number, line in enumerate(read_text(path).splitlines(), start=1):
        if fields := line.split()[:4]:  # Some of the official rows have a stray extra field.
            if len(fields) < 4 or fields[0] not in files or fields[1] not in names:
                raise McbmError(
                    f"{path}, line {number}: not an image, attribute, label and certainty."
                )
            if fields[3] != _CUB_NOT_VISIBLE:
                yield files[fields[0]], names[fields[1]], fields[2] == "1"
