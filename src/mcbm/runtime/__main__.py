"""The `mcbm-runtime` command. It prints what `mcbm predict` and `explain` do with --json."""

import argparse
import json
import sys

from . import load
from .errors import McbmError
from .images import UnreadableImageError, photos_in


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("mcbm-runtime", description="Use an exported mcbm model.")
    commands = parser.add_subparsers(dest="command", required=True)
    predict = commands.add_parser("predict", help="classify photos and folders, a JSON line each")
    explain = commands.add_parser("explain", help="explain one decision, as JSON")
    for command in (predict, explain):
        command.add_argument("model", help="the ONNX file")
    predict.add_argument("paths", nargs="+")
    predict.add_argument("--concepts", action="store_true", help="also give every concept's value")
    explain.add_argument("image")
    explain.add_argument("--set", action="append", default=[], metavar="CONCEPT=VALUE")
    return parser


def _fail(error: McbmError) -> int:
    print(f"error: {error}", file=sys.stderr)
    return 1


def main() -> int:
    given, status = _parser().parse_args(), 0
    try:
        model = load(given.model)
        if given.command == "explain":
            changes = {
                name: value for name, _, value in (change.rpartition("=") for change in given.set)
            }
            print(json.dumps(model.explain(given.image, set=changes).to_dict(), indent=2))
            return 0
        for photo in photos_in(given.paths):
            try:
                print(json.dumps(model.predict(photo)[0].to_dict(given.concepts)))
            except UnreadableImageError as error:
                status = _fail(error)
    except McbmError as error:
        return _fail(error)
    return status


if __name__ == "__main__":
    sys.exit(main())
