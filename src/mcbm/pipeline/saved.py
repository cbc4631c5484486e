"""What a run folder holds, and how it is written and read. See docs/run-format.md."""

import json
import os
import shutil
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from torch import Tensor, nn

from mcbm.backbones.backbone import Backbone
from mcbm.backbones.black_box import BlackBox
from mcbm.backbones.devices import pick_device
from mcbm.backbones.extract import FeatureIds
from mcbm.backbones.loading import check_backbone, open_backbone, save_backbone
from mcbm.bottleneck.model import Model
from mcbm.bottleneck.parts import Bottleneck
from mcbm.concepts.draft import Draft
from mcbm.concepts.editing import Edit
from mcbm.data.dataset import Dataset
from mcbm.errors import McbmError
from mcbm.store import records
from mcbm.store.files import atomic, remove, together
from mcbm.store.run import Folder

MODEL_FILE = "model.safetensors"


@dataclass(frozen=True)
class Fitted:
    """A fit before any edit: what editing, evaluating and reporting start from."""

    settings: dict[str, Any]
    dataset: Dataset
    features: FeatureIds
    draft: Draft
    black_box: BlackBox | None
    """None if it reads other features than the model does."""
    black_box_test: Tensor
    backbone: str
    """The name of the backbone's folder."""
    facts: dict[str, Any]
    """Goes into metrics.json as it is."""
    warnings: list[str]
    replicate: int | None = None


@dataclass(frozen=True)
class Saved:
    """The model file. Replacing it is what makes a fit or an edit count."""

    parts: Bottleneck
    backbone: str
    fitted: str
    """The name of the file that holds the `Fitted`."""
    edits: list[Edit]
    aucs: list[float | None]
    metrics: dict[str, Any]


def fitted_name(fitted: Fitted) -> str:
    return f"fitted-{records.key(fitted)}.safetensors"


def keep_backbone(folder: Folder, backbone: Backbone, twins: Path | None = None) -> str:
    """Put the backbone in the run, linking to a copy below `twins` if there is one."""
    name = f"backbone-{records.key(backbone.fingerprint, backbone.new_head)}"
    with suppress(records.DamagedError):
        check_backbone(folder.path / name)
        return name
    remove(folder.path / name)
    for twin in list(twins.glob(f"*/*/{name}"))[:1] if twins else []:
        with suppress(OSError, records.DamagedError), atomic(folder.path / name) as partial:
            check_backbone(twin)
            shutil.copytree(twin, partial, copy_function=os.link)
    if not (folder.path / name).exists():
        with atomic(folder.path / name) as partial:
            save_backbone(backbone, partial)
    return name


def publish(folder: Folder, saved: Saved, fitted: Fitted, report: str | None) -> None:
    """Write everything in full before anything that was there is replaced."""
    records.save(folder.path / saved.fitted, fitted)
    texts = {"metrics.json": json.dumps(saved.metrics, indent=2) + "\n"}
    texts |= {"report.html": report} if report else {}
    with together(*(folder.path / name for name in (MODEL_FILE, *texts))) as (model, *others):
        records.save(model, saved)
        for partial, text in zip(others, texts.values(), strict=True):
            partial.write_text(text, encoding="utf-8", errors="replace")
    hashed = "[0-9a-f]" * 24
    for old in [*folder.path.glob(f"fitted-{hashed}.*"), *folder.path.glob(f"backbone-{hashed}")]:
        if old.name not in (saved.fitted, saved.backbone):
            remove(old)


def read_saved(folder: Folder) -> Saved:
    folder.check()
    if not (folder.path / MODEL_FILE).exists():
        raise McbmError(
            f"{folder.path} has no {MODEL_FILE}: its fit has not finished, or the file was lost. "
            "Run the same `mcbm fit` again."
        )
    return records.load(folder.path / MODEL_FILE, Saved)


def load(
    run: str | Path,
    *,
    backbone: nn.Module | str | None = None,
    device: str = "cpu",
    precision: Literal["float32", "bfloat16"] = "float32",
) -> Model:
    """Open a run's model.

    No code from the run is executed. If its architecture is your own, pass it as `backbone`: a
    module, or "package.module:factory". The weights always come from the run.
    """
    saved = read_saved(Folder(run))
    opened = open_backbone(Path(run, saved.backbone), backbone).to(pick_device(device))
    return Model(opened.at_precision(precision), saved.parts, saved.metrics)
