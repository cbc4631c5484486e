"""A table from text to text in the cache. A damaged one is deleted, and starts again empty."""

import sqlite3
from collections.abc import Iterable
from itertools import islice
from pathlib import Path

from mcbm.store.database import Database, StorageError

_TABLE = "entries (key TEXT PRIMARY KEY, value TEXT)"
_AT_ONCE = 900  # Older SQLite takes 999 values.


def look_up(index: Path, keys: Iterable[str]) -> dict[str, str]:
    entries, waiting = dict[str, str](), iter(keys)
    try:
        with Database(index, _TABLE).transaction() as database:
            while some := list(islice(waiting, _AT_ONCE)):
                query = f"SELECT key, value FROM entries WHERE key IN ({','.join('?' * len(some))})"
                entries.update(database.execute(query, some))
        return entries
    except StorageError as error:
        _delete_if_damaged(index, error)
        return {}


def insert(index: Path, entries: dict[str, str]) -> None:
    try:
        with Database(index, _TABLE).transaction() as database:
            database.executemany("INSERT OR REPLACE INTO entries VALUES (?, ?)", entries.items())
    except StorageError as error:
        _delete_if_damaged(index, error)


def _delete_if_damaged(index: Path, error: StorageError) -> None:
    """Delete a corrupt index. One that is only locked, or on a full disk, stays."""
    code = getattr(error.__cause__, "sqlite_errorcode", 0) & 0xFF
    if code in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_ERROR):
        index.unlink(missing_ok=True)
