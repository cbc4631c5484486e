"""A table from text to text in the cache. A damaged one is deleted, and starts again empty."""

from collections.abc import Iterable
from pathlib import Path

from mcbm.store.database import Database, StorageError

_TABLE = "entries (key TEXT PRIMARY KEY, value TEXT)"


def look_up(index: Path, keys: Iterable[str]) -> dict[str, str]:
    query = "SELECT key, value FROM entries WHERE key = ?"
    try:
        with Database(index, _TABLE).transaction() as database:
            return dict(row for key in keys for row in database.execute(query, (key,)))
    except StorageError:
        index.unlink(missing_ok=True)
        return {}


def insert(index: Path, entries: dict[str, str]) -> None:
    try:
        with Database(index, _TABLE).transaction() as database:
            database.executemany("INSERT OR REPLACE INTO entries VALUES (?, ?)", entries.items())
    except StorageError:
        index.unlink(missing_ok=True)
