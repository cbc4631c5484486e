"""An SQLite file with one table, which other threads and processes may be using too."""

import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path

from mcbm.runtime.errors import McbmError, brief


class StorageError(McbmError):
    """A database cannot be read or written. The same request may succeed later."""


@dataclass(frozen=True)
class Database:
    file: Path
    table: str
    """As it follows CREATE TABLE."""
    advice: str = ""
    """Ends the message of any error."""

    @contextmanager
    def transaction(self) -> Iterator[sqlite3.Connection]:
        try:
            with closing(sqlite3.connect(self.file, timeout=60)) as connection, connection:
                connection.execute(f"CREATE TABLE IF NOT EXISTS {self.table}")
                yield connection
        except sqlite3.DatabaseError as error:
            message = f"{self.file} cannot be used: {brief(error)}. {self.advice}"
            raise StorageError(message) from error

    def run(self, statement: str, *values: object) -> list[tuple]:
        with self.transaction() as connection:
            return connection.execute(statement, values).fetchall()
