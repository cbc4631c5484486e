"""`mcbm.fit`: from photos to a published run."""

import re
from pathlib import Path
from typing import Any

from torch import nn

from mcbm import options, progress
from mcbm.annotators.embedding import EmbeddingAnnotator
from mcbm.bottleneck.model import Model
from mcbm.concepts.editing import Edit
from mcbm.config import Settings
from mcbm.pipeline import baselines, costs
from mcbm.pipeline.adding import Adder
from mcbm.pipeline.finishing import Finisher
from mcbm.pipeline.mechanistic import Mechanistic
from mcbm.pipeline.saved import MODEL_FILE, Fitted, keep_backbone, publish, read_saved
from mcbm.pipeline.workspace import Workspace, open_workspace
from mcbm.report.page import render_page
from mcbm.store.records import DamagedError
from mcbm.store.run import Folder


def fit(
    data: str | Path,
    *,
    out: str | Path,
    backbone: nn.Module | str | Path | None = None,
    config: str | Path | None = None,
    preset: str | None = None,
    **settings: Any,
) -> Model:
    """Fit a concept bottleneck model to labelled photos, and save the run in `out`.

    `settings` are the flags of `mcbm fit`; a dotted flag is a dict, as in `sae={"width": 256}`.
    Fitting to the same `out` again resumes, and redoes only what a changed setting affects.
    """
    resolved, module = _resolve(backbone, settings, config, preset)
    folder = Folder(out)
    with (
        progress.collect_warnings() as warnings,
        open_workspace(data, resolved, folder, module) as work,
    ):
        return fit_in(work, folder, warnings).cpu()


def estimate(
    data: str | Path,
    *,
    out: str | Path,
    backbone: nn.Module | str | Path | None = None,
    config: str | Path | None = None,
    preset: str | None = None,
    **settings: Any,
) -> dict[str, Any]:
    """Return the concepts, calls, tokens and cost of the same `fit`, and send nothing.

    The free stages that this takes are kept in `out`, and the fit goes on from them.
    """
    resolved, module = _resolve(backbone, settings, config, preset)
    with open_workspace(data, resolved, Folder(out), module, will_send=False) as work:
        return costs.plan(work)


def _resolve(
    backbone: nn.Module | str | Path | None,
    given: dict[str, Any],
    config: str | Path | None,
    preset: str | None,
) -> tuple[Settings, nn.Module | None]:
    module = backbone if isinstance(backbone, nn.Module) else None
    if backbone is not None:
        given = given | {"backbone": str(backbone) if module is None else type(module).__name__}
    return options.resolve(Settings, given, config, preset), module


def fit_in(work: Workspace, run: Folder, earlier_warnings: list[str], report: bool = True) -> Model:
    """Run the method of the workspace's settings, and publish the result in `run`."""
    settings, shared = work.settings, work.shared
    warnings = list(earlier_warnings)
    with progress.collect_warnings() as heard:
        if settings.method == "mcbm":
            view, draft = work.view, Mechanistic(work).draft()
        else:
            view, draft = baselines.learn(work)
        caution = shared.annotators.vocabulary.caution
        if caution and isinstance(shared.annotators(settings.annotator), EmbeddingAnnotator):
            progress.warn(caution)
        edits = _earlier_edits(run)
    backbone = view.extract.backbone
    stored = options.as_json(settings) | {"ray": None}
    if settings.base_url:  # An address may hold a password or a key.
        stored["base_url"] = re.sub(r"(?<=//)[^/]*@|[?#].*", "", settings.base_url)
    fitted = Fitted(
        stored,
        work.dataset,
        view.ids,
        draft,
        shared.black_box if view is work.view else None,
        shared.black_box_test,
        keep_backbone(run, backbone, None if run is shared.folder else shared.folder.path),
        {
            "method": settings.method,
            "black_box_kind": "own head" if shared.black_box.own_head else "linear probe",
            "backbone_parameters": sum(p.numel() for p in backbone.parameters()),
            "usage": shared.annotators.usage(),
        },
        list(dict.fromkeys([*warnings, *heard])),
        work.replicate,
    )
    adder = Adder(run, fitted, view.features, lambda: backbone, settings.device)
    saved, material = Finisher(shared.folder, fitted, view.features, adder, settings.device).finish(
        edits
    )
    page = render_page(material, backbone.spec.preprocess, run.path) if report else None
    publish(run, saved, fitted, page)
    return Model(backbone, saved.parts, saved.metrics)


def _earlier_edits(run: Folder) -> list[Edit]:
    try:
        return read_saved(run).edits if (run.path / MODEL_FILE).exists() else []
    except DamagedError:
        progress.warn(f"The model in {run.path} was damaged. Any concept edits must be made again.")
        return []
