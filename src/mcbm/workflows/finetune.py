"""`mcbm finetune`: from photos to a folder that is a valid backbone."""

import json
from pathlib import Path
from typing import Any

from mcbm import maths, progress
from mcbm.backbones.black_box import fit_probe
from mcbm.backbones.devices import pick_device
from mcbm.backbones.finetune import Trainer, layers_before
from mcbm.backbones.loading import SPEC_FILE, save_backbone
from mcbm.config import Compute, FinetuneSettings, Settings
from mcbm.features.extract import Extractor
from mcbm.runtime.errors import McbmError
from mcbm.store.files import atomic, write_text
from mcbm.store.run import Folder
from mcbm.workflows.inputs import load_inputs


def finetune(data: str | Path, out: Path, settings: FinetuneSettings) -> dict[str, Any]:
    folder = Folder(out, "finetune")
    folder.check_writable()
    device = pick_device(settings.device)
    dataset, backbone = load_inputs(data, settings, folder, device)
    if backbone.spec.library == "onnx":
        raise McbmError("An ONNX model cannot be fine-tuned. Train it in its own framework.")
    layers_before(backbone.net, settings.train_from)  # Refuse a wrong name before the slow part.
    with folder.writing():
        seen = dataset.photos.take(range(dataset.seen.stop))
        features = Extractor(backbone, Compute(device=settings.device), "the backbone")(seen)
        progress.say("Fitting a linear probe to start from.")
        whitener = maths.Whitener(features[dataset.train], device)
        labels = dataset.labels[dataset.seen]
        probe = fit_probe(features, labels, whitener, dataset.n_train, True, Settings.layer_passes)
        trainer = Trainer(backbone, probe, dataset, settings)
        tuned, state = trainer.train(out / "checkpoint.safetensors")
        tuned.splits = dataset.splits | {d: s for d, s in backbone.splits.items() if s != "test"}
        figures = {
            "validation_balanced_accuracy": state.scores,
            "best_epoch": state.best_epoch,
            "test_balanced_accuracy": trainer.score(dataset.test),
        }
        with atomic(out / "finetune-metrics.json") as partial:
            staging = partial.with_suffix("")
            save_backbone(tuned, staging)
            # The spec goes last: it holds the checksums that make the others valid.
            for file in sorted(staging.iterdir(), key=lambda file: file.name == SPEC_FILE):
                file.replace(out / file.name)
            staging.rmdir()
            write_text(partial, json.dumps(figures, indent=2) + "\n")
    return figures
