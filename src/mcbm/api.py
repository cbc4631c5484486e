"""`mcbm.fit`, `mcbm.estimate` and `mcbm.load`."""

from os import PathLike
from pathlib import Path
from typing import Any, Literal

from torch import nn

from mcbm import options, progress
from mcbm.backbones.devices import pick_device
from mcbm.backbones.graph import open_quickly
from mcbm.backbones.loading import open_backbone
from mcbm.config import Settings
from mcbm.data.frames import as_path, is_frame
from mcbm.data.layouts import Data
from mcbm.model.model import Model
from mcbm.store.run import Folder
from mcbm.store.upkeep import using_cache
from mcbm.workflows.levels import with_every_level
from mcbm.workflows.saved import read_saved


def fit(
    data: Data,
    *,
    out: str | Path,
    backbone: nn.Module | str | Path | None = None,
    config: str | Path | None = None,
    preset: str | None = None,
    **settings: Any,
) -> Model:
    """Fit a concept bottleneck model to labelled photos, and save the run in `out`.

    `data` and `test` are each a path or a hub id, a DataFrame, a torch data set of
    (photo, label), or a Hugging Face Dataset or DatasetDict.
    `settings` are the flags of `mcbm fit`; a dotted flag is a dict, as in `sae={"width": 256}`.
    Fitting to the same `out` again resumes, and redoes only what a changed setting affects.
    It keeps the settings that are not given. The metrics that it returns then also have "changes".
    """
    from mcbm.workflows import fit as fitting  # `load` need not wait for these.
    from mcbm.workflows.prepare import prepare

    test = _test_in_memory(settings)
    resolved, module, kept = _resolve(backbone, settings, config, preset, Folder(out))
    folder = Folder(out)
    with (
        progress.collect_warnings() as warnings,
        using_cache(),
        prepare(data, resolved, folder, module, test=test, inherited=kept) as ready,
    ):
        return fitting.fit(ready, resolved, folder, warnings).cpu()


def estimate(
    data: Data,
    *,
    out: str | Path,
    backbone: nn.Module | str | Path | None = None,
    config: str | Path | None = None,
    preset: str | None = None,
    **settings: Any,
) -> dict[str, Any]:
    """Return the concepts, calls, tokens and cost of the same `fit`, and send nothing.

    It writes nothing to `out`. Its free stages are kept in the cache, for the fit to go on from.
    """
    from mcbm.workflows import fit as fitting
    from mcbm.workflows.prepare import prepare

    test = _test_in_memory(settings)
    resolved, module, kept = _resolve(backbone, settings, config, preset, Folder(out))
    with (
        using_cache(),
        prepare(
            data, resolved, Folder(out), module, will_send=False, test=test, inherited=kept
        ) as ready,
    ):
        return fitting.estimate(ready, resolved, Folder(out))


def load(
    run: str | Path,
    *,
    backbone: nn.Module | str | None = None,
    device: str = "cpu",
    precision: Literal["float32", "bfloat16"] = "float32",
) -> Model:
    """Open a run's model.

    No code from the run is executed. If its architecture is your own, pass it as `backbone`: a
    module, or "package.module:factory". The weights always come from the run.
    """
    return open_model(Folder(run), backbone, device, precision, every_level=True)


def open_model(
    run: Folder,
    backbone: nn.Module | str | None,
    device: str,
    precision: str = "float32",
    every_level: bool = False,
    quick: bool = False,
) -> Model:
    """Like `load`, but without `every_level` it does not wait for heads that are not in use.

    A `quick` model may run its backbone's cached graph, and then can only predict and explain.
    """
    saved = read_saved(run)
    saved = with_every_level(run, saved) if every_level else saved
    folder, picked = run.path / saved.backbone, pick_device(device)
    quick = quick and (picked.type, precision) == ("cpu", "float32")
    opened = (quick and open_quickly(folder)) or open_backbone(folder, backbone).to(picked)
    return Model(opened.at_precision(precision), saved.parts, saved.metrics.plain())


def _test_in_memory(settings: dict[str, Any]) -> Data:
    """Take such a test set out of the settings, which are saved with the run."""
    return None if isinstance(settings.get("test"), str | PathLike) else settings.pop("test", None)


def _resolve(
    backbone: nn.Module | str | Path | None,
    given: dict[str, Any],
    config: str | Path | None,
    preset: str | None,
    run: Folder,
) -> tuple[Settings, nn.Module | None, options.Inherited]:
    module = backbone if isinstance(backbone, nn.Module) else None
    if backbone is not None:
        given = given | {"backbone": str(backbone) if module is None else type(module).__name__}
    tables = {name: as_path(x) for name, x in given.items() if is_frame(x)}
    given = given | {name: f"table:{path}" for name, path in tables.items()}
    asked = options.asked_for(Settings, given, config, preset)
    kept = options.Inherited.of(run.kept_settings(), asked, module is not None)
    if flags := [f"--{name.replace('_', '-')}" for name in kept.values if name not in asked]:
        progress.say(f"Keeping the run's own {', '.join(flags)}.")
    return options.resolve(Settings, asked, None, None, kept.values), module, kept
