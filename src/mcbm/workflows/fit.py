"""`mcbm fit`: from features to a published run."""

import math
import re
from dataclasses import asdict, replace
from pathlib import Path
from types import ModuleType
from typing import Any

from mcbm import options, progress
from mcbm.annotators.registry import parse
from mcbm.backbones.quick_start import prepare_quick_start
from mcbm.config import Settings
from mcbm.evaluation.record import Facts
from mcbm.features.feature_set import FeatureSet
from mcbm.methods import METHODS, grounded, unplaced
from mcbm.model.model import Model
from mcbm.report.page import render_page
from mcbm.runtime.errors import McbmError
from mcbm.store.run import Folder
from mcbm.store.stages import Stages
from mcbm.workflows import saved as stored
from mcbm.workflows.batch import close_edits
from mcbm.workflows.edit import Editor
from mcbm.workflows.finish import finish, report_content
from mcbm.workflows.prepare import Prepared, is_grounded
from mcbm.workflows.refit import Earlier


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
    features, black_box, black_box_test, annotators, listed, relabelled = prepared
    if settings.random_words and settings.method in ("lf", "dn"):
        raise McbmError("--random-words is for the methods mcbm, vlg and vlg-ca.")
    if settings.follow == "black-box" and settings.method == "dn":
        raise McbmError("--method dn has another backbone than the black box, so cannot follow it.")
    warnings = list(earlier_warnings)
    with progress.collect_warnings() as heard:
        earlier = Earlier(run)
        earlier.log.append()  # An older format's log is made from the model that is replaced here.
        cached = Stages(shared) if shared else earlier.stages(features, settings)
        learn = _method(features, settings).learn
        method_features, concepts = learn(
            features, black_box, annotators, settings, cached, replicate
        )
        if annotators.vocabulary.caution and parse(settings.annotator)[0] == "siglip":
            progress.warn(annotators.vocabulary.caution)
    concepts = earlier.carried_over(concepts, method_features)
    method_features = replace(method_features, dataset=listed)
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
        black_box_test,
        stored.keep_backbone(run, backbone, shared),
        Facts(
            method=settings.method,
            black_box_kind="own head" if black_box.own_head else "linear probe",
            backbone_parameters=sum(p.numel() for p in backbone.parameters()),
            usage=annotators.usage(),
            precision={
                "backbone": method_features.extractor().fast.precision,
                "annotator": checker.clip.extract.fast.precision if checker else None,
            },
        ),
        list(dict.fromkeys([*warnings, *heard])),
        replicate,
        annotators.vocabulary,
        relabelled,
    )
    editor = Editor(run, fitted, method_features)
    history, saved = editor.settle(earlier.log), finish(editor, cached, every_level=True)
    content = report_content(saved, fitted, method_features, cached, run)
    page = None if replicate else render_page(content, backbone.spec.preprocess, run.path)
    stored.publish(run, saved, fitted, page, beside=earlier.remembered)
    close_edits(earlier.log, history)
    prepare_quick_start(backbone, run.path / saved.backbone)
    changes = {"changes": differences} if (differences := earlier.changes(saved)) else {}
    return Model(backbone, saved.parts, saved.metrics.plain() | changes)


def estimate(prepared: Prepared, settings: Settings, run: Folder) -> dict[str, Any]:
    """Count the requests to language models that have no stored answer."""
    features, black_box, _, annotators, *_ = prepared
    cached, method = Earlier(run).stages(features, settings), _method(features, settings)
    concepts, cost = method.estimate(features, black_box, annotators, settings, cached)
    usd = None if math.isnan(cost.usd) else cost.usd
    return {"concepts": concepts, **asdict(cost), "usd": usd, "spent": annotators.usage()}


def _method(features: FeatureSet, settings: Settings) -> ModuleType:
    if is_grounded(features.extractor().backbone, settings):
        return grounded
    lacks_a_map = settings.method == "mcbm" and settings.grounding == "auto"
    return unplaced if lacks_a_map else METHODS[settings.method]
