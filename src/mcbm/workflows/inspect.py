"""`mcbm inspect`: shortcuts, failing slices, doubtful labels and near duplicates."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from torch import Tensor

from mcbm import progress
from mcbm.concepts.corrections import corrected
from mcbm.data.dataset import Dataset
from mcbm.data.duplicates import Duplicate, near_duplicates
from mcbm.data.pictures import data_url
from mcbm.editing.edits import Remove, Step
from mcbm.errors import some
from mcbm.evaluation.metrics import decide
from mcbm.features.feature_set import FeatureSet
from mcbm.inspection import metadata
from mcbm.inspection.candidates import find_candidates
from mcbm.inspection.experiment import CANDIDATES, Experiment, black_box_model, concept_model
from mcbm.inspection.findings import NO_EFFECT, Findings, Picture, Shortcut, Trial, split_of
from mcbm.inspection.labels import doubtful_labels
from mcbm.inspection.slices import Condition, Slice, Term, failing_slices
from mcbm.model.bottleneck import Bottleneck
from mcbm.model.heads import concept_values
from mcbm.model.layer import ConceptLayer
from mcbm.runtime.errors import McbmError
from mcbm.runtime.images import UnreadableImageError
from mcbm.store import records
from mcbm.store.run import Folder
from mcbm.store.stages import Stages
from mcbm.workflows.edit import Editor
from mcbm.workflows.findings import FINDINGS_FILE, model_key, photos_key, read_findings
from mcbm.workflows.finish import finish
from mcbm.workflows.saved import Fitted, Saved

_SLICE_CONCEPTS = 100


def inspect(
    run: Folder, saved: Saved, fitted: Fitted, features: FeatureSet, table: Path | None
) -> None:
    """Inspect the saved model, and store the findings in the run."""
    editor, dataset = Editor(run, fitted, features), corrected(features.dataset, saved.corrections)
    features, rows = replace(features, dataset=dataset), dataset.used.nonzero()[:, 0]
    groups = 3 * dataset.labels + torch.tensor(
        [split_of(dataset, r) for r in range(len(dataset.used))]
    )
    with progress.collect_warnings() as warnings:
        columns = metadata.read_metadata(table, dataset) if table else {}
        metadata.warn_if_predictive(columns, dataset.labels)
        findings = Findings(
            photos_key(dataset),
            model_key(saved),
            _shortcuts(run, saved, fitted, features.seen),
            _slices(saved.parts, features, rows[rows >= dataset.n_train], columns),
            doubtful_labels(features.pooled, dataset.labels, rows[rows < dataset.test.start]),
            _duplicates(dataset, groups, rows),
            warnings,
        )
    shortcuts = [_costed(shortcut, saved, editor) for shortcut in findings.shortcuts]
    records.save(run.path / FINDINGS_FILE, replace(findings, shortcuts=shortcuts))


def _duplicates(dataset: Dataset, groups: Tensor, rows: Tensor) -> list[Duplicate]:
    found = near_duplicates(dataset.photos.take(rows), dataset.labels[rows], groups[rows])
    return [
        replace(pair, rows=(int(rows[pair.rows[0]]), int(rows[pair.rows[1]]))) for pair in found
    ]


def _shortcuts(run: Folder, saved: Saved, fitted: Fitted, seen: FeatureSet) -> list[Shortcut]:
    """Rank by effect, weighted by how foreign a mark looks. A known mark keeps its id."""
    if "maps" not in seen.extractor().backbone.shapes:
        progress.warn("Shortcuts were not searched for: the backbone has no spatial feature map.")
        return []
    last, removed = read_findings(run, fitted.dataset), saved.removed
    earlier = last.shortcuts if last else []
    gone = [shortcut for shortcut in earlier if shortcut.candidate.mark in removed]
    candidates = [shortcut.candidate for shortcut in gone]
    candidates += [
        new
        for new in Stages(run.path)(find_candidates)(seen, seen.dataset.classes, CANDIDATES)
        if not any(new.mark.is_like(shortcut.candidate.mark) for shortcut in gone)
    ]
    shortcuts, theirs = [], fitted.black_box
    for candidate in progress.track(candidates, "Pasting and covering marks", len(candidates)):
        experiment = Experiment(seen, candidate.mark)
        trial = _trial(experiment, saved.parts)
        black_box = experiment.effect(black_box_model(theirs)) if theirs else None
        old = next(
            (shortcut for shortcut in earlier if shortcut.candidate.mark.is_like(candidate.mark)),
            None,
        )
        earlier = [shortcut for shortcut in earlier if shortcut is not old]
        shortcut = Shortcut(old.id if old else "", candidate, black_box, trial)
        shortcuts.append(replace(old, after_removal=trial) if old and old in gone else shortcut)
    shortcuts.sort(key=lambda shortcut: (shortcut.after_removal is not None, -_priority(shortcut)))
    taken = {shortcut.id for shortcut in [*shortcuts, *earlier]}
    free = (f"s{number}" for number in itertools.count(1) if f"s{number}" not in taken)
    return [replace(shortcut, id=shortcut.id or next(free)) for shortcut in shortcuts]


def _costed(shortcut: Shortcut, saved: Saved, editor: Editor) -> Shortcut:
    """Try a suspect's removal, so that its cost is known before it is made."""
    if shortcut.after_removal or not shortcut.is_suspect:
        return shortcut
    with progress.muted():
        editor.follow([*saved.edits, Step(shortcut.id, Remove(shortcut.candidate.mark))])
        after = finish(editor, Stages(editor.run.path), every_level=False)
    return replace(shortcut, cost=saved.metrics.main - after.metrics.main)


def _priority(shortcut: Shortcut) -> float:
    effect = max(shortcut.trial.effect.size, shortcut.black_box.size if shortcut.black_box else 0)
    return max(effect - NO_EFFECT, 1e-3 * effect) * shortcut.candidate.weight


def _trial(experiment: Experiment, parts: Bottleneck) -> Trial:
    def picture(crop: Tensor) -> str:
        return data_url(Image.fromarray(crop.numpy()))

    model = concept_model(parts)
    shown = experiment.examples(model)
    pictures = [Picture(e.kind, picture(e.before), picture(e.after), *e[3:]) for e in shown]
    return Trial(experiment.effect(model), pictures)


def _slices(
    parts: Bottleneck, features: FeatureSet, rows: Tensor, columns: dict[str, metadata.Column]
) -> list[Slice]:
    first, head = features.dataset.n_train, parts.head()
    values = concept_values(parts.layer, features.vectors[first:])[rows - first]
    right = decide(head, values)[1] == features.dataset.labels[rows]

    def conditions() -> Iterator[Condition]:
        use, present = head.weight.abs().sum(1), ConceptLayer(parts.layer).probability(values) > 0.5
        for k in use.topk(min(_SLICE_CONCEPTS, int(use.count_nonzero()))).indices.tolist():
            concept = parts.concepts[k]
            yield Condition(Term(concept.name, concept.id), present[:, k])
            yield Condition(Term(concept.name, concept.id, absent=True), ~present[:, k])
        for name, column in columns.items():
            row_values = [column[row] for row in rows.tolist()]
            for value in filter(None, dict.fromkeys(row_values)):
                holds = torch.tensor([other == value for other in row_values])
                yield Condition(Term(f"{name} is {value}"), holds)

    slices = failing_slices(list(conditions()), right)
    return [replace(failing, rows=rows[failing.rows].tolist()) for failing in slices]


def chosen(findings: Findings | None, ids: Sequence[str]) -> list[Shortcut]:
    if findings is None:
        raise McbmError("These photos have not been inspected. Run `mcbm inspect` first.")
    known = {shortcut.id: shortcut for shortcut in findings.shortcuts}
    if not ids or (unknown := [wanted for wanted in ids if wanted.strip().lower() not in known]):
        problem = f"There is no shortcut {unknown[0]!r}" if ids else "Name at least one shortcut"
        raise McbmError(f"{problem}. The last inspection found {some(known, 20) or 'none'}.")
    return [known[wanted] for wanted in dict.fromkeys(given.strip().lower() for given in ids)]


def repeat_experiments(
    run: Folder, before: Saved, after: Saved, features: FeatureSet
) -> list[dict[str, Any]]:
    """Measure again the shortcuts that a removal, or its undoing, bears on; return the new ones."""
    changed = [
        p for p in before.removed + after.removed if (p in before.removed) != (p in after.removed)
    ]
    if not changed or (findings := read_findings(run, features.dataset)) is None:
        return []
    seen = replace(features, dataset=corrected(features.dataset, after.corrections)).seen

    # One that was removed before this inspection may have been found again, in other places.
    unlisted = [
        p for p in changed if all(p != shortcut.candidate.mark for shortcut in findings.shortcuts)
    ]

    def repeated(shortcut: Shortcut) -> Shortcut:
        mark = shortcut.candidate.mark
        was_removed = shortcut.after_removal is not None and mark not in after.removed
        if not (was_removed or mark in changed or any(map(mark.is_like, unlisted))):
            return shortcut
        experiment = Experiment(seen, mark)
        now = _trial(experiment, after.parts)
        if mark not in after.removed:
            return replace(shortcut, trial=now)
        earlier = shortcut.trial if mark in before.removed else _trial(experiment, before.parts)
        return replace(shortcut, trial=earlier, after_removal=now)

    try:
        findings = replace(findings, shortcuts=list(map(repeated, findings.shortcuts)))
    except UnreadableImageError:  # The edit holds without the photos, but its effect is not known.
        records.save(run.path / FINDINGS_FILE, replace(findings, model=""))
        return []
    records.save(run.path / FINDINGS_FILE, findings)
    return [
        {
            "id": shortcut.id,
            "label": shortcut.candidate.mark.label,
            "effect_before": shortcut.trial.effect.size,
            "effect": shortcut.after_removal.effect.size,
        }
        for shortcut in findings.shortcuts
        if shortcut.after_removal and shortcut.candidate.mark in changed
        if shortcut.candidate.mark in after.removed
    ]
