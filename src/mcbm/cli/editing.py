"""`mcbm concepts ...`"""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

from cyclopts import App

from mcbm.cli import printing, teaching
from mcbm.cli.app import FLAT, Device, Flag, Json, Many, OwnCode, app
from mcbm.runtime.errors import McbmError

if TYPE_CHECKING:
    from mcbm.run import Run

concepts = App(name="concepts", help="List, correct, teach and check a run's concepts.", sort_key=5)
app.command(concepts)


@dataclass(frozen=True)
class _Opening:
    backbone: OwnCode = None
    device: Device = "auto"


Opening = Annotated[_Opening | None, FLAT]
opened: list["Run"] = []
"""By the present command."""


def open_run(run: Path, how: _Opening | None) -> "Run":
    from mcbm.run import Run

    opened.append(Run(run, **vars(how or _Opening())))
    return opened[-1]


@concepts.command(name="list")
def list_(run: Path, /, *, json: Json = False) -> None:
    """List the concepts, with the evidence for their names and the classes that use them."""
    from mcbm.store.run import Folder
    from mcbm.workflows.names import list_concepts

    listed = list_concepts(Folder(run))
    printing.as_json(listed) if json else printing.concepts(listed)


@concepts.command
def rename(run: Path, old: str, new: str, /, *, how: Opening = None) -> None:
    """Give a concept another name. No prediction changes."""
    printing.change(open_run(run, how).rename(old, new))


@concepts.command
def drop(run: Path, /, *names: str, erase: Flag = False, how: Opening = None) -> None:
    """Remove concepts, and refit the head.

    Args:
        erase: Also take what they measure out of all other concepts: for shortcuts.
    """
    printing.change(open_run(run, how).drop(*names, erase=erase))


@concepts.command
def keep(run: Path, /, *names: str, how: Opening = None) -> None:
    """Use only these concepts, now and after later fits, and refit the head."""
    printing.change(open_run(run, how).keep(*names))


@concepts.command
def merge(run: Path, /, *names: str, name: str | None = None, how: Opening = None) -> None:
    """Replace concepts by their average, and refit the head.

    Args:
        name: The merged concept's name. Default: the first one's.
    """
    printing.change(open_run(run, how).merge(*names, name=name))


@concepts.command
def add(run: Path, phrase: str, /, *, examples: Many | None = None, how: Opening = None) -> None:
    """Add a concept, labelled locally from its phrase, and refit the head.

    Args:
        examples: Photos, or folders of photos, that show it. Then the phrase is only its name.
    """
    printing.change(open_run(run, how).add(phrase, examples or ()))


@concepts.command
def undo(run: Path, /, *, how: Opening = None) -> None:
    """Take back the last edit."""
    print(f"Undone: {(change := open_run(run, how).undo())['edit']}\n")
    printing.change(change)


@concepts.command
def redo(run: Path, /, *, how: Opening = None) -> None:
    """Make the edit that was last taken back again."""
    print(f"Redone: {(change := open_run(run, how).redo())['edit']}\n")
    printing.change(change)


@concepts.command
def sheet(
    run: Path, /, *, out: Path, samples: int = 50, questions: int | None = None, how: Opening = None
) -> None:
    """Write the photos chosen for each concept, and a table for people to label them in.

    Args:
        out: A new folder.
        samples: The most active photos per concept; as many inactive ones are added.
        questions: In place of that, a budget for the whole sheet, spent as `ask` would.
    """
    table = open_run(run, how).sheet(out, samples=samples, questions=questions)
    print(f"Fill in the column `present` with 1 or 0, then fit with --annotator table:{table}")


@concepts.command
def regions(run: Path, /, *, json: Json = False) -> None:
    """List the regions and their concepts. The report's Regions view has their pictures."""
    from mcbm.store.run import Folder
    from mcbm.workflows.names import list_regions

    listed = list_regions(Folder(run))
    printing.as_json(listed) if json else teaching.regions(listed)


@concepts.command
def name_region(run: Path, id: int, name: str, /, *, how: Opening = None) -> None:
    """Name a region, and with it the concepts that read it. No prediction changes."""
    printing.change(open_run(run, how).name_region(id, name))


@concepts.command
def review(
    run: Path,
    /,
    *,
    count: int = 12,
    out: Path | None = None,
    json: Json = False,
    how: Opening = None,
) -> None:
    """List the concepts that matter most. The workbench makes their review quickest.

    Args:
        count: How many concepts.
        out: A PNG file for their patches: a row each, from weak to strong.
    """
    cards = open_run(run, how).review(count, out)
    printing.as_json(cards) if json else teaching.cards(cards)


@concepts.command
def lineup(
    run: Path, concept: str, /, *, out: Path | None = None, json: Json = False, how: Opening = None
) -> None:
    """List patches in mixed order, of which you tick those that show a name, for `confirm-name`.

    Args:
        out: A PNG file for the patches, numbered as in the list.
    """
    patches = open_run(run, how).lineup(concept, out)
    printing.as_json(patches) if json else teaching.lineup(patches)


@concepts.command
def confirm_name(
    run: Path,
    concept: str,
    name: str,
    /,
    *,
    ticked: Many | None = None,
    json: Json = False,
    how: Opening = None,
) -> None:
    """Give a concept a name, or keep its own, if your ticks in its `lineup` confirm that.

    Args:
        ticked: The ids of the patches that show the name.
    """
    result = open_run(run, how).confirm_name(concept, name, ticked or ())
    printing.as_json(result) if json else teaching.confirmed(result)


@concepts.command
def reject(run: Path, concept: str, /, *, how: Opening = None) -> None:
    """Remove a look that is no real feature, with all concepts that would take it over."""
    teaching.rejected(open_run(run, how).reject(concept))


@concepts.command
def skip(run: Path, concept: str, /, *, how: Opening = None) -> None:
    """Note that you cannot tell what a concept shows, so that a review passes over it."""
    printing.change(open_run(run, how).skip(concept))


@concepts.command
def ask(run: Path, name: str, /, *, count: int = 15, how: Opening = None) -> None:
    """Print the training photos whose answers would teach a concept most. The name may be new.

    Args:
        count: How many photos.
    """
    for path in open_run(run, how).ask(name, count):
        print(path)


@concepts.command
def teach(
    run: Path,
    name: str,
    /,
    *,
    present: Many | None = None,
    absent: Many | None = None,
    unknown: Many | None = None,
    point: Many | None = None,
    boxes: Path | None = None,
    json: Json = False,
    how: Opening = None,
) -> None:
    """Create or correct a concept from your answers about training photos, and refit the head.

    Args:
        present: Photos, or folders of photos, that show it.
        absent: Those that do not.
        unknown: Those where you cannot tell. This also takes back an earlier answer.
        point: PATH=X,Y: a yes with its place, as fractions of the photo from its top left.
        boxes: A file or a folder of boxes, whose middles serve as points.
    """
    places = dict(map(_point, point or ()))
    result = open_run(run, how).teach(
        name, present or (), absent or (), unknown=unknown or (), points=places, boxes=boxes
    )
    printing.as_json(result) if json else teaching.taught(result)


def _point(text: str) -> tuple[str, tuple[float, float]]:
    path, _, place = text.rpartition("=")
    with suppress(ValueError):
        x, y = map(float, place.split(","))
        if path:
            return path, (x, y)
    raise McbmError(f"--point takes PATH=X,Y, such as cell.jpg=0.4,0.55, and not {text!r}.")


@concepts.command
def answers(run: Path, /, *, out: Path, how: Opening = None) -> None:
    """Write all taught answers as a table that --annotator table:FILE reads.

    Args:
        out: A .csv file.
    """
    print(open_run(run, how).answers(out))


@concepts.command
def rule(
    run: Path,
    concept: str,
    label: str,
    rule: Literal["for", "against", "never", "free"],
    /,
    *,
    how: Opening = None,
) -> None:
    """Let a concept count only for a class, only against it, or never; and refit the head.

    Args:
        label: The class.
        rule: free lifts an earlier rule.
    """
    teaching.rule(open_run(run, how).rule(concept, label, rule))


@concepts.command
def check(run: Path, table: Path, /, *, json: Json = False, how: Opening = None) -> None:
    """Score the concepts against a table of people's labels, and name the attributes they lack.

    This is an edit: the table becomes the evidence for the names.
    """
    result = open_run(run, how).check(table)
    printing.as_json(result) if json else teaching.checked(result)
