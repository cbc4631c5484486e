"""The report's size and speed with 1,000 classes and 2,648 concepts, against a real report's."""

import shutil
from dataclasses import replace

import torch
from playwright.sync_api import sync_playwright

from benchmarks.birds import default_run
from benchmarks.scale import CLASSES, CONCEPTS
from benchmarks.timing import timed
from mcbm.backbones.preprocess import Preprocess
from mcbm.concepts.concept_set import Exemplars
from mcbm.data.dataset import Dataset
from mcbm.evaluation.metrics import measure
from mcbm.report.content import ReportContent
from mcbm.report.page import render_page
from mcbm.store.run import Folder
from mcbm.workflows.saved import read_saved

ROWS = 20_000  # of each split; the real photos are used over and over
VIEWS = ("concepts", "classes", "predictions", "discovery", "overview")


def synthetic(saved, fitted):
    torch.manual_seed(0)
    parts, real = saved.parts, fitted.dataset.photos
    classes = [f"class number {c}" for c in range(CLASSES)]
    photos = real.take(torch.arange(2 * ROWS) % len(real))
    dataset = Dataset(photos, torch.arange(2 * ROWS) % CLASSES, classes, ROWS, 0)
    weight = torch.randn(CONCEPTS, CLASSES) * (torch.rand(CONCEPTS, CLASSES) < 12 / CONCEPTS)
    parts = replace(
        parts,
        classes=classes,
        concepts=[
            replace(parts.concepts[0], name=f"concept {k}", column=k) for k in range(CONCEPTS)
        ],
        layer=parts.layer.take([0] * CONCEPTS),
        heads=[replace(h, weight=weight, bias=torch.zeros(CLASSES)) for h in parts.heads],
    )
    shown = [Exemplars(torch.randint(ROWS, (5,)).tolist(), torch.rand(5, 8, 8)) for _ in weight]
    truth, aucs = dataset.labels[dataset.test], [0.9] * CONCEPTS
    values = torch.randn(ROWS, CONCEPTS) + weight.T[truth]
    figures = saved.metrics | measure(parts, values, truth, truth, aucs, 0)
    draft = replace(fitted.draft, exemplars=shown)
    return ReportContent(parts, draft, dataset, values, truth, aucs, figures, fitted.settings)


def browse(path):
    def visit(view):
        page.get_by_role("link", name=view).click()
        page.wait_for_selector(f"nav a[href='#{view}'][aria-current]")

    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        seconds = {"open": timed(page.goto, path.as_uri())[0]}
        seconds |= {view: timed(visit, view)[0] for view in VIEWS}
    return {"megabytes": path.stat().st_size / 1e6, "seconds": seconds}


def run(cub, work):
    folder, fitted, _ = default_run(cub, work)
    content, large = synthetic(read_saved(Folder(folder)), fitted), work / "large-report.html"
    large.write_text(render_page(content, Preprocess(), work), encoding="utf-8")
    return {"real": browse((folder / "report.html").resolve()), "large": browse(large.resolve())}
