"""The manual: its commands and its notebook run, its links hold, and its reference is complete."""

import re
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

import mcbm
from mcbm import config, options
from mcbm.cli.app import app
from tools.walk_through import run_page

ROOT = Path(__file__).parents[1]
DOCS = ROOT / "docs"
PAGES = [*ROOT.glob("*.md"), *DOCS.glob("*.md")]
SAYS = {
    "explain": r"(?s)Black box \(own head\).*charlie",
    "teach": r"(?s)confirmed: True.*scratch",
    "ship": r"(?s)no pattern.*These photos differ.*pattern \d+ is [\d.]+ times as common",
}


@pytest.mark.slow
@pytest.mark.parametrize("name", SAYS)
def test_every_command_of_a_walk_through_runs(name, tmp_path):
    page = run_page(DOCS / f"{name}.md", tmp_path)
    assert re.search(SAYS[name], "".join(re.findall(r"(?s)```text\n(.*?)```", page)))


@pytest.mark.slow
def test_the_notebook_runs_and_shows_a_run_a_review_and_an_explanation(tmp_path):
    notebook = nbformat.read(DOCS / "tour.ipynb", 4)
    NotebookClient(notebook, resources={"metadata": {"path": tmp_path}}).execute()
    outputs = (output for cell in notebook.cells for output in cell.get("outputs", ()))
    run, review, why = (out.data for out in outputs if out.output_type == "execute_result")
    assert "<table" in run["text/html"] and "<img" in review["text/html"] and why["image/png"]


def test_a_run_and_a_review_show_names_as_text(grounded_run):
    run = mcbm.Run(grounded_run)
    run.rename(run.review(1)[0]["name"], "<b>bold")
    for shown in (run._repr_html_(), run.review(2)._repr_html_()):
        assert "&lt;b&gt;bold" in shown and "<b>" not in shown
    assert shown.count("<img") == 16


def test_every_link_leads_to_a_file_and_a_heading():
    for page in PAGES:
        for file, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / file if file else page
            assert target.exists(), (page, file)
            titles = re.findall(r"(?m)^#+ (.*)", target.read_text()) if anchor else [""]
            anchors = [re.sub(r"[^\w -]", "", t).lower().replace(" ", "-") for t in titles]
            assert anchor in anchors, (page, file, anchor)


def test_the_reference_names_every_command_setting_method_and_metric(grounded):
    kinds = config.Settings, config.FinetuneSettings, config.AuditSettings
    names = {name.rpartition(".")[2] for kind in kinds for name in options._names(kind)}
    names |= {*app, *app["concepts"], *dir(mcbm.Run), *mcbm.Run(grounded).evaluate()}
    words = set(re.findall(r"\w[\w-]*", (DOCS / "reference.md").read_text()))
    wanted = {name.removesuffix("_interval") for name in names if name[0] not in "_-"}
    assert not wanted - words
