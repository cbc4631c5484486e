"""Prices, and a cap that counts the requests in flight."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from mcbm.config import LlmSettings
from mcbm.errors import McbmError
from mcbm.store.answers import AnswerStore


class Price(NamedTuple):
    """USD per million tokens."""

    sent: float
    received: float

    def of(self, sent: float, received: float) -> float:
        return (sent * self.sent + received * self.received) / 1e6


# As listed in December 2026, before any discount for cached input.
_LISTED = {
    "gpt-4.1": Price(2.0, 8.0),
    "gpt-4.1-2025-04-14": Price(2.0, 8.0),
    "gpt-6-luna": Price(0.1, 0.5),
    "text-embedding-3-large": Price(0.13, 0.0),
}


def price_of(model: str, settings: LlmSettings | None = None) -> Price | None:
    listed = _LISTED.get(model, (None, None))
    given = (settings.input_price, settings.output_price) if settings else (None, None)
    sent, received = (a if a is not None else b for a, b in zip(given, listed, strict=True))
    return None if sent is None or received is None else Price(sent, received)


class Budget:
    """Shared by all of a run's requests. What was spent earlier is read from the store."""

    def __init__(self, store: AnswerStore, limit: float | None) -> None:
        self.store, self.limit = store, limit
        self.spent = store.totals()["usd"]
        self._held: list[float] = []
        self._changed = threading.Condition()

    @contextmanager
    def holding(self, usd: float) -> Iterator[None]:
        """Set aside the most that a request can cost, for as long as it is in flight."""
        with self._changed:
            while self.limit is not None and self.spent + sum(self._held) + usd > self.limit:
                if not self._held:
                    raise McbmError(
                        f"Stopped at the budget: USD {self.spent:.4f} of {self.limit:g} is spent, "
                        f"and the next request may cost {usd:.4f}. Every answer is saved. Run the "
                        "same command with a larger --budget to go on."
                    )
                self._changed.wait()
            self._held.append(usd)
        try:
            yield
        finally:
            with self._changed:
                self._held.remove(usd)
                self._changed.notify_all()

    def charge(self, usd: float) -> None:
        with self._changed:
            self.spent += usd
