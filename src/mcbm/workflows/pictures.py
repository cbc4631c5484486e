"""Keeping the pictures that a run stores free of excluded photos and removed marks."""

from contextlib import suppress
from dataclasses import replace

from mcbm.concepts.concept_set import ConceptSet
from mcbm.concepts.corrections import Correction, excluded_by
from mcbm.features.feature_set import FeatureSet
from mcbm.grounding.exemplars import cut_patches, top_photos
from mcbm.inspection.findings import Findings, Trial
from mcbm.report.thumbnails import forget_thumbnails
from mcbm.runtime.errors import McbmError
from mcbm.store import migrate, records
from mcbm.store.run import Folder
from mcbm.store.stages import Stages
from mcbm.workflows.findings import FINDINGS_FILE
from mcbm.workflows.saved import Fitted

_SEARCHED = 16  # of a pattern's highest photos, for patches without a mark


def like_patches(concept_set: ConceptSet, seen: FeatureSet, cached: Stages) -> dict[str, list[str]]:
    """Return each pattern's patches, by its id. Those that edits have outdated are cut anew."""
    concepts, marks, hidden = concept_set.concepts, concept_set.removed, seen.dataset.hidden
    stored = {c.id: concept_set.patches[c.id] for c in concepts if c.id in concept_set.patches}
    patches = {
        id: [url for digest, url in urls.items() if url and digest not in hidden and not marks]
        for id, urls in stored.items()
    }
    outdated = [
        k
        for k, c in enumerate(concepts)
        if (marks and c.is_pattern) or len(patches.get(c.id, ())) < len(stored.get(c.id, ()))
    ]
    if outdated:
        with suppress(McbmError):  # It takes the backbone and the photos.
            layer = concept_set.layer.take(outdated)
            tops = cached(top_photos)(seen, layer, *[_SEARCHED] * bool(marks))
            cut = zip(outdated, cached(cut_patches)(seen, layer, tops, marks), strict=True)
            patches |= {concepts[k].id: list(urls.values()) for k, urls in cut}
    return patches


def forget_excluded(run: Folder, fitted: Fitted, corrections: list[Correction]) -> Fitted:
    """Delete the run's pictures of excluded photos, and return the fit without its own."""
    if not (hidden := excluded_by(corrections)):
        return fitted
    forget_thumbnails(run.path, hidden)
    for file in list(run.path.glob("stages/patches-*")):
        with suppress(records.DamagedError):
            if all(map(hidden.isdisjoint, records.load_plain(file)["result"])):
                continue
        file.unlink()
    with suppress(records.DamagedError):
        _forget_experiments(run, hidden)
    patches = {
        id: {digest: "" if digest in hidden else url for digest, url in urls.items()}
        for id, urls in fitted.draft.patches.items()
    }
    same = patches == fitted.draft.patches
    return fitted if same else replace(fitted, draft=replace(fitted.draft, patches=patches))


def _forget_experiments(run: Folder, hidden: set[str]) -> None:
    def without(trial: Trial) -> Trial:
        shown = [picture for picture in trial.pictures if picture.shows_none_of(hidden)]
        return replace(trial, pictures=shown)

    findings = records.load(run.path / FINDINGS_FILE, Findings, migrate.findings)
    shortcuts = [
        replace(
            s, trial=without(s.trial), after_removal=s.after_removal and without(s.after_removal)
        )
        for s in findings.shortcuts
    ]
    if shortcuts != findings.shortcuts:
        records.save(run.path / FINDINGS_FILE, replace(findings, shortcuts=shortcuts))
