"""Every answer of a language model, stored as it arrives and keyed by its request."""

from dataclasses import dataclass
from pathlib import Path

from mcbm.store import migrate
from mcbm.store.database import Database

ANSWERS_FILE = "answers.sqlite"
MAX_REPLY_BYTES = 8 * 2**20
TOO_LONG = "too long"
SERVER_FAULTS = ("timed out", "server error", TOO_LONG, "filtered")
"""Faults that are not the model's own answer. They are billed, but never final."""
_TABLE = (
    "answers (request TEXT PRIMARY KEY, text TEXT, fault TEXT, input_tokens INTEGER,"
    " output_tokens INTEGER, usd REAL, billed INTEGER)"
)
_ADVICE = (
    "It holds answers that may have been paid for, so it is left as it is. Free disk space or "
    "restore the file; if you delete it, every question is asked again."
)


@dataclass(frozen=True)
class Answer:
    text: str
    fault: str = ""
    """Why the text cannot be used, where the server said so: "refused", "cut off", ..."""
    input_tokens: int = 0
    output_tokens: int = 0
    usd: float = 0.0
    cache_writes: int = 0
    """How many of the input tokens cost extra. Only `usd` keeps that."""

    @property
    def from_model(self) -> bool:
        empty = migrate.is_server_fault(self.fault, self.text, self.input_tokens)
        return self.fault not in SERVER_FAULTS and not empty


def has_answers(run: Path) -> bool:
    store = Database(run / ANSWERS_FILE, _TABLE, _ADVICE)
    return store.file.exists() and bool(store.run("SELECT 1 FROM answers LIMIT 1"))


class AnswerStore:
    """Safe to share between threads."""

    def __init__(self, path: Path) -> None:
        self._run = Database(path, _TABLE, _ADVICE).run
        faults = self._run(
            "SELECT DISTINCT SUBSTR(text, 1, 1), fault, input_tokens > 0 FROM answers"
            " WHERE fault != ''"
        )
        failed = not all(Answer(*row).from_model for row in faults)
        self.round: int = max(self._run("PRAGMA user_version")[0][0], int(failed))
        """Rises after each command that left questions to be asked again."""

    def leave_open(self) -> None:
        """Note that a question was given up for a fault of the server's."""
        self._run(f"PRAGMA user_version = {self.round + 1}")

    def get(self, request: str) -> Answer | None:
        rows = self._run("SELECT * FROM answers WHERE request = ?", request)
        return Answer(*rows[0][1:-1]) if rows else None

    def put(self, request: str, answer: Answer, billed: bool = True) -> None:
        tokens = answer.input_tokens, answer.output_tokens
        values = (request, answer.text, answer.fault, *tokens, answer.usd, billed)
        self._run("INSERT INTO answers VALUES (?, ?, ?, ?, ?, ?, ?)", *values)

    def totals(self) -> dict[str, float]:
        ((calls, sent, received, usd, unpriced),) = self._run(
            "SELECT COUNT(*), TOTAL(input_tokens), TOTAL(output_tokens), TOTAL(usd),"
            " TOTAL(usd = 0) FROM answers WHERE billed"
        )
        return {
            "calls": calls,
            "input_tokens": int(sent),
            "output_tokens": int(received),
            "usd": usd,
            "unpriced_calls": int(unpriced),
        }
