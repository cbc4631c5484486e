"""Asking a language model many questions: stored, retried, concurrent and within a budget."""

import math
import threading
from collections import Counter
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import replace
from typing import Any, Protocol
from uuid import uuid4

from mcbm import progress
from mcbm.annotators.llm.budget import Budget, Price
from mcbm.annotators.llm.prompts import BadReplyError, Request
from mcbm.annotators.roles import Cost
from mcbm.config import LlmSettings
from mcbm.errors import McbmError
from mcbm.store.answers import Answer
from mcbm.store.records import key

_HOPELESS = 20  # questions without a single usable answer


class Backend(Protocol):
    model: str
    host: str
    stopping: threading.Event

    def complete(self, request: Request) -> Answer: ...

    def embed(self, model: str, texts: list[str]) -> tuple[list[list[float]], int]: ...


class RejectedError(McbmError):
    """The backend does not take this request, and will not if it is sent again."""


def estimate_tokens(request: Request, settings: LlmSettings) -> tuple[int, int]:
    sent = (len(request.text) + len(str(request.schema or ""))) // 4 + 8
    return sent + request.pictures * settings.image_tokens, request.reply_tokens


class Client:
    def __init__(
        self, backend: Backend, budget: Budget, price: Price | None, settings: LlmSettings
    ) -> None:
        self.backend, self.budget, self.settings = backend, budget, settings
        self.price, self._priced = price or Price(0, 0), price is not None
        self.identity = (backend.model, settings.temperature, settings.reasoning_effort)
        self.unanswered: Counter[str] = Counter()
        """Questions that were given up, by their last fault."""
        self._answered = 0
        self._most_seen = 1.0  # real input tokens, as a multiple of the estimate
        self._sees: bool | None = None

    def stored(self, request: Request) -> Answer | None:
        return self.budget.store.get(key(self.identity, request.identity))

    def cost(self, requests: Iterable[Request]) -> Cost:
        """Estimate the requests that have no stored answer."""
        tokens = [estimate_tokens(r, self.settings) for r in requests if self.stored(r) is None]
        sent, received = (sum(pair[side] for pair in tokens) for side in (0, 1))
        usd = self.price.of(sent, received) if self._priced or not tokens else math.nan
        return Cost(len(tokens), sent, received, usd)

    def ask(self, requests: Sequence[Request], description: str) -> list[Any]:
        """Return what each request's `read` made of its reply; None where no reply was usable."""
        identities = [request.identity for request in requests]
        unique = dict(zip(identities, requests, strict=True))
        results, waiting = {}, []
        for identity, request in unique.items():
            if (answer := self.stored(request)) is None:
                waiting.append(identity)
            else:
                results[identity] = request.read(answer.text)
                self._learn(request, answer)
                self._answered += 1
        self.backend.stopping.clear()
        with progress.bar(description, len(waiting)) as advance:
            # The first goes alone: it shows a bad key, and what such a request really costs.
            for batch in (waiting[:1], waiting[1:]):
                with ThreadPoolExecutor(self.settings.concurrency) as pool:
                    futures = {pool.submit(self._ask, unique[i]): i for i in batch}
                    try:
                        for future in as_completed(futures):
                            results[futures[future]] = self._count(*future.result())
                            advance(1)
                    except BaseException:
                        # Requests in flight are paid for, so they finish and are stored.
                        self.backend.stopping.set()
                        pool.shutdown(cancel_futures=True)
                        raise
        return [results[identity] for identity in identities]

    def _count(self, value: Any, fault: str) -> Any:
        self._answered += not fault
        self.unanswered.update([fault] if fault else [])
        if not self._answered and self.unanswered.total() >= _HOPELESS:
            raise McbmError(
                f"{self.backend.model} gave no usable answer to {_HOPELESS} questions ({fault}). "
                "If replies are cut off, raise --llm.max-tokens; a small model may need "
                "--questions.grid 1."
            )
        return value

    def _ask(self, request: Request) -> tuple[Any, str]:
        store, good = self.budget.store, key(self.identity, request.identity)
        fault = "stopped"
        for attempt in range(self.settings.attempts):
            # A fault belongs to this server and reply length. A good answer holds for any.
            failed = key(good, attempt, self.backend.host, self.settings.max_tokens)
            if (answer := store.get(failed)) is not None:
                fault = answer.fault
                continue
            with self.budget.holding(self._worst_case(request)):
                if self.backend.stopping.is_set():
                    break
                answer, value = self._send(request), None
                try:
                    value = None if answer.fault else request.read(answer.text)
                except BadReplyError as error:
                    answer = replace(answer, fault=str(error))
                # An answer about pictures that were never seen must not be kept as a good one.
                doubtful = not self._sees and self._looks_blind(request, answer)
                store.put(uuid4().hex if doubtful else failed if answer.fault else good, answer)
            if doubtful:
                self._check_vision(request, answer)
                free = replace(answer, input_tokens=0, output_tokens=0, usd=0.0)
                store.put(failed if answer.fault else good, free, billed=False)
            if not (fault := answer.fault):
                return value, ""
        return None, fault

    def _worst_case(self, request: Request) -> float:
        sent = estimate_tokens(request, self.settings)[0] * self._most_seen * 1.2
        return self.price.of(sent, self.settings.max_tokens)

    def _learn(self, request: Request, answer: Answer) -> None:
        ratio = answer.input_tokens / estimate_tokens(request, self.settings)[0]
        self._most_seen = max(self._most_seen, ratio)

    def _send(self, request: Request) -> Answer:
        answer = self.backend.complete(request)
        self._learn(request, answer)
        used = (answer.input_tokens, answer.output_tokens)
        usd = self.price.of(*used) if any(used) else self._worst_case(request)
        self.budget.charge(usd)
        return replace(answer, usd=usd)

    @staticmethod
    def _looks_blind(request: Request, answer: Answer) -> bool:
        return bool(request.pictures) and 0 < answer.input_tokens < len(request.text) / 3 + 40

    def _check_vision(self, request: Request, answer: Answer) -> None:
        """Some servers drop pictures for a text-only model in silence. Token counts show it."""
        counts = []
        for parts in ([part for part in request.parts if isinstance(part, str)], ["Say yes."]):
            probe = replace(request, parts=parts)
            with self.budget.holding(self._worst_case(probe)):
                reply = self._send(probe)
                self.budget.store.put(uuid4().hex, reply)
            counts.append(reply.input_tokens)
        if counts[1] < counts[0] and abs(counts[0] - answer.input_tokens) <= 2:
            raise McbmError(
                f"{self.backend.model} ignores the pictures: a request takes as many tokens "
                "without them. It must be a model with vision."
            )
        self._sees = True
