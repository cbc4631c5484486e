"""A drop against a fit with cached features, and the start of a command against `import torch`."""

import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import median

import mcbm
from benchmarks.birds import grounded_run
from benchmarks.timing import timed

ROUNDS = 5


def python(*arguments):
    command = [sys.executable, *arguments]
    return timed(subprocess.run, command, check=True, capture_output=True)[0]


def drops(cub, work, folder):
    """The concepts that most classes use are dropped, one after the other."""
    grounded_run(cub, work)
    fit = timed(mcbm.fit, cub, out=folder, domain="bird species", device="cpu")[0]
    run = mcbm.Run(folder)
    used = sorted(run.concepts(), key=lambda concept: -len(concept["classes"]))
    drop = median(timed(run.drop, concept["name"])[0] for concept in used[:ROUNDS])
    return {"cached_fit_s": fit, "drop_s": drop, "fit_over_drop": fit / drop}


def start_up(photo, run):
    """The commands on a default run of the birds. `rename` is an edit, and writes the report."""
    names, ratios = [mcbm.Run(run).concepts()[0]["name"], *(f"name {n}" for n in range(ROUNDS))], {}
    for n in range(ROUNDS):
        torch = python("-c", "import torch")
        for name, arguments in {
            "predict": ["predict", run, photo],
            "rename": ["concepts", "rename", run, *names[n : n + 2]],
            "list": ["concepts", "list", run],
        }.items():
            ratios.setdefault(name, []).append(python("-m", "mcbm", *arguments) / torch)
    return {f"{name}_over_import_torch": median(measured) for name, measured in ratios.items()}


def run(cub, work):
    with tempfile.TemporaryDirectory() as folder:
        birds = Path(folder, "birds")
        return drops(cub, work, birds) | start_up(next(cub.rglob("*.jpg")), birds)
