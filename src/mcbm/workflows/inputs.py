"""Loading a data set and a backbone so that they suit each other, and any earlier fit."""

from contextlib import suppress
from functools import partial
from pathlib import Path
from statistics import median

import torch
from torch import nn

from mcbm import maths, options, progress
from mcbm.annotators.registry import ANSWERS_FILE
from mcbm.backbones.backbone import Backbone
from mcbm.backbones.loading import check_backbone, load_backbone, saved_references, saved_spec
from mcbm.backbones.preprocess import Preprocess
from mcbm.backbones.purpose import Earlier, Purpose
from mcbm.config import FinetuneSettings, Settings
from mcbm.data import scale
from mcbm.data.dataset import Dataset, load_dataset
from mcbm.data.layouts import Data
from mcbm.errors import McbmError
from mcbm.store.files import sweep_cache
from mcbm.store.run import Folder
from mcbm.workflows.saved import Fitted, backbone_names, read_fitted, read_saved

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
    run = _run_in(folder)
    fitted = earlier_fit(folder)
    stored = saved_spec(run / fitted.backbone) if fitted else None
    earlier = None
    if fitted and stored and _same_backbone(fitted, settings):
        paid = (folder.path / ANSWERS_FILE).exists()
        earlier = Earlier(stored, partial(_holds, run / fitted.backbone), paid)
    if stored is None and module is None:
        stored = saved_spec(Path(settings.backbone))  # the output of `finetune`
    if dataset.photos.bits and stored and settings.bit_depth is None:
        dataset = scale.at_depth(dataset, stored.preprocess.bit_depth)
    scale.announce(dataset.photos)
    rows = maths.sample_rows(dataset.n_train, _MEASURED).tolist()
    photos = [dataset.photos.open(row) for row in rows[:: _MEASURED // _CHECKED]]
    purpose = Purpose(photos, len(dataset.classes), dataset.photos.bits, earlier)
    backbone = load_backbone(settings, device, module, saved_references(folder.path), purpose)
    if settings.preprocess.resize is None:
        _warn_of_crop(backbone.spec.preprocess, [dataset.photos.open(row).size for row in rows])
    return dataset, backbone


def earlier_fit(folder: Folder) -> Fitted | None:
    with suppress(McbmError):
        run = Folder(_run_in(folder))
        return read_fitted(run, read_saved(run))
    return None


def _run_in(folder: Folder) -> Path:
    """A comparison's runs share one backbone, but for those of the method dn."""
    runs = (run for run in folder.path.glob("*/seed-0") if run.parent.name != "dn")
    return min(runs, default=folder.path)


def _same_backbone(fitted: Fitted, settings: object) -> bool:
    given = options.as_json(settings)
    return all(fitted.settings.get(name) == given[name] for name in _SAME_BACKBONE)


def _holds(folder: Path, net: nn.Module) -> bool:
    """Say whether a run's backbone is this network. The folder's name is a hash of both."""
    with suppress(McbmError):
        saved = check_backbone(folder)
        twin = Backbone(net, saved.spec, saved.new_head)
        twin.reference = saved.reference or {}
        return folder.name in backbone_names(twin)
    return False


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
