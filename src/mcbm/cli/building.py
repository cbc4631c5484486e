"""The commands that train something."""

import os
import shlex
import shutil
import sys
from pathlib import Path
from typing import Annotated, Literal

from mcbm.cli import printing
from mcbm.cli.app import FLAT, Device, Flag, Json, Many, app, typed
from mcbm.config import AuditSettings, FinetuneSettings, Settings
from mcbm.options import resolve
from mcbm.runtime.errors import McbmError


@app.command(sort_key=0)
def demo(*, out: Path = Path("mcbm-demo"), device: Device = "auto") -> None:
    """Draw pictures with known concepts, fit a model, and count the concepts that it finds.

    Args:
        out: The run folder.
    """
    from mcbm.demo import demo

    metrics, planted = demo(out, device)
    printing.summary(metrics, out)
    printing.planted(planted)
    # `make demo` runs the command of a virtual environment that is not on the path.
    command = "mcbm" if shutil.which("mcbm") else os.path.relpath(sys.argv[0])
    print("\nTo look at the model and correct it in your browser, run:")
    print(shlex.join([command, "workbench", str(out)]))


@app.command(sort_key=0)
def draw(kind: Literal["shapes", "tiles"], /, *, out: Path) -> None:
    """Draw a small data set to try things on, as the manual does.

    Args:
        kind: Shapes that words can describe, or tiles with defects for a pass or fail check.
        out: A new folder.
    """
    from mcbm.data import drawn, tiles

    if out.exists():
        raise McbmError(f"{out} exists already. Give a new folder.")
    (drawn if kind == "shapes" else tiles).draw_set(out)
    print(f"Drew {len(list(out.rglob('*.png')))} pictures into {out}.")


@app.command(sort_key=1)
def fit(
    data: str,
    /,
    *,
    out: Path,
    config: Path | None = None,
    preset: str | None = None,
    dry_run: Flag = False,
    json: Json = False,
    settings: Annotated[Settings | None, FLAT] = None,
) -> None:
    """Fit a concept bottleneck model to labelled photos. The same command resumes.

    Args:
        data: A folder of class folders, a known data set's folder, a label table or a hub id.
        out: The run folder.
        config: A TOML file of these settings. Flags outrank it.
        preset: paper-cub, paper-isic or paper-imagenet.
        dry_run: Print the concepts, calls, tokens and cost, and send nothing.
    """
    given = typed(settings)
    resolve(Settings, given, config, preset)  # A mistyped setting need not wait for torch.
    from mcbm import api

    if dry_run:
        plan = api.estimate(data, out=out, config=config, preset=preset, **given)
        printing.as_json(plan) if json else printing.plan(plan)
    else:
        metrics = api.fit(data, out=out, config=config, preset=preset, **given).metrics
        printing.as_json(metrics) if json else printing.summary(metrics, out)


@app.command
def compare(
    data: str,
    /,
    *,
    out: Path,
    methods: Many | None = None,
    seeds: int = 3,
    config: Path | None = None,
    preset: str | None = None,
    settings: Annotated[Settings | None, FLAT] = None,
) -> None:
    """Fit several methods over several seeds, and write tables and figures.

    Args:
        data: As for `fit`.
        out: The folder for the runs and the results.
        methods: Of mcbm, lf, dn, vlg-ca, vlg, mcbm-random, vlg-ca-random, vlg-random. Default: all.
        seeds: How many seeds. They share one set of annotations.
        config: As for `fit`.
        preset: As for `fit`.
    """
    resolve(
        Settings, typed(settings), config, preset
    )  # A mistyped setting need not wait for torch.
    from mcbm.evaluation.comparison import markdown
    from mcbm.store.run import Folder
    from mcbm.workflows.compare import compare

    resolved = resolve(
        Settings, typed(settings), config, preset, Folder(out, "compare").kept_settings()
    )
    print(markdown(compare(data, out, methods or [], seeds, resolved)), end="")


@app.command
def audit(
    data: str,
    /,
    *,
    labels: Path,
    json: Json = False,
    config: Path | None = None,
    settings: Annotated[AuditSettings | None, FLAT] = None,
) -> None:
    """Measure an annotator against concept labels made by people.

    Args:
        data: As for `fit`. Only its training photos are used.
        labels: A table of concept labels, or CUB's folder.
        config: A TOML file of these settings.
    """
    resolved = resolve(AuditSettings, typed(settings), config)
    from mcbm.workflows.audit import run_audit

    result = run_audit(data, labels, resolved)
    printing.as_json(result) if json else printing.audit(result)


@app.command
def finetune(
    data: str,
    /,
    *,
    out: Path,
    config: Path | None = None,
    settings: Annotated[FinetuneSettings | None, FLAT] = None,
) -> None:
    """Train a black box on your photos. The same command resumes.

    Args:
        data: As for `fit`, which later takes the same splits.
        out: The folder to write, which is a valid --backbone.
        config: A TOML file of these settings.
    """
    resolved = resolve(FinetuneSettings, typed(settings), config)
    from mcbm.workflows.finetune import finetune

    printing.finetuned(finetune(data, out, resolved), out)
