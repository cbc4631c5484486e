"""`mcbm fit`: from features to a published run."""

import math
import re
from dataclasses import asdict, replace
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from mcbm import options, progress
from mcbm.annotators.registry import ANSWERS_FILE, parse
from mcbm.concepts.latents import discover
from mcbm.config import Settings
from mcbm.editing.kept import touched, with_kept
from mcbm.errors import McbmError
from mcbm.features.feature_set import FeatureSet
from mcbm.grounding.regions import NamedRegions, name_regions
from mcbm.methods import METHODS, grounded
from mcbm.model.model import Model
from mcbm.report.page import render_page
from mcbm.store import migrate
from mcbm.store.records import DamagedError
from mcbm.store.run import MODEL_FILE, Folder
from mcbm.store.stages import Stages
from mcbm.workflows import saved as stored
from mcbm.workflows.edit import Editor
from mcbm.workflows.finish import finish
from mcbm.workflows.prepare import Prepared, is_grounded

_SAE_INPUTS = ("sae", "seed", "max_concepts", "probe", "classes", "layer_passes", "precision")


def fit(
    prepared: Prepared,
    settings: Settings,
    run: Folder,
    earlier_warnings: list[str],
    shared: Path | None = None,
    replicate: int | None = None,
) -> Model:
    """Run the settings' method, and publish the result in `run`.

    The runs of a comparison keep their stages in its `shared` folder, and each has a `replicate`.
    """
    features, black_box, black_box_test, annotators = prepared
    if settings.random_words and settings.method in ("lf", "dn"):
        raise McbmError("--random-words is for the methods mcbm, vlg and vlg-ca.")
    warnings = list(earlier_warnings)
    with progress.collect_warnings() as heard:
        saved, earlier = _earlier(run)
        cached = Stages(shared) if shared else _stages_of(run, saved, earlier, features, settings)
        learn = _method(features, settings).learn
        own, concepts = learn(features, black_box, annotators, settings, cached, replicate)
        if annotators.vocabulary.caution and parse(settings.annotator)[0] == "siglip":
            progress.warn(annotators.vocabulary.caution)
    edits = saved.edits if saved else []
    if saved and earlier and concepts.regions and name_regions in cached.given:
        concepts = with_kept(concepts, own.seen, earlier.draft, edits, saved.parts.concepts)
    backbone, checker = own.extractor().backbone, annotators.roles(settings).checker
    as_stored = options.as_json(settings) | {"ray": None}
    if settings.base_url:  # An address may hold a password or a key.
        as_stored["base_url"] = re.sub(r"(?<=//)[^/]*@|[?#].*", "", settings.base_url)
    fitted = stored.Fitted(
        as_stored,
        own.dataset,
        own.ids,
        concepts,
        None if settings.method == "dn" else black_box,
        black_box_test,
        stored.keep_backbone(run, backbone, shared),
        {
            "method": settings.method,
            "black_box_kind": "own head" if black_box.own_head else "linear probe",
            "backbone_parameters": sum(p.numel() for p in backbone.parameters()),
            "usage": annotators.usage(),
            "precision": {
                "backbone": own.extractor().fast.precision,
                "annotator": checker and checker.clip.extract.fast.precision,
            },
        },
        list(dict.fromkeys([*warnings, *heard])),
        replicate,
        annotators.vocabulary,
    )
    saved, content = finish(Editor(run, fitted, own, cached, edits))
    page = None if replicate else render_page(content, backbone.spec.preprocess, run.path)
    stored.publish(run, saved, fitted, page)
    return Model(backbone, saved.parts, saved.metrics)


def estimate(prepared: Prepared, settings: Settings, run: Folder) -> dict[str, Any]:
    """Count the requests to language models that have no stored answer."""
    features, black_box, _, annotators = prepared
    cached, method = (
        _stages_of(run, *_earlier(run), features, settings),
        _method(features, settings),
    )
    concepts, cost = method.estimate(features, black_box, annotators, settings, cached)
    usd = None if math.isnan(cost.usd) else cost.usd
    return {"concepts": concepts, **asdict(cost), "usd": usd, "spent": annotators.usage()}


def _method(features: FeatureSet, settings: Settings) -> ModuleType:
    return (
        grounded
        if is_grounded(features.extractor().backbone, settings)
        else METHODS[settings.method]
    )


def _stages_of(
    run: Folder,
    saved: stored.Saved | None,
    earlier: stored.Fitted | None,
    features: FeatureSet,
    settings: Settings,
) -> Stages:
    """Return the run's stages, with what a fit of the same backbone takes from the earlier fit.

    A run with paid answers keeps its SAE while its inputs stay: the questions follow from it, and
    it comes out a little differently on another machine. A run with concepts to keep as they are
    keeps the regions that they read.
    """
    cached, backbone = Stages(run.path), features.extractor().backbone
    if not (saved and earlier and earlier.backbone in stored.backbone_names(backbone)):
        return cached
    old, new, given = earlier.dataset, features.seen.dataset, options.as_json(settings)
    if (
        (run.path / ANSWERS_FILE).exists()
        and earlier.draft.discovery
        and all(earlier.settings[name] == given[name] for name in _SAE_INPUTS)
        and (old.photos.ids[old.seen], old.n_train) == (new.photos.ids, new.n_train)
        and torch.equal(old.labels[old.seen], new.labels)
    ):
        cached.given[discover] = earlier.draft.discovery
    if (draft := earlier.draft).regions and touched(draft, saved.edits, saved.parts.concepts):
        cached.given[name_regions] = NamedRegions(draft.regions, draft.region_names, {})
    return cached


def _earlier(run: Folder) -> tuple[stored.Saved | None, stored.Fitted | None]:
    """Return the model that the run has now, and the fit that it was made from."""
    if not (run.path / MODEL_FILE).exists():
        return None, None
    try:
        saved = stored.read_saved(run)
    except DamagedError:
        progress.warn(
            f"The model in {run.path} was damaged. Edits but for answers must be made again."
        )
        return None, None
    try:
        fitted = stored.read_fitted(run, saved)
    except DamagedError:
        return saved, None
    edits = migrate.edits(saved.edits, fitted.draft.concepts, saved.parts.concepts)
    return replace(saved, edits=edits), fitted
