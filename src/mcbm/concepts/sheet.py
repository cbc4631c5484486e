"""The photos chosen for each concept, as a sheet for people to fill in."""

from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor

from mcbm import maths, progress
from mcbm.annotators.llm import pictures
from mcbm.concepts.sampling import plan_questions
from mcbm.config import QuestionSettings
from mcbm.data.dataset import Dataset
from mcbm.data.tables import write_row
from mcbm.discovery.codes import Codes
from mcbm.discovery.sae import Sae
from mcbm.errors import McbmError
from mcbm.model.bottleneck import Concept
from mcbm.store.files import atomic


def write_sheet(
    out: Path,
    concepts: Sequence[Concept],
    sae: Sae,
    features: Tensor,
    dataset: Dataset,
    samples: int,
) -> Path:
    """Write sheet.csv, and beside it the numbered grids that its rows point to."""
    if out.exists():
        raise McbmError(f"{out} exists, and may hold people's answers. Give a new folder.")
    if samples < 1:
        raise McbmError("A sheet needs --samples of 1 or more.")
    codes = Codes.of(sae, features, torch.device("cpu"))
    units = codes.grouped([concept.latents for concept in concepts], dataset.train)
    settings = QuestionSettings(samples=samples)
    names = [concept.name for concept in concepts]
    plans = list(zip(*plan_questions(names, units, features, dataset, settings, 0), strict=True))
    with atomic(out) as partial:
        partial.mkdir()
        with (partial / "sheet.csv").open("w", encoding="utf-8-sig", newline="") as file:
            write_row(file, ["concept", "page", "cell", "present", "image"])
            for k, (train, test) in enumerate(progress.track(plans, "Drawing pages", len(plans))):
                photos = dataset.photos.take([*train.rows.tolist(), *test.rows.tolist()])
                for number, part in enumerate(maths.chunks(len(photos), settings.grid**2), start=1):
                    page, rows = f"concept-{k + 1:04d}-{number}.jpg", range(len(photos))[part]
                    pictures.grid([photos.open(r) for r in rows], settings.grid).save(
                        partial / page
                    )
                    for cell, row in enumerate(rows, start=1):
                        write_row(file, [train.concept, page, cell, "", photos.paths[row]])
    return out / "sheet.csv"
