"""`mcbm inspect`"""

from pathlib import Path

from mcbm.cli import printing
from mcbm.cli.app import Json, Many, app
from mcbm.cli.editing import Opening, open_run
from mcbm.cli.printing import Figures, number, table
from mcbm.runtime.errors import McbmError
from mcbm.store.run import Folder

_SHOWN = 10


@app.command(sort_key=6)
def inspect(
    run: Path,
    /,
    *,
    json: Json = False,
    metadata: Path | None = None,
    remove: Many | None = None,
    relabel: Many | None = None,
    exclude: Many | None = None,
    include: Many | None = None,
    how: Opening = None,
) -> None:
    """Find shortcuts, failing slices, doubtful labels and duplicates; or act on what was found.

    Args:
        run: The run folder.
        metadata: A table with a row per photo and columns such as site or device, to slice by.
        remove: Make the model indifferent to these shortcuts, by their ids. This is an edit.
        relabel: PATH=CLASS: give photos their true class. An edit, which changes no file.
        exclude: Leave these photos out of all that is learned or shown. An edit, too.
        include: Take their exclusion back.
    """
    if bad := [item for item in relabel or [] if "=" not in item]:
        raise McbmError(f"--relabel takes PATH=CLASS, not {bad[0]!r}.")
    if metadata and (remove or relabel or exclude or include):
        raise McbmError("--metadata goes with an inspection, not with an edit. Run them in turn.")
    opened = open_run(run, how)
    if not (remove or relabel or exclude or include):
        findings = opened.inspect(metadata)
        printing.as_json(findings) if json else _findings(findings, run)
        return
    from mcbm.workflows.saved import read_saved

    if remove and opened.findings() is None:
        opened.inspect()
    with opened.batch():
        if include:
            opened.include(*include)
        if relabel:
            classes = read_saved(Folder(run)).parts.classes
            opened.relabel(dict(_split(item, classes) for item in relabel))
        if exclude:
            opened.exclude(*exclude)
        if remove:
            opened.remove_shortcuts(*remove)
    result = opened._change
    printing.as_json(result) if json else _edited(result)


def _split(item: str, classes: list[str]) -> tuple[str, str]:
    """Split PATH=CLASS. Either side may itself hold a "="."""
    label = max((c for c in classes if item.endswith(f"={c}")), key=len, default=None)
    label = item.rpartition("=")[2] if label is None else label
    return item[: -len(label) - 1], label


def _points(effect: float | None) -> str:
    return number(effect and 100 * effect, "+.0f")


def _edited(result: Figures) -> None:
    printing.change(result)
    if removed := result.get("shortcuts"):
        print()
        rows = [
            (s["id"], s["label"], _points(s["effect_before"]), _points(s["effect"]))
            for s in removed
        ]
        table([("Shortcut", "Speaks for", "Effect before, in points", "After"), *rows])


def _section(title: str, header: tuple[str, ...], rows: list[tuple[str, ...]]) -> None:
    print(f"{title}: {len(rows) or 'none found'}")
    if rows:
        table([header, *rows[:_SHOWN]])
        print("... --json gives them all.\n" * (len(rows) > _SHOWN), end="")
    print()


def _findings(findings: Figures, run: Path) -> None:
    _section(
        "Marks that go with a class, likely shortcuts first",
        ("Id", "Speaks for", "In its photos", "Effect, in points", "Black box", "Looks foreign"),
        [
            (
                s["id"],
                s["label"],
                f"{s['share']:.0%}",
                _points(s["effect"])
                + " (removed)" * s["removed"]
                + " (may be chance)" * (s["significant"] is False and not s["removed"]),
                _points(s["black_box_effect"]),
                ", ".join(s["foreign"]) or "no",
            )
            for s in findings["shortcuts"]
        ],
    )
    for shortcut in (shortcut for shortcut in findings["shortcuts"] if shortcut["suspect"]):
        print(
            f"{shortcut['id']} may be a shortcut. Removing it would change the test accuracy by "
            f"{-100 * shortcut['cost']:+.1f} points: --remove {shortcut['id']}\n"
        )
    _section(
        "Failing slices of the held-out photos",
        ("Photos with", "Count", "Accuracy (95% interval)", "The others"),
        [
            (
                s["description"],
                str(s["count"]),
                "{:.0%} ({:.0%} to {:.0%})".format(s["accuracy"], *s["interval"]),
                f"{s['rest_accuracy']:.0%}",
            )
            for s in findings["slices"]
        ],
    )
    _section(
        "Doubtful labels",
        ("Photo", "Label", "Suggested"),
        [
            (d["image"], d["label"], f"{d['suggested']} ({d['probability']:.0%})")
            for d in findings["doubtful_labels"]
        ],
    )
    _section(
        "Near duplicates across splits or classes",
        ("Photo", "Its copy"),
        [
            tuple(map("{} ({}, {})".format, d["images"], d["splits"], d["labels"]))
            for d in findings["duplicates"]
        ],
    )
    print(f"See the pictures under Findings in {run / 'report.html'} before you remove anything.")
