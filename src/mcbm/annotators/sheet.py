"""The photos chosen for each concept, as a sheet for people to fill in."""

from collections.abc import Collection
from pathlib import Path

import torch

from mcbm import maths, progress
from mcbm.annotators.llm import pictures
from mcbm.annotators.questions import plan_questions
from mcbm.concepts.concept_set import Answers, Rounds
from mcbm.concepts.latents import presence_codes
from mcbm.config import QuestionSettings
from mcbm.data.photos import Photos
from mcbm.data.tables import write_row
from mcbm.discovery.codes import Codes
from mcbm.discovery.sae import Sae
from mcbm.features.feature_set import FeatureSet
from mcbm.model.bottleneck import Bottleneck
from mcbm.runtime.errors import McbmError
from mcbm.store.files import atomic

_GRID = QuestionSettings.grid
_FEWEST = 15  # questions a concept


def as_for_a_model(
    parts: Bottleneck, sae: Sae, features: FeatureSet, samples: int
) -> dict[str, list[int]]:
    """Choose each concept's photos as for a language model: if not grounded, by its latents."""
    if samples < 1:
        raise McbmError("A sheet needs --samples of 1 or more.")
    chosen = [k for k, concept in enumerate(parts.concepts) if concept.latents]
    dataset, names = features.dataset, [parts.concepts[k].name for k in chosen]
    if parts.regions:
        units = presence_codes(parts.layer.take(chosen), features)
    else:
        codes = Codes.of(sae, features.pooled, torch.device("cpu")).only(dataset.used)
        units = codes.grouped([parts.concepts[k].latents for k in chosen], dataset.train)
    settings = QuestionSettings(samples=samples)
    plans = zip(*plan_questions(names, units, features, settings, 0), strict=True)
    return {train.concept: [*train.rows.tolist(), *test.rows.tolist()] for train, test in plans}


def shared_out(parts: Bottleneck, questions: int) -> dict[str, int]:
    """Share a budget of questions among the concepts that the head uses most."""
    if questions < 1:
        raise McbmError("A sheet needs --questions of 1 or more.")
    order = parts.head().weight.abs().sum(1).argsort(descending=True, stable=True).tolist()
    chosen = order[: max(1, questions // _FEWEST)]
    each, spare = divmod(questions, len(chosen))
    return {parts.concepts[k].name: each + (place < spare) for place, k in enumerate(chosen)}


def write_sheet(out: Path, asked: dict[str, list[int]], listed: Photos) -> Path:
    """Write sheet.csv, and beside it the numbered grids that its rows point to."""
    if out.exists():
        raise McbmError(f"{out} exists, and may hold people's answers. Give a new folder.")
    with atomic(out) as partial:
        partial.mkdir()
        with (partial / "sheet.csv").open("w", encoding="utf-8-sig", newline="") as file:
            write_row(file, ["concept", "page", "cell", "present", "image"])
            for k, name in enumerate(progress.track(asked, "Drawing pages", len(asked))):
                photos = listed.take(asked[name])
                for number, part in enumerate(maths.chunks(len(photos), _GRID**2), start=1):
                    page, rows = f"concept-{k + 1:04d}-{number}.jpg", range(len(photos))[part]
                    pictures.grid([photos.open(r) for r in rows], _GRID).save(partial / page)
                    for cell, row in enumerate(rows, start=1):
                        write_row(file, [name, page, cell, "", photos.paths[row]])
    return out / "sheet.csv"


def write_answers(
    out: Path,
    answers: dict[str, Answers],
    rounds: dict[str, Rounds],
    paths: dict[str, str],
    excluded: Collection[str],
) -> None:
    """Write taught answers as a table of the sheet's form. "Cannot tell" is left blank."""
    with atomic(out) as partial, partial.open("w", encoding="utf-8-sig", newline="") as file:
        write_row(file, ["image", "concept", "present", "round"])
        for name, given in answers.items():
            for digest, present in (item for item in given.items() if item[0] not in excluded):
                mark, turn = (
                    "" if present is None else int(present),
                    rounds.get(name, {}).get(digest, ""),
                )
                write_row(file, [paths.get(digest, digest), name, mark, turn])
