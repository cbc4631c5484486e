"""One statement on an SQLite file that holds one table, and that other processes may be using."""

import sqlite3
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path

from mcbm.errors import McbmError, brief


def execute(
    file: Path, table: str, statement: str, values: Sequence[object], advice: str
) -> list[tuple]:
    """Create the `table` if need be. The `advice` ends the message of any error."""
    try:
        with closing(sqlite3.connect(file, timeout=60)) as database, database:
            database.execute(f"CREATE TABLE IF NOT EXISTS {table}")
            return database.execute(statement, values).fetchall()
    except sqlite3.DatabaseError as error:
        raise McbmError(f"{file} cannot be used: {brief(error)}. {advice}") from error
