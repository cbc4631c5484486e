"""Prices, and a cap that counts the requests in flight."""

import math
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from mcbm.config import LlmSettings
from mcbm.runtime.errors import McbmError
from mcbm.store.answers import AnswerStore

_CACHE_WRITE_EXTRA = 0.25  # of the input price, at OpenAI and at Anthropic


class Price(NamedTuple):
    """USD per million tokens."""

    sent: float
    received: float

    def of(self, sent: float, received: float, cache_writes: float = 0) -> float:
        """`cache_writes` are among the tokens that were `sent`."""
        sent += _CACHE_WRITE_EXTRA * cache_writes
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

    def __init__(self, store: AnswerStore, limit: float | None, dry: bool = False) -> None:
        """In a `dry` run nothing may be sent."""
        self.store, self.limit, self.dry = store, limit, dry
        self.spent = store.totals()["usd"]
        self._held: list[float] = []
        self._changed = threading.Condition()

    @contextmanager
    def holding(self, most: Callable[[], float], advice: str = "") -> Iterator[None]:
        """Set aside the most that a request can cost, for as long as it is in flight.

        That is asked again after a wait, since the replies that came meanwhile tell more of it.
        """
        with self._changed:
            limit = math.inf if self.limit is None else self.limit
            while self.spent + sum(self._held) + (usd := most()) > limit:
                if not self._held:
                    raise McbmError(
                        f"Stopped at the budget: USD {self.spent:.4f} of {limit:g} is spent, "
                        f"and the next request may cost {usd:.4f}. Every answer is saved. Run the "
                        f"same command with a larger --budget to go on.{advice}"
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
