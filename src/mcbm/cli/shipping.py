"""`mcbm target` and `mcbm monitor`"""

from contextlib import suppress
from pathlib import Path

from mcbm.cli import printing
from mcbm.cli.app import Flag, Json, app
from mcbm.cli.editing import Opening, open_run
from mcbm.errors import counted
from mcbm.runtime.errors import McbmError

_CHANGED = 3  # the exit status; 1 and 2 are errors


@app.command(sort_key=7)
def target(
    run: Path,
    /,
    *,
    recall: list[str] | None = None,
    accuracy: float | None = None,
    clear: Flag = False,
    json: Json = False,
    how: Opening = None,
) -> None:
    """Say what the model must achieve, in place of any earlier target. With no flag, show it.

    Args:
        recall: CLASS=SHARE: move the decision until that share of the class is caught. Repeatable.
        accuracy: Mark the closest calls as unsure, until this share of the others is right.
        clear: Go back to no target.
    """
    shares, opened = dict(map(_share, recall or ())), open_run(run, how)
    edits = shares or accuracy is not None or clear
    result = opened.target(shares, accuracy, clear=clear) if edits else {"after": opened.evaluate()}
    if json:
        printing.as_json(result)
    elif result["after"]["target"]:
        printing.target(result["after"])
    else:
        print("The run has no target.")


def _share(text: str) -> tuple[str, float]:
    label, _, share = text.rpartition("=")
    with suppress(ValueError):
        if label:
            return label, float(share)
    raise McbmError(f"--recall takes CLASS=SHARE, such as defective=0.95, and not {text!r}.")


@app.command(sort_key=8)
def monitor(
    run: Path, /, *paths: str, out: Path | None = None, json: Json = False, how: Opening = None
) -> int:
    """Say whether new photos differ from those of the fit. If they do, the exit status is 3.

    Args:
        paths: Photos, and folders to search. They need no labels.
        out: The page to write. Default: monitor.html in the run.
    """
    found = open_run(run, how).monitor(paths, out)
    printing.as_json(found) if json else _monitored(found)
    return _CHANGED if found["changed"] else int(bool(found["unreadable"]))


def _monitored(found: printing.Figures) -> None:
    print(
        "These photos differ from those of the fit:" if found["changed"] else "No change was found."
    )
    print("".join(f"  {text}\n" for text in found["changes"]))
    usual = found["usual"]
    shares = [(f"Taken for {c}", now, usual["classes"][c]) for c, now in found["classes"].items()]
    shares += [(name.capitalize(), found[name], usual[name]) for name in ("unsure", "unfamiliar")]
    rows = [(name, f"{now:.1%}", f"{then:.1%}") for name, now, then in shares]
    printing.table([(counted(found["photos"], "photo"), "Now", "At the fit"), *rows])
    print("\nMost worth labelling:", *found["label_next"], sep="\n  ")
    print(f"Page: {found['page']}")
