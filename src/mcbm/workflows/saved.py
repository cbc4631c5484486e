"""What a run folder holds, and how it is written and read. See docs/run-format.md."""

import os
import shutil
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from torch import Tensor

from mcbm.annotators.embedding.vocabulary import Vocabulary
from mcbm.backbones.backbone import Backbone
from mcbm.backbones.black_box import BlackBox
from mcbm.backbones.loading import check_backbone, save_backbone
from mcbm.concepts.concept_set import ConceptSet
from mcbm.concepts.corrections import Correction
from mcbm.data.dataset import Dataset
from mcbm.editing.edits import Edit
from mcbm.features.extract import FeatureIds
from mcbm.model.bottleneck import Bottleneck
from mcbm.store import migrate, records
from mcbm.store.files import atomic, remove
from mcbm.store.lessons import Answers
from mcbm.store.run import Folder, marker_text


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
    facts: dict[str, Any]
    """Goes into metrics.json as it is."""
    warnings: list[str]
    replicate: int | None = None
    vocabulary: Vocabulary | None = None
    """Without it, the settings say which to load."""
    format: int = migrate.FORMAT

    @cached_property
    def file_name(self) -> str:
        return f"fitted-{records.key(self)}.safetensors"

    @property
    def int8(self) -> bool:
        """Whether the annotator ran in it."""
        return self.facts.get("precision", {}).get("annotator") == "int8"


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
    answers: dict[str, Answers] = field(default_factory=dict)
    """What was taught, under the names that the concepts have now."""
    corrections: list[Correction] = field(default_factory=list)
    """Those of the edits that apply to this fit."""
    earlier_scores: list[float | None] = field(default_factory=list)
    """This fit's main measure before each edit; None where the heads were not fitted."""
    format: int = migrate.FORMAT

    @property
    def history(self) -> list[float | None]:
        """The main measure after no edit, after one, and so on up to now."""
        earlier = self.earlier_scores or [None] * len(self.edits)
        return [*earlier, self.metrics[self.metrics["main_measure"]]]

    def following(self, before: "Saved") -> "Saved":
        """Take over the history of the edits that both have."""
        return replace(
            self,
            earlier_scores=[
                before.history[n]
                if n <= len(before.edits) and self.edits[:n] == before.edits[:n]
                else None
                for n in range(len(self.edits))
            ],
        )


def backbone_names(backbone: Backbone) -> list[str]:
    """Return the name of the backbone's folder, and others that it may have in a stored run."""
    ids = migrate.backbone_ids(backbone)
    return [f"backbone-{records.key(own, backbone.new_head)}" for own in ids]


def keep_backbone(folder: Folder, backbone: Backbone, twins: Path | None = None) -> str:
    """Put the backbone in the run, linking to a copy below `twins` if there is one."""
    name = backbone_names(backbone)[0]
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


def publish(
    folder: Folder, saved: Saved, fitted: Fitted, report: str | None, stored: bool = False
) -> None:
    """`stored` says that the fit's file is there, and whole."""
    if not stored:
        records.save(folder.path / saved.fitted, fitted)
    marker = marker_text({"grounding": fitted.settings["grounding"]})
    folder.publish(saved, saved.metrics, report, marker)
    hashed = "[0-9a-f]" * 24
    for old in [*folder.path.glob(f"fitted-{hashed}.*"), *folder.path.glob(f"backbone-{hashed}")]:
        if old.name not in (saved.fitted, saved.backbone):
            remove(old)


def read_saved(folder: Folder) -> Saved:
    return records.load(folder.model_file(), Saved, migrate.model)


def read_fitted(folder: Folder, saved: Saved) -> Fitted:
    return records.load(folder.path / saved.fitted, Fitted, migrate.fit)
