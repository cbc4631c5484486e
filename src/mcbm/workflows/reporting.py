"""Gathering what the report and its figures show."""

from contextlib import suppress
from dataclasses import replace

from mcbm.concepts.concept_set import Exemplars
from mcbm.concepts.corrections import corrected
from mcbm.features.feature_set import FeatureSet
from mcbm.grounding.exemplars import top_photos
from mcbm.model.heads import concept_values
from mcbm.report.content import ReportContent
from mcbm.runtime.errors import McbmError
from mcbm.store.run import Folder
from mcbm.store.stages import Stages
from mcbm.workflows.findings import current_findings
from mcbm.workflows.groups import results_of, stored_groups
from mcbm.workflows.provenance import record_of
from mcbm.workflows.saved import Fitted, Saved


def report_content(
    saved: Saved, fitted: Fitted, features: FeatureSet, cached: Stages, run: Folder
) -> ReportContent:
    parts, shown = saved.parts, dict[int, Exemplars]()
    dataset = corrected(fitted.dataset, saved.corrections)
    if parts.regions:
        # A rename keeps the concept's latents and its column, and so its pictures.
        fitted_as = {(c.column, *c.latents) for c in fitted.draft.concepts if c.column is not None}
        new = [
            k
            for k, c in enumerate(parts.concepts)
            if (c.column, *c.latents) not in fitted_as or saved.removed
        ]
        with suppress(McbmError):  # Maps need the backbone, and the photos or their cached cells.
            tops = (
                cached(top_photos)(replace(features, dataset=dataset).seen, parts.layer.take(new))
                if new
                else []
            )
            shown = dict(zip(new, tops, strict=True))
    return ReportContent(
        parts,
        fitted.draft,
        dataset,
        values := concept_values(saved.parts.layer, features.test),
        fitted.black_box_test,
        saved.aucs,
        saved.metrics.plain(),
        fitted.settings,
        shown,
        current_findings(run, saved, fitted.dataset, pictures=True),
        features,
        saved.history,
        record_of(saved, fitted),
        results_of(stored_groups(run), parts, dataset, values),
    )
