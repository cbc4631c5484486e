"""`mcbm cache`"""

from mcbm.cli import printing
from mcbm.cli.app import Flag, Json, app
from mcbm.store import upkeep


@app.command(sort_key=30)
def cache(*, clear: Flag = False, json: Json = False) -> None:
    """Show what the cache holds. Runs, edits and paid answers are never in it.

    Args:
        clear: Empty it, but for what a running fit is using.
    """
    if clear:
        upkeep.shrink(0)
    held = upkeep.contents()
    if json:
        printing.as_json(held)
        return
    sizes = held["bytes"] | {"total": sum(held["bytes"].values()), "limit": held["limit"]}
    rows = [(kind.capitalize(), f"{size / 1e9:.2f}") for kind, size in sizes.items()]
    printing.table([(held["folder"], "GB"), *rows])
