"""What a run folder holds, and how it is written and read. See docs/run-format.md."""

import os
import shutil
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cache, cached_property, partial
from pathlib import Path
from typing import Any

import pydantic
from torch import Tensor, nn

from mcbm.backbones.backbone import Backbone
from mcbm.backbones.black_box import BlackBox
from mcbm.backbones.devices import pick_device
from mcbm.backbones.loading import check_backbone, open_backbone, save_backbone
from mcbm.concepts.concept_set import Answers, ConceptSet, Rounds
from mcbm.concepts.corrections import Correction
from mcbm.concepts.mark import Mark
from mcbm.config import Compute
from mcbm.data.dataset import Dataset
from mcbm.data.given import found_in
from mcbm.editing.edits import Step
from mcbm.editing.log import Log, Published
from mcbm.evaluation.drift import Sample
from mcbm.evaluation.record import Facts, Metrics
from mcbm.features.extract import Extractor, FeatureIds
from mcbm.features.feature_set import FeatureSet
from mcbm.fields import added
from mcbm.methods.pinned import Asked, Pinned
from mcbm.model.bottleneck import Bottleneck
from mcbm.runtime.errors import McbmError
from mcbm.store import migrate, records
from mcbm.store.files import atomic, remove
from mcbm.store.run import LEARNED, MODEL_FILE, Folder, marker_text
from mcbm.words.vocabulary import Vocabulary

PINNED_FILE = "pinned.safetensors"
_STEPS = pydantic.TypeAdapter(list[Step])


@dataclass(frozen=True)
class Fitted:
    """A fit before any edit: what editing, evaluating and reporting start from."""

    settings: dict[str, Any]
    dataset: Dataset
    features: FeatureIds
    draft: ConceptSet
    black_box: BlackBox | None
    """None if it reads other features than the model does."""
    black_box_test: Tensor
    backbone: str
    """The name of the backbone's folder."""
    facts: Facts
    warnings: list[str]
    asked: Asked
    replicate: int | None = None
    vocabulary: Vocabulary | None = None
    """Without it, the settings say which to load."""
    corrections: list[Correction] = field(default_factory=list)
    """The corrections with which its concepts were learned. `dataset` is without them."""
    light: list[Tensor] | None = added(None)
    """How bright and sharp its photos are, for `monitor`."""
    format: int = migrate.FORMAT

    @cached_property
    def file_name(self) -> str:
        return f"fitted-{records.key(self)}.safetensors"

    @property
    def int8(self) -> bool:
        """Whether the annotator ran in int8."""
        return self.facts.precision.get("annotator") == "int8"


@dataclass(frozen=True)
class Saved:
    """The model file. It follows from a fit and the log."""

    parts: Bottleneck
    backbone: str
    fitted: str
    """The name of the file that holds the `Fitted`."""
    edits: list[Step]
    aucs: list[float | None]
    metrics: Metrics
    answers: dict[str, Answers] = field(default_factory=dict)
    """What was taught, under the names that the concepts have now."""
    corrections: list[Correction] = field(default_factory=list)
    """Those of the edits that apply to this fit."""
    removed: list[Mark] = field(default_factory=list)
    set_aside: list[str] = field(default_factory=list)
    """The ids of the edits that do not apply to this fit."""
    earlier_scores: list[float | None] = field(default_factory=list)
    """This fit's main measure before each edit; None where the heads were not fitted."""
    other_levels: str | None = None
    """If `parts` has only the head in use: the file from which the others can be fitted."""
    warning_kinds: dict[str, str] = field(default_factory=dict)
    """By text, for the warnings whose figures change with edits."""
    unerased: list[str] = field(default_factory=list)
    """The ids of the edits that drop, but could not erase."""
    rounds: dict[str, Rounds] = field(default_factory=dict)
    """Of the `answers`."""
    last_entry: str = ""
    """The id of the last entry of the log that it has taken in."""
    usual: list[Sample] = field(default_factory=list)
    """What `monitor` compares new photos with."""
    format: int = migrate.FORMAT

    @property
    def history(self) -> list[float | None]:
        """The main measure after no edit, after one, and so on up to now."""
        earlier = self.earlier_scores or [None] * len(self.edits)
        return [*earlier, self.metrics.main]

    @property
    def holding(self) -> set[str]:
        """The ids of the edits that are in effect."""
        return {step.id for step in self.edits} - set(self.set_aside)

    def following(self, before: "Saved") -> "Saved":
        """Take over the history of the edits that both have. It must be of the same photos."""
        return replace(
            self,
            earlier_scores=[
                before.history[n]
                if n <= len(before.edits) and self.edits[:n] == before.edits[:n]
                else None
                for n in range(len(self.edits))
            ],
        )


def keep_backbone(folder: Folder, backbone: Backbone, twins: Path | None = None) -> None:
    """Put the backbone in the run, linking to a copy below `twins` if there is one."""
    name = backbone.name
    with suppress(records.DamagedError):
        check_backbone(folder.path / name)
        return
    remove(folder.path / name)
    for twin in list(twins.glob(f"*/*/{name}"))[:1] if twins else []:
        with suppress(OSError, records.DamagedError), atomic(folder.path / name) as copy:
            check_backbone(twin)
            shutil.copytree(twin, copy, copy_function=os.link)
    if not (folder.path / name).exists():
        with atomic(folder.path / name) as copy:
            save_backbone(backbone, copy)


def publish(
    folder: Folder,
    saved: Saved,
    fitted: Fitted,
    report: str | None,
    stored: bool = False,
    beside: Mapping[str, object] | None = None,
) -> None:
    """`stored` says that the fit's file is there, and whole. `beside` has further records."""
    if not stored:
        records.save(folder.path / saved.fitted, fitted)
    files = {MODEL_FILE: saved, **(beside or {})}
    folder.publish(files, saved.metrics.plain(), report, marker_text(fitted.settings))
    hashed = "[0-9a-f]" * 24
    for pattern in (f"fitted-{hashed}.*", f"levels-{hashed}.*", f"backbone-{hashed}"):
        for old in list(folder.path.glob(pattern)):
            if old.name not in (saved.fitted, saved.other_levels, saved.backbone):
                with suppress(PermissionError):  # It is open, on Windows. A later write gets it.
                    remove(old)


def read_saved(folder: Folder) -> Saved:
    return records.load(
        folder.model_file(), Saved, lambda stored: migrate.model(stored, folder.path)
    )


def read_fitted(folder: Folder, saved: Saved) -> Fitted:
    return _load_fitted(folder, saved.fitted)


def _load_fitted(folder: Folder, name: str) -> Fitted:
    fitted = records.load(folder.path / name, Fitted, migrate.fit)
    return replace(fitted, dataset=found_in(folder.path, fitted.dataset))


def last_fit(folder: Folder) -> tuple[Saved | None, Fitted | None]:
    """Return what is whole of a run's model and its fit. Without a model, take the newest fit."""
    saved, fitted = None, None
    with suppress(McbmError):
        saved = read_saved(folder)
    files = sorted(folder.path.glob("fitted-*.safetensors"), key=lambda file: file.stat().st_mtime)
    with suppress(McbmError, IndexError):
        fitted = _load_fitted(folder, saved.fitted if saved else files[-1].name)
    return saved, fitted


def read_pinned(folder: Folder, fitted: Fitted | None) -> Pinned:
    """Return what the run keeps for its next fit. If that file is lost, the fit has most of it."""
    with suppress(records.DamagedError):
        return records.load(folder.path / PINNED_FILE, Pinned)
    return Pinned(fitted.dataset.known, fitted.asked) if fitted else Pinned()


def open_extractor(
    folder: Folder, fitted: Fitted, user_net: nn.Module | str | None, device: str
) -> Extractor:
    backbone = open_backbone(folder.path / fitted.backbone, user_net).to(pick_device(device))
    compute = Compute(device=device, precision=fitted.settings["precision"])
    return Extractor(backbone, compute, "the backbone")


def read_features(
    folder: Folder, fitted: Fitted, user_net: nn.Module | str | None, device: str
) -> FeatureSet:
    """Return a run's features. The backbone is opened only if the cache lacks some."""
    extractor = cache(lambda: open_extractor(folder, fitted, user_net, device))
    ids = fitted.features
    regions = fitted.draft.regions
    if (vectors := ids.read(fitted.dataset.photos)) is None:
        return FeatureSet.of(extractor(), fitted.dataset).with_regions(regions)
    return FeatureSet(fitted.dataset, vectors, ids, pick_device(device), extractor, regions)


def open_log(folder: Folder) -> Log:
    def started() -> None:
        folder.upgrade()
        migrate.after_log(folder.path, folder.path / LEARNED)

    def published() -> Published:
        with suppress(McbmError):
            model = migrate.model(records.load_plain(run / MODEL_FILE), run)
            return Published(_STEPS.validate_python(model["edits"]), model.get("last_entry", ""))
        return Published([], "")

    run = folder.path
    older = partial(migrate.log, run), cache(started), partial(migrate.entries, run)
    return Log(run, *older, published)
