"""Loading a data set and a backbone so that they suit each other, and any earlier fit."""

from collections.abc import Collection
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
from torch import nn

from mcbm import maths, options
from mcbm.backbones.backbone import Backbone, Spec
from mcbm.backbones.loading import (
    check_backbone,
    load_backbone,
    saved_references,
    saved_spec,
    saved_splits,
)
from mcbm.backbones.own_head import head_order
from mcbm.backbones.preprocess import Preprocess
from mcbm.backbones.purpose import Earlier, Purpose
from mcbm.backbones.trials import StepsTrial
from mcbm.config import BackboneSettings, DataSettings, FinetuneSettings, Settings
from mcbm.data import scale
from mcbm.data.dataset import Dataset, load_dataset
from mcbm.data.layouts import Data
from mcbm.runtime.errors import McbmError
from mcbm.runtime.reading import Reading
from mcbm.store import migrate
from mcbm.store.answers import has_answers
from mcbm.store.files import sweep_cache
from mcbm.store.run import Folder
from mcbm.workflows.saved import Fitted, last_fit, read_pinned

_MEASURED, _CHECKED = 24, 3  # photos
_SAME_BACKBONE = ("backbone", "weights", "code", "layer", "preprocess")


def load_inputs(
    data: Data,
    settings: Settings | FinetuneSettings,
    folder: Folder,
    device: torch.device,
    module: nn.Module | None = None,
    test: Data = None,
    inherited: Collection[str] = (),
) -> tuple[Dataset, Backbone]:
    sweep_cache()
    fitted = last_fit(Folder(run := _run_in(folder)))[1]
    source = (
        _stored_backbone(run, fitted, settings, inherited) if "backbone" in inherited else settings
    )
    splits = {} if module else saved_splits(Path(source.backbone))
    dataset = load_dataset(
        data, settings, settings.seed, test, splits, read_pinned(folder, fitted).known
    )
    stored = saved_spec(run / fitted.backbone) if fitted else None
    earlier, paid = None, has_answers(folder.path)
    if fitted and stored and _same_backbone(fitted, settings):
        earlier = Earlier(stored, partial(_holds, run / fitted.backbone), paid)
    if stored is None and module is None:
        stored = saved_spec(Path(settings.backbone))  # the output of `finetune`
    pinned = paid or not fitted or bool(splits)
    reading = replace(dataset.photos.reading, colour_managed=True)
    bits, reading = _scale(dataset.photos.bits, reading, stored, pinned, settings)
    dataset = replace(dataset, photos=dataset.photos.read_as(bits, reading))
    scale.announce(
        dataset.photos, dataset.seen.stop, bool(settings.bit_depth or settings.value_range)
    )
    rows = maths.sample_rows(dataset.n_train, _MEASURED).tolist()
    photos = [dataset.photos.open(row) for row in rows[:: _MEASURED // _CHECKED]]
    sizes = [dataset.photos.open(row).size for row in rows]
    needs_head = isinstance(settings, Settings) and not settings.probe

    def best_steps(backbone: Backbone) -> Preprocess:
        order = None
        if isinstance(settings, Settings) and needs_head:
            order = head_order(backbone, dataset.classes, settings.classes)
        return StepsTrial(backbone, dataset, order).best_steps(settings.preprocess)

    how = earlier, sizes, reading, needs_head, best_steps
    purpose = Purpose(photos, len(dataset.classes), bits, *how)
    return dataset, load_backbone(source, device, module, saved_references(folder.path), purpose)


def _scale(
    bits: int | None, reading: Reading, stored: Spec | None, pinned: bool, settings: DataSettings
) -> tuple[int | None, Reading]:
    """Keep a stored scale, unless it would spoil photos.

    With paid answers or a fine-tuned backbone it is `pinned`, and so is the colour management.
    """
    if stored is None:
        return bits, reading
    depth, limits = stored.preprocess.bit_depth, stored.reading.value_range
    if pinned:
        reading = replace(reading, colour_managed=stored.reading.colour_managed)
    if not bits or settings.bit_depth or settings.value_range:
        return bits, reading
    low, high = reading.value_range or (0, 2**bits - 1)
    black, white = limits or (0, 2 ** (depth or 0) - 1)
    if pinned or (black <= low and high <= white and bool(limits) == bool(reading.value_range)):
        return depth, replace(reading, value_range=limits)
    return bits, reading


def _stored_backbone(
    run: Path, fitted: Fitted | None, settings: BackboneSettings, inherited: Collection[str]
) -> BackboneSettings:
    """Take the run's own copy: the original may be gone, and its name may be code to run."""
    names = [fitted.backbone] if fitted else [copy.name for copy in run.glob("backbone-*")]
    if len(names) != 1 or not (run / names[0]).exists() or (fitted and not fitted.black_box):
        raise McbmError(
            f"{run} has no copy of its backbone. Give it again: --backbone {settings.backbone}."
        )
    weights = None if "weights" in inherited else settings.weights
    return replace(settings, backbone=str(run / names[0]), weights=weights)


def _run_in(folder: Folder) -> Path:
    """Return the run to take a backbone from. All runs of a comparison share one, except dn's."""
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
        return folder.name in migrate.backbone_names(twin)
    return False
