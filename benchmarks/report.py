"""The report's size and speed with 1,000 classes and 2,648 concepts, against a real report's."""

import shutil
import tempfile
from pathlib import Path

from playwright.sync_api import sync_playwright

import mcbm
from benchmarks.birds import grounded_run
from benchmarks.enlarged import enlarged_run
from benchmarks.timing import timed

PHOTOS, CLASSES, CONCEPTS = 40_000, 1000, 2648
VIEWS = ("concepts", "classes", "photos", "discovery", "overview")


def browse(run):
    def visit(view):
        page.locator(f"header nav a[href='#{view}']").click()
        page.wait_for_selector(f"main[data-view={view}]:not(:has(.loading))")

    writing, path = timed(mcbm.Run(run).report)
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        opening = timed(lambda: (page.goto(path.resolve().as_uri()), page.wait_for_selector("h1")))
        seconds = {"write": writing, "open": opening[0]}
        seconds |= {view: timed(visit, view)[0] for view in VIEWS}
    return {"megabytes": path.stat().st_size / 1e6, "seconds": seconds}


def measure(run):
    with tempfile.TemporaryDirectory() as folder:
        large = enlarged_run(run, Path(folder, "run"), PHOTOS, CLASSES, CONCEPTS)
        return {"real": browse(run), "large": browse(large)}


def run(cub, work):
    return measure(grounded_run(cub, work))
