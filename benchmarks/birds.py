"""Fits of the bird photos, from which several benchmarks take real inputs."""

import mcbm
from mcbm.store import records
from mcbm.store.run import Folder
from mcbm.workflows.saved import Fitted, read_saved


def grounded_run(cub, work):
    if not (work / "grounded" / "model.safetensors").exists():
        mcbm.fit(cub, out=work / "grounded", domain="bird species", device="cpu")
    return work / "grounded"


def default_run(cub, work):
    """Fit the paper's method. Return the run's folder, its `Fitted` and its features."""
    run = work / "birds"
    if not (run / "model.safetensors").exists():
        mcbm.fit(cub, out=run, domain="bird species", device="cpu", grounding="off")
    fitted = records.load(run / read_saved(Folder(run)).fitted, Fitted)
    return run, fitted, fitted.features.read(fitted.dataset.photos)
