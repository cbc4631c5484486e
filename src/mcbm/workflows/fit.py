"""`mcbm fit`: from features to a published run."""

import math
import re
from dataclasses import asdict, replace
from importlib.metadata import version
from pathlib import Path
from types import ModuleType
from typing import Any

from mcbm import options, progress
from mcbm.annotators.registry import parse
from mcbm.config import Settings
from mcbm.evaluation.drift import usual_light
from mcbm.evaluation.record import Facts
from mcbm.methods import METHODS, grounded, unplaced
from mcbm.methods.pinned import Pinned
from mcbm.methods.study import Study
from mcbm.model.model import Model
from mcbm.report.page import render_page
from mcbm.runtime.errors import McbmError
from mcbm.store.run import Folder
from mcbm.store.stages import Stages
from mcbm.workflows import saved as stored
from mcbm.workflows.batch import close_edits
from mcbm.workflows.edit import Editor
from mcbm.workflows.finish import finish
from mcbm.workflows.pictures import forget_excluded
from mcbm.workflows.prepare import Prepared, is_grounded
from mcbm.workflows.refit import Earlier
from mcbm.workflows.reporting import report_content
from mcbm.workflows.saved import PINNED_FILE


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
    annotators, black_box = prepared.annotators, prepared.black_box
    if settings.random_words and settings.method in ("lf", "dn"):
        raise McbmError("--random-words is for the methods mcbm, vlg and vlg-ca.")
    if settings.follow == "black-box" and settings.method == "dn":
        raise McbmError("--method dn has another backbone than the black box, so cannot follow it.")
    warnings = list(earlier_warnings)
    with progress.collect_warnings() as heard:
        earlier = Earlier(run) if shared else prepared.earlier
        earlier.log.catch_up()
        study = _study(prepared, settings, Stages(shared or run.path), replicate)
        (method_features, concepts), cached = _method(study).learn(study), study.cached
        if annotators.vocabulary.caution and parse(settings.annotator)[0] == "siglip":
            progress.warn(annotators.vocabulary.caution)
    concepts = earlier.carried_over(concepts, method_features)
    method_features = replace(method_features, dataset=prepared.listed)
    backbone, checker = method_features.extractor().backbone, annotators.roles(settings).checker
    as_stored = options.as_json(settings) | {"ray": None}
    if settings.base_url:  # An address may hold a password or a key.
        as_stored["base_url"] = re.sub(r"(?<=//)[^/]*@|[?#].*", "", settings.base_url)
    fitted = stored.Fitted(
        as_stored,
        method_features.dataset,
        method_features.ids,
        concepts,
        None if settings.method == "dn" else black_box,
        prepared.black_box_test,
        backbone.name,
        Facts(
            method=settings.method,
            black_box_kind="own head" if black_box.own_head else "linear probe",
            backbone_parameters=backbone.size,
            usage=annotators.usage(),
            normal=None
            if (normal := prepared.listed.normal) is None
            else prepared.listed.classes[normal],
            version=version("mcbm"),
            precision={
                "backbone": method_features.extractor().rounded.precision,
                "annotator": checker.clip.extract.rounded.precision if checker else None,
            },
        ),
        list(dict.fromkeys([*warnings, *heard])),
        prepared.asked,
        replicate,
        annotators.vocabulary,
        prepared.corrections,
        cached(usual_light)(prepared.features, backbone.spec.preprocess),
    )
    editor = Editor(run, fitted, method_features)
    history = editor.settle(earlier.log)
    earlier.check_nothing_lapses(editor)
    stored.keep_backbone(run, backbone, shared)
    editor.fitted = fitted = forget_excluded(run, fitted, editor.concepts.corrections)
    saved = finish(editor, cached, every_level=True)
    differences = earlier.changes(saved, method_features)
    pinned = replace(
        prepared.pinned, known=prepared.pinned.known | prepared.listed.known, asked=prepared.asked
    )
    content = report_content(saved, fitted, method_features, cached, run)
    page = None if replicate else render_page(content, backbone.spec.preprocess, run.path)
    stored.publish(run, saved, fitted, page, beside=earlier.remembered | {PINNED_FILE: pinned})
    close_edits(earlier.log, history)
    changes = {"changes": differences | {"pinned": prepared.pinned.reasons}} if differences else {}
    return Model(backbone, saved.parts, saved.metrics.plain() | changes)


def estimate(prepared: Prepared, settings: Settings, run: Folder) -> dict[str, Any]:
    """Count the requests to language models that have no stored answer."""
    study = _study(prepared, settings, Stages(run.path, dry=True))
    concepts, cost = _method(study).estimate(study)
    usd = None if math.isnan(cost.usd) else cost.usd
    return {"concepts": concepts, **asdict(cost), "usd": usd, "spent": prepared.annotators.usage()}


def _study(
    prepared: Prepared, settings: Settings, cached: Stages, replicate: int | None = None
) -> Study:
    how = prepared.annotators, settings, cached, replicate
    now = Study(prepared.features, prepared.black_box, *how)
    pinned = prepared.pinned if replicate is None else Pinned()
    if prepared.as_paid_for is None:
        return replace(now, pinned=pinned)
    features, black_box = prepared.as_paid_for
    return replace(now, as_paid_for=Study(features, black_box, *how, pinned))


def _method(study: Study) -> ModuleType:
    settings = study.settings
    if is_grounded(study.features.extractor().backbone, settings):
        return grounded
    lacks_a_map = settings.method == "mcbm" and settings.grounding == "auto"
    return unplaced if lacks_a_map else METHODS[settings.method]
