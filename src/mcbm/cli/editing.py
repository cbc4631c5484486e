"""`mcbm concepts ...`"""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from cyclopts import App

from mcbm.cli import printing
from mcbm.cli.app import FLAT, Device, Flag, Json, Many, OwnCode, app

if TYPE_CHECKING:
    from mcbm.run import Run

concepts = App(name="concepts", help="List and correct a run's concepts.", sort_key=5)
app.command(concepts)


@dataclass(frozen=True)
class _Opening:
    backbone: OwnCode = None
    device: Device = "auto"


Opening = Annotated[_Opening | None, FLAT]


def _open(run: Path, how: _Opening | None) -> "Run":
    from mcbm.run import Run

    return Run(run, **vars(how or _Opening()))


@concepts.command(name="list")
def list_(run: Path, /, *, json: Json = False) -> None:
    """List the concepts, with the evidence for their names and the classes that use them."""
    found = _open(run, None).concepts()
    printing.as_json(found) if json else printing.concepts(found)


@concepts.command
def rename(run: Path, old: str, new: str, /, *, how: Opening = None) -> None:
    """Give a concept another name. No prediction changes."""
    printing.change(_open(run, how).rename(old, new))


@concepts.command
def drop(run: Path, /, *names: str, erase: Flag = False, how: Opening = None) -> None:
    """Remove concepts, and refit the head.

    Args:
        erase: Also take what they measure out of all other concepts: for shortcuts.
    """
    printing.change(_open(run, how).drop(*names, erase=erase))


@concepts.command
def merge(run: Path, /, *names: str, name: str | None = None, how: Opening = None) -> None:
    """Replace concepts by their average, and refit the head.

    Args:
        name: The merged concept's name. Default: the first one's.
    """
    printing.change(_open(run, how).merge(*names, name=name))


@concepts.command
def add(run: Path, phrase: str, /, *, examples: Many | None = None, how: Opening = None) -> None:
    """Add a concept, labelled locally from its phrase, and refit the head.

    Args:
        examples: Photos, or folders of photos, that show it. Then the phrase is only its name.
    """
    printing.change(_open(run, how).add(phrase, examples or ()))


@concepts.command
def undo(run: Path, /, *, how: Opening = None) -> None:
    """Take back the last edit."""
    printing.change(_open(run, how).undo())


@concepts.command
def sheet(run: Path, /, *, out: Path, samples: int = 50, how: Opening = None) -> None:
    """Write the photos chosen for each concept, and a table for people to label them in.

    Args:
        out: A new folder.
        samples: The most active photos per concept; as many inactive ones are added.
    """
    table = _open(run, how).sheet(out, samples=samples)
    print(f"Fill in the column `present` with 1 or 0, then fit with --annotator table:{table}")
