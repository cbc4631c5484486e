"""Loading a data set and a backbone so that they suit each other, and any earlier fit."""

from contextlib import suppress
from pathlib import Path
from statistics import median

import torch
from torch import nn

from mcbm import maths, options, progress
from mcbm.annotators.registry import ANSWERS_FILE
from mcbm.backbones.backbone import Backbone, Spec
from mcbm.backbones.loading import Purpose, load_backbone, saved_references, saved_spec
from mcbm.backbones.preprocess import Preprocess
from mcbm.config import FinetuneSettings, Settings
from mcbm.data import scale
from mcbm.data.dataset import Dataset, load_dataset
from mcbm.data.layouts import Data
from mcbm.errors import McbmError
from mcbm.store.files import sweep_cache
from mcbm.store.run import Folder
from mcbm.workflows.saved import read_fitted, read_saved

_MEASURED, _CHECKED = 24, 3  # photos
_SAME_BACKBONE = ("backbone", "weights", "code", "layer", "preprocess")


def load_inputs(
    data: Data,
    settings: Settings | FinetuneSettings,
    folder: Folder,
    device: torch.device,
    module: nn.Module | None = None,
    test: Data = None,
) -> tuple[Dataset, Backbone]:
    sweep_cache()
    dataset = load_dataset(data, settings, settings.seed, test)
    earlier, same_backbone = _earlier_fit(folder, settings)
    tuned = None if module is not None else saved_spec(Path(settings.backbone))
    stored = earlier or tuned
    if dataset.photos.bits and stored and settings.bit_depth is None:
        dataset = scale.at_depth(dataset, stored.preprocess.bit_depth)
    scale.announce(dataset.photos)
    rows = maths.sample_rows(dataset.n_train, _MEASURED).tolist()
    photos = [dataset.photos.open(row) for row in rows[:: _MEASURED // _CHECKED]]
    purpose = Purpose(
        photos,
        len(dataset.classes),
        dataset.photos.bits,
        earlier if same_backbone else None,
        (folder.path / ANSWERS_FILE).exists(),
    )
    backbone = load_backbone(settings, device, module, saved_references(folder.path), purpose)
    if settings.preprocess.resize is None:
        _warn_of_crop(backbone.spec.preprocess, [dataset.photos.open(row).size for row in rows])
    return dataset, backbone


def _earlier_fit(folder: Folder, settings: object) -> tuple[Spec | None, bool]:
    """Return the run's stored backbone, and whether the settings still name the same one."""
    with suppress(McbmError):
        # A comparison's runs all have one backbone.
        run = next((Folder(p.parent) for p in folder.path.glob("*/seed-0/run.json")), folder)
        saved = read_saved(run)
        then, now = read_fitted(run, saved).settings, options.as_json(settings)
        same = all(then.get(name) == now[name] for name in _SAME_BACKBONE)
        return saved_spec(run.path / saved.backbone), same
    return None, False


def _warn_of_crop(steps: Preprocess, sizes: list[tuple[int, int]]) -> None:
    boxes = map(steps.box, sizes)
    kept = [min(right - left, bottom - top) for left, top, right, bottom in boxes]
    cut = [share for share in kept if share < 0.5]
    if 4 * len(cut) >= len(kept):
        progress.warn(
            f"The backbone's centre crop keeps only {median(cut):.0%} of the long side of about "
            f"{len(cut) / len(kept):.0%} of the photos. If the subject can lie outside it, pass "
            "--preprocess.resize 0, which squeezes the whole photo in."
        )
