"""Asking a language model many questions: stored, retried, concurrent and within a budget."""

import math
import threading
from collections import Counter
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any, Protocol
from uuid import uuid4

from mcbm import progress
from mcbm.annotators.llm.budget import Budget, Price
from mcbm.annotators.llm.prompts import Request
from mcbm.annotators.llm.replies import BadReplyError
from mcbm.annotators.llm.tokens import MOST_PER_PICTURE, TokenCounter
from mcbm.annotators.respondent import Cost, Unasked
from mcbm.config import LlmSettings
from mcbm.runtime.errors import McbmError
from mcbm.store.answers import MAX_REPLY_BYTES, SERVER_FAULTS, TOO_LONG, Answer
from mcbm.store.records import key

_HOPELESS = 20  # questions without a single usable answer
_UNMEASURED = (
    f" Until the model has reported its use, a picture counts as {MOST_PER_PICTURE:,} tokens; "
    "if you know better, give --llm.image-tokens."
)


class Backend(Protocol):
    model: str
    host: str
    stopping: threading.Event

    def complete(self, request: Request) -> Answer: ...

    def embed(self, model: str, texts: list[str]) -> tuple[list[list[float]], int]: ...


class RejectedError(McbmError):
    """The backend does not take this request, and will not if it is sent again."""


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
        self._lost_in_a_row = 0
        self._tokens = TokenCounter(backend.model, settings)
        self._sees: bool | None = None

    def stored(self, request: Request) -> Answer | None:
        return self.budget.store.get(key(self.identity, request.identity))

    def cost(self, requests: Iterable[Request]) -> Cost:
        """Estimate the requests that have no stored answer."""
        waiting = []
        for request in requests:
            if (answer := self.stored(request)) is None:
                waiting.append(request)
            else:
                self._tokens.learn(request, answer)
        sent = sum(map(self._tokens.likely, waiting))
        received = sum(request.reply_tokens for request in waiting)
        usd = self.price.of(sent, received) if self._priced or not waiting else math.nan
        return Cost(len(waiting), sent, received, usd, sum(map(self._tokens.is_guess, waiting)))

    def ask(self, requests: Sequence[Request], description: str) -> list[Any]:
        """Return what each request's `read` made of its reply; None where no reply was usable."""
        identities = [request.identity for request in requests]
        unique = dict(zip(identities, requests, strict=True))
        results, waiting = {}, []
        for identity, request in unique.items():
            if (answer := self.stored(request)) is None:
                waiting.append(identity)
            else:
                self._tokens.learn(request, answer)
                self._answered += 1
                try:
                    results[identity] = request.read(answer.text)
                except BadReplyError as error:  # It was stored under a looser reading.
                    results[identity] = None
                    self.unanswered[str(error)] += 1
        if waiting and self.budget.dry:
            raise Unasked(self.cost(unique.values()))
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
        if fault == TOO_LONG and not self._answered:
            raise McbmError(
                f"The reply from {self.backend.host} is over the limit of {MAX_REPLY_BYTES >> 20} "
                "MB for a server's reply. Check --base-url."
            )
        down = fault in SERVER_FAULTS and fault != "filtered"
        self._lost_in_a_row = self._lost_in_a_row + 1 if down else 0
        if self._lost_in_a_row >= _HOPELESS:
            raise McbmError(
                f"The server at {self.backend.host} failed {_HOPELESS} questions in a row "
                f"({fault}). Check it and --llm.timeout. Every answer is saved; the same command "
                "goes on from here."
            )
        if not self._answered and self.unanswered.total() >= _HOPELESS:
            cure = (
                "The server's safety filter refuses these photos: use another server."
                if fault == "filtered"
                else "If replies are cut off, raise --llm.max-tokens; a small model may need "
                "--questions.grid 1."
            )
            raise McbmError(
                f"{self.backend.model} gave no usable answer to {_HOPELESS} questions ({fault}). "
                + cure
            )
        return value

    def _ask(self, request: Request) -> tuple[Any, str]:
        store, good = self.budget.store, key(self.identity, request.identity)
        fault, final = "stopped", True
        for attempt in range(self.settings.attempts):
            # A fault belongs to this server and reply length. A good answer holds for any.
            failed = key(good, attempt, self.backend.host, self.settings.max_tokens)
            if (earlier := store.get(failed)) is not None and not earlier.from_model:
                earlier = store.get(failed := key(failed))  # A server's fault took this place.
            if earlier is not None:
                fault = earlier.fault
                continue
            with self._reserving(request):
                if self.backend.stopping.is_set():
                    break
                answer, value = self._send(request), None
                try:
                    value = None if answer.fault else request.read(answer.text)
                except BadReplyError as error:
                    answer = replace(answer, text=answer.text or " ", fault=str(error))
                # An answer about pictures that were never seen must not be kept as a good one.
                doubtful = not self._sees and self._looks_blind(request, answer)
                place = uuid4().hex if not answer.from_model else failed if answer.fault else good
                store.put(uuid4().hex if doubtful else place, answer)
            if doubtful:
                self._check_vision(request, answer)
                free = replace(answer, text=answer.text or " ", input_tokens=0, output_tokens=0)
                store.put(place, replace(free, usd=0.0), billed=False)
            if not (fault := answer.fault):
                return value, ""
            final &= answer.from_model
            if fault == "filtered":  # A filter would say the same again.
                break
        if not final:
            store.leave_open()
        return None, fault

    def _reserving(self, request: Request) -> AbstractContextManager[None]:
        def most() -> float:
            sent = self._tokens.most(request)
            return self.price.of(sent, self._tokens.longest_reply, cache_writes=sent)

        return self.budget.holding(most, _UNMEASURED if self._tokens.unmeasured(request) else "")

    def _send(self, request: Request) -> Answer:
        answer = self.backend.complete(request)
        self._tokens.learn(request, answer)
        used = (answer.input_tokens, answer.output_tokens, answer.cache_writes)
        if not any(used):  # What reports no use may still be billed.
            used = (self._tokens.likely(request), self._tokens.longest_reply, 0)
        self.budget.charge(usd := self.price.of(*used))
        return replace(answer, usd=usd)

    @staticmethod
    def _looks_blind(request: Request, answer: Answer) -> bool:
        few = 0 < answer.input_tokens < len(request.text) / 3 + 40
        return few and request.pictures > 0 and answer.from_model

    def _check_vision(self, request: Request, answer: Answer) -> None:
        """Some servers drop pictures for a text-only model in silence. Token counts show it."""
        counts = []
        for parts in ([part for part in request.parts if isinstance(part, str)], ["Say yes."]):
            probe = replace(request, parts=parts)
            with self._reserving(probe):
                reply = self._send(probe)
                self.budget.store.put(uuid4().hex, reply)
            counts.append(reply.input_tokens)
        if counts[1] < counts[0] and abs(counts[0] - answer.input_tokens) <= 2:
            raise McbmError(
                f"{self.backend.model} ignores the pictures: a request takes as many tokens "
                "without them. It must be a model with vision."
            )
        self._sees = True
