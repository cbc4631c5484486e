"""Listing and renaming without torch give what the full edit gives."""

import json
import shutil
import subprocess
import sys

import pytest

import mcbm
from mcbm.store import records
from mcbm.store.run import Folder
from mcbm.workflows import names
from mcbm.workflows.saved import read_saved
from tests.support import tiny


def state(run):
    texts = [(run / name).read_text("utf-8") for name in ("metrics.json", "report.html")]
    return records.key(read_saved(Folder(run))), *texts


@pytest.mark.parametrize("kind", ["run", "grounded_run"])
def test_a_quick_rename_equals_a_full_one(kind, request, tmp_path):
    quick = request.getfixturevalue(kind)
    mcbm.Run(quick).drop(mcbm.Run(quick).concepts()[-1]["name"])
    full, concepts = shutil.copytree(quick, tmp_path / "full"), mcbm.Run(quick).concepts()
    chosen = sorted(concepts, key=lambda own: (not own["weak"], not own["classes"]))[:4]
    for k, concept in enumerate(chosen):
        old, new = concept["name"].upper(), f" {tiny.NASTY}  {k}"
        assert names.rename(Folder(quick), old, new)
        with (run := mcbm.Run(full)).batch():
            run.rename(old, new)
        assert state(quick) == state(full)
    assert mcbm.Run(quick).undo() == mcbm.Run(full).undo()


def test_a_rename_never_leaves_a_stale_report(run, fitted):
    first, second, third = (concept["name"] for concept in mcbm.Run(run).concepts()[:3])
    mcbm.Run(run).drop(first)
    shutil.copy(fitted / "report.html", run)
    mcbm.Run(run).rename(second, "mauve")
    page = (run / "report.html").read_text("utf-8")
    assert '"name":"mauve"' in page and f'"name":"{first}"' not in page
    (run / "report.html").unlink()
    mcbm.Run(run).rename(third, "ochre")
    assert '"name":"ochre"' in (run / "report.html").read_text("utf-8")


def test_a_rename_and_a_list_import_no_torch(grounded_run):
    old = mcbm.Run(grounded_run).concepts()[0]["name"]
    script = """
import sys
from mcbm.cli import main
run, old = sys.argv[1:]
for arguments in (["rename", run, old, "mauve"], ["regions", run], ["list", run]):
    assert main(["concepts", *arguments]) == 0
assert "torch" not in sys.modules
"""
    command = [sys.executable, "-c", script, grounded_run, old]
    assert "mauve" in subprocess.run(command, check=True, capture_output=True, text=True).stdout
    assert len(json.loads((grounded_run / "metrics.json").read_text())["edits"]) == 1
