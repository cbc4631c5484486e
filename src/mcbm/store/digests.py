"""The content hashes of photos that are known to decode, so that each is checked once."""

import sqlite3
from collections.abc import Iterable
from contextlib import closing
from pathlib import Path

from mcbm.store.files import cache_folder
from mcbm.store.records import key


def stamp(path: Path) -> str:
    """Return a value that changes whenever the file does."""
    found = path.stat()
    return key(str(path), found.st_size, found.st_mtime_ns, found.st_ctime_ns, found.st_ino)


def recall(stamps: Iterable[str]) -> dict[str, str]:
    query = "SELECT stamp, digest FROM photos WHERE stamp = ?"
    try:
        with closing(_connect()) as database:
            return dict(row for item in stamps for row in database.execute(query, (item,)))
    except sqlite3.DatabaseError:
        _file().unlink(missing_ok=True)
        return {}


def remember(digests: dict[str, str]) -> None:
    try:
        with closing(_connect()) as database, database:
            database.executemany("INSERT OR REPLACE INTO photos VALUES (?, ?)", digests.items())
    except sqlite3.DatabaseError:
        _file().unlink(missing_ok=True)


def _file() -> Path:
    return cache_folder() / "photos.sqlite"


def _connect() -> sqlite3.Connection:
    database = sqlite3.connect(_file(), timeout=60)
    database.execute("CREATE TABLE IF NOT EXISTS photos (stamp TEXT PRIMARY KEY, digest TEXT)")
    return database
