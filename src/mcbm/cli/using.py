"""The commands that use a finished run."""

import sys
from pathlib import Path
from typing import Annotated, Literal

from cyclopts import Parameter

from mcbm.cli import evaluating, printing
from mcbm.cli.app import FLAT, Device, Flag, Json, Many, OwnCode, app, typed
from mcbm.config import ReadingSettings
from mcbm.runtime.errors import McbmError
from mcbm.store.run import Folder

Level = Annotated[float | None, Parameter(help="Use the head kept for this NCC: 5, 10, ..., 30.")]


@app.command(sort_key=2)
def predict(
    run: Path,
    /,
    *paths: str,
    json: Json = False,
    csv: Flag = False,
    concepts: Flag = False,
    probabilities: Flag = False,
    ncc: Level = None,
    precision: Literal["float32", "bfloat16"] = "float32",
    backbone: OwnCode = None,
    device: Device = "auto",
) -> int:
    """Classify photos. An unreadable one is named and passed over, and the exit status is 1.

    Args:
        run: The run folder.
        paths: Photos, and folders to search.
        csv: Print CSV.
        concepts: Also print every concept's standardised logit.
        probabilities: Also print every class's probability. JSON always has them.
        precision: bfloat16 is faster on some hardware, and changes the last digits.
    """
    if not paths or (json and csv):
        raise McbmError("Give one or more photos or folders, and at most one of --json and --csv.")
    from mcbm.api import open_model
    from mcbm.model.model import gather

    photos = gather(paths)
    model = open_model(Folder(run), backbone, device, precision, ncc is not None, quick=True)
    results, status = model._stream(photos, ncc), 0
    show = printing.predictions(
        "json" if json else "csv" if csv else "text",
        model.concepts * concepts,
        model.classes * probabilities,
    )
    for result in results:
        if isinstance(result, McbmError):
            print(f"error: {result}", file=sys.stderr)
            status = 1
        else:
            show(result)
    return status


@app.command(sort_key=3)
def explain(
    run: Path,
    image: Path,
    /,
    *,
    json: Json = False,
    set: Annotated[list[str] | None, Parameter(allow_leading_hyphen=True)] = None,
    figure: Path | None = None,
    ncc: Level = None,
    backbone: OwnCode = None,
    device: Device = "auto",
) -> None:
    """Show the concepts behind one decision, and the smallest change that flips it.

    Args:
        run: The run folder.
        image: The photo.
        set: CONCEPT=VALUE: a standardised logit (0 removes it), present or absent. Repeatable.
        figure: Also draw it, with where each concept is seen, to a .png, .svg or .pdf file.
    """
    if bad := [item for item in set or [] if "=" not in item]:
        raise McbmError(f"--set takes CONCEPT=VALUE, not {bad[0]!r}.")
    from mcbm.api import open_model

    changes = {name: value for name, _, value in (item.rpartition("=") for item in set or [])}
    model = open_model(Folder(run), backbone, device, every_level=ncc is not None, quick=True)
    explanation = model.explain(image, set=changes, ncc=ncc)
    if figure:
        explanation.save(figure)
    printing.as_json(explanation.to_dict()) if json else printing.explanation(explanation)


@app.command(sort_key=4)
def evaluate(
    run: Path,
    data: str | None = None,
    /,
    *,
    json: Json = False,
    disagreements: Path | None = None,
    boxes: Path | None = None,
    table: Path | None = None,
    metadata: Path | None = None,
    against: Path | None = None,
    backbone: OwnCode = None,
    device: Device = "auto",
    settings: Annotated[ReadingSettings | None, FLAT] = None,
) -> None:
    """Print a run's metrics on its test split, or on other labelled photos.

    Args:
        run: The run folder.
        data: Another data set. Its test split is used, or else all that was not fitted on.
        disagreements: A .csv file to write, of the photos that the black box decides otherwise.
        boxes: COCO, VOC or YOLO boxes, or a table: also say how often the top reason is in one.
        table: A .csv file to write, with every photo's result.
        metadata: A table with a row per photo: also give results by each of its columns.
        against: Another run: also say which is better, on photos that neither learned from.
    """
    from mcbm.run import Run

    opened = Run(run, backbone=backbone, device=device)
    files = {"disagreements": disagreements, "boxes": boxes, "table": table, "metadata": metadata}
    metrics = opened.evaluate(data, against=against, **files, **typed(settings))
    printing.as_json(metrics) if json else evaluating.evaluation(metrics)


@app.command
def report(
    run: Path,
    /,
    *,
    figure: Literal["accuracy", "density", "pruning", "sankey", "confusion", "concepts"]
    | None = None,
    out: Path | None = None,
    names: Many | None = None,
    backbone: OwnCode = None,
    device: Device = "auto",
) -> None:
    """Write report.html again, or one of its figures.

    Args:
        run: The run folder.
        figure: The figure to write instead.
        out: Its .png, .svg or .pdf file. Default: FIGURE.png.
        names: The classes of sankey and confusion, or the concepts of concepts.
    """
    if not figure and (out or names):
        raise McbmError("--out and --names go with --figure.")
    from mcbm.run import Run

    opened = Run(run, backbone=backbone, device=device)
    if figure:
        out = out or Path(f"{figure}.png")
        opened.figure(figure, out, names=names or ())
    print(out or opened.report())


@app.command
def export(
    run: Path,
    /,
    *,
    onnx: Path,
    maps: Flag = False,
    unfamiliar: Flag = False,
    backbone: OwnCode = None,
) -> None:
    """Write the model as ONNX: an image in, class probabilities and concept values out.

    Args:
        run: The run folder.
        onnx: The file to write.
        maps: Add a third output, with each grounded concept's map.
        unfamiliar: Add a last output, true for a photo that is unlike the training photos.
    """
    from mcbm.run import Run

    gap = Run(run, backbone=backbone).export_onnx(onnx, maps=maps, unfamiliar=unfamiliar)
    print(f"Wrote {onnx}. Its largest difference from PyTorch in onnxruntime is {gap:.1e}.")
