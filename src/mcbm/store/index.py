"""A table from text to text in the cache. A damaged one is deleted, and starts again empty."""

import sqlite3
from collections.abc import Iterable
from contextlib import closing
from pathlib import Path


def look_up(index: Path, keys: Iterable[str]) -> dict[str, str]:
    query = "SELECT key, value FROM entries WHERE key = ?"
    try:
        with closing(_connect(index)) as database:
            return dict(row for key in keys for row in database.execute(query, (key,)))
    except sqlite3.DatabaseError:
        index.unlink(missing_ok=True)
        return {}


def insert(index: Path, entries: dict[str, str]) -> None:
    try:
        with closing(_connect(index)) as database, database:
            database.executemany("INSERT OR REPLACE INTO entries VALUES (?, ?)", entries.items())
    except sqlite3.DatabaseError:
        index.unlink(missing_ok=True)


def _connect(index: Path) -> sqlite3.Connection:
    database = sqlite3.connect(index, timeout=60)
    database.execute("CREATE TABLE IF NOT EXISTS entries (key TEXT PRIMARY KEY, value TEXT)")
    return database
