"""A copy of a real run with many more photos, classes or concepts. Its photos repeat."""

import shutil
from dataclasses import replace

import torch

from mcbm.concepts.concept_set import Exemplars
from mcbm.concepts.labels import Labels
from mcbm.store.run import Folder
from mcbm.workflows.saved import publish, read_fitted, read_saved


def enlarged_run(run, out, photos, classes=None, concepts=None):
    """Given `classes` and `concepts`, the labels and the head are random. It has no report."""
    torch.manual_seed(0)
    folder = Folder(shutil.copytree(run, out, ignore=shutil.ignore_patterns("report.html")))
    saved = read_saved(folder)
    fitted = read_fitted(folder, saved)
    old = fitted.dataset
    every = torch.arange(len(old.labels))
    train, val, test = (
        split_rows[torch.arange(round(len(split_rows) * photos / len(every))) % len(split_rows)]
        for split_rows in (every[old.train], every[old.val], every[old.test])
    )
    rows = torch.cat([train, val, test])
    sizes = {"n_train": len(train), "n_val": len(val)}
    fitted = replace(
        fitted,
        dataset=replace(old, photos=old.photos.take(rows), labels=old.labels[rows], **sizes),
        black_box_test=fitted.black_box_test[test - old.test.start],
        draft=replace(fitted.draft, held_out=Labels.of([], 0)),
    )
    if classes:
        saved, fitted = _widened(saved, fitted, classes, concepts)
    publish(folder, replace(saved, fitted=fitted.file_name), fitted, None)
    return out


def _widened(saved, fitted, classes, concepts):
    parts, dataset = saved.parts, fitted.dataset
    names = [f"class number {c}" for c in range(classes)]
    dataset = replace(dataset, classes=names, labels=torch.randperm(len(dataset.labels)) % classes)
    weight = torch.randn(concepts, classes) * (torch.rand(concepts, classes) < 12 / concepts)
    copied = torch.arange(concepts) % len(parts.concepts)
    parts = replace(
        parts,
        classes=names,
        concepts=[
            replace(parts.concepts[old], name=f"concept {k}", column=k, id="")
            for k, old in enumerate(copied)
        ],
        layer=replace(parts.layer.take(copied), costs=None),
        estimates=parts.estimates
        and replace(parts.estimates, directions=parts.estimates.directions[copied]),
        heads=[replace(h, weight=weight, bias=torch.zeros(classes)) for h in parts.heads],
    )
    shown = [
        Exemplars(torch.randint(dataset.n_train, (5,)).tolist(), torch.rand(5, 8, 8))
        for _ in weight
    ]
    draft = replace(fitted.draft, concepts=parts.concepts, layer=parts.layer, exemplars=shown)
    fitted = replace(
        fitted, dataset=dataset, draft=draft, black_box_test=dataset.labels[dataset.test]
    )
    return replace(saved, parts=parts, aucs=[0.9] * concepts), fitted
