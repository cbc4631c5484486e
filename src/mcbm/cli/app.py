"""The parser, and the parameters that several commands share."""

from functools import reduce
from importlib.metadata import version
from typing import Annotated, Any

from cyclopts import App, Parameter

_typed: list[tuple[str, ...]] = []


def _note_typed(_app: App, _commands: Any, arguments: Any) -> None:
    _typed[:] = [a.keys for a in arguments if a.tokens and a.keys]


app = App(
    name="mcbm",
    help="Turn an image classifier into one that decides from about five named concepts.",
    version=lambda: version("mcbm"),
    config=_note_typed,
    help_format="plaintext",
    default_parameter=Parameter(negative_iterable=(), negative_none=()),
    suppress_keyboard_interrupt=False,
)

FLAT = Parameter(name="*")
Flag = Annotated[bool, Parameter(negative=())]
Json = Annotated[bool, Parameter(negative=(), help="Print JSON.")]
Many = Annotated[list[str], Parameter(consume_multiple=True)]
OwnCode = Annotated[
    str | None,
    Parameter(
        help="If the run's architecture is custom code: the package.module:factory to trust."
    ),
]
Device = Annotated[str, Parameter(help="auto, cpu, cuda, cuda:N or mps.")]


def typed(settings: object) -> dict[str, Any]:
    """Return the settings that were on the command line, so that only those outrank a file."""
    given: dict[str, Any] = {}
    for *groups, name in _typed:
        inner = reduce(lambda settings, group: settings.setdefault(group, {}), groups, given)
        inner[name] = reduce(getattr, (*groups, name), settings)
    return given
