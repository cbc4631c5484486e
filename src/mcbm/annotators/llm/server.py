"""One request to an OpenAI-compatible server, and what each way of failing means."""

import base64
import io
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any, TypeVar
from urllib.parse import urlsplit

import httpx2
import openai

from mcbm.annotators.llm.client import RejectedError
from mcbm.annotators.llm.prompts import Picture, Request
from mcbm.config import LlmSettings
from mcbm.errors import McbmError, brief
from mcbm.store.answers import Answer

T = TypeVar("T")

MAX_REPLY_BYTES = 8 * 2**20
_OPENAI = "https://api.openai.com/v1"
_RATE_LIMIT_WAITS = 12
_OUTAGE_WAITS = 4
_FAULTS = {"length": "cut off", "content_filter": "refused"}


class _TooLongError(Exception):
    pass


class _Capped(httpx2.SyncByteStream):
    def __init__(self, stream: Any) -> None:
        self._stream = stream

    def __iter__(self) -> Iterator[bytes]:
        size = 0
        for chunk in self._stream:
            if (size := size + len(chunk)) > MAX_REPLY_BYTES:
                raise _TooLongError
            yield chunk

    def close(self) -> None:
        self._stream.close()


def _cap(response: httpx2.Response) -> None:
    response.stream = _Capped(response.stream)


class Server:
    def __init__(self, model: str, base_url: str | None, settings: LlmSettings) -> None:
        self.model, self.settings = model, settings
        self.url = base_url or os.environ.get("OPENAI_BASE_URL") or _OPENAI
        address = urlsplit(self.url)
        if address.scheme not in ("http", "https") or not address.hostname:
            raise McbmError("--base-url must be an address such as http://localhost:8000/v1.")
        self.host = address.netloc.rpartition("@")[2]
        self.official = (address.scheme, address.hostname) == ("https", "api.openai.com")
        # OpenAI's key goes to OpenAI alone. Any other host gets a key only if one is named.
        self._key_name = settings.key_env or ("OPENAI_API_KEY" if self.official else None)
        self._key = os.environ.get(self._key_name or "", "").strip()
        self.stopping = threading.Event()
        self._unsupported: set[str] = set()
        unsent = dict.fromkeys(("OpenAI-Organization", "OpenAI-Project"), openai.omit)
        headers: Any = {"Accept-Encoding": "identity", **({} if self.official else unsent)}
        self._client = openai.OpenAI(
            api_key=self._key or "none",
            base_url=self.url,
            max_retries=0,
            timeout=settings.timeout,
            default_headers=headers,
            http_client=openai.DefaultHttpxClient(
                event_hooks={"response": [_cap]}, follow_redirects=False
            ),
        )

    def check_key(self) -> None:
        if self._key_name and not self._key:
            named = (
                "the variable named by --llm.key-env" if self.settings.key_env else self._key_name
            )
            raise McbmError(f"No API key for {self.host}: set {named} in the environment.")

    def complete(self, request: Request) -> Answer:
        """Return the reply. One that may have been billed but is of no use has a `fault`."""
        messages: Any = [{"role": "user", "content": [_content(part) for part in request.parts]}]
        options = self._options(request)
        try:
            reply = self._patiently(
                lambda: self._client.chat.completions.create(
                    model=self.model, messages=messages, **options
                )
            )
        except RejectedError as error:
            # Servers differ in what they take. Go without an option that was our own choice.
            ours = {"response_format"} | (
                {"temperature"} if self.settings.temperature is None else set()
            )
            if refused := {name for name in ours & options.keys() if name in str(error)}:
                self._unsupported |= refused
                return self.complete(request)
            if "content_policy" in str(error) or "content_filter" in str(error):
                return Answer("", "refused")
            raise
        except openai.APITimeoutError:
            return Answer("", "timed out")
        except _TooLongError:
            return Answer("", "too long")
        except ValueError:
            return Answer("", "malformed")
        return self._answer(reply)

    def embed(self, model: str, texts: list[str]) -> tuple[list[list[float]], int]:
        """Return the embeddings, and the tokens that they took."""
        try:
            reply = self._client.embeddings.create(model=model, input=texts)
            vectors = [item.embedding for item in sorted(reply.data, key=lambda item: item.index)]
        except (openai.OpenAIError, _TooLongError, ValueError, TypeError, AttributeError) as error:
            raise RejectedError(f"{self.host} gives no embeddings: {self._cause(error)}") from None
        if len(vectors) != len(texts):
            raise RejectedError(f"{self.host} gives the wrong number of embeddings.")
        return vectors, getattr(reply.usage, "prompt_tokens", 0)

    def _options(self, request: Request) -> dict[str, Any]:
        settings = self.settings
        cap = (
            "max_completion_tokens" if self.official or settings.reasoning_effort else "max_tokens"
        )
        options: dict[str, Any] = {cap: settings.max_tokens}
        if settings.reasoning_effort:
            options["reasoning_effort"] = settings.reasoning_effort
            options |= {} if self.official else {"max_tokens": settings.max_tokens}
        if settings.temperature is not None or settings.reasoning_effort in (None, "none"):
            options["temperature"] = settings.temperature or 0
        if request.schema:
            schema = {"name": "answers", "schema": request.schema, "strict": True}
            options["response_format"] = {"type": "json_schema", "json_schema": schema}
        return {name: value for name, value in options.items() if name not in self._unsupported}

    def _answer(self, reply: Any) -> Answer:
        usage = getattr(reply, "usage", None)
        sent, received = (getattr(usage, n, 0) or 0 for n in ("prompt_tokens", "completion_tokens"))
        try:
            choice = reply.choices[0]
            text = self._redact(choice.message.content or "")
            fault = "refused" if choice.message.refusal else _FAULTS.get(choice.finish_reason, "")
        except (AttributeError, IndexError, TypeError):
            text, fault = "", "malformed"
        return Answer(text[:20_000].encode(errors="replace").decode(), fault, sent, received)

    def _patiently(self, send: Callable[[], T]) -> T:
        """Wait out rate limits and short outages. The SDK's own retries would wait on a quota."""
        waits = 0
        while True:
            try:
                return send()
            except openai.APIError as error:
                if isinstance(error.__cause__, _TooLongError):
                    raise _TooLongError from None
                if isinstance(error.__cause__, httpx2.ReadTimeout):
                    raise
                if waits >= self._waits_for(error) or self.stopping.wait(_pause(error, waits)):
                    raise McbmError(
                        f"The server at {self.host} keeps failing: {self._cause(error)}. Check "
                        "--base-url. Every answer is saved; the same command goes on from here."
                    ) from None
                waits += 1

    def _waits_for(self, error: openai.APIError) -> int:
        """Return how often to wait on this error, or raise if waiting cannot help."""
        status, cause = getattr(error, "status_code", None), self._cause(error)
        kinds = f"{error.type} {error.code}"
        if status in (401, 403):
            cure = "Check the key." if self._key else "Name its variable with --llm.key-env."
            raise McbmError(f"{self.host} refused the API key: {cause}. {cure}") from None
        if status == 402 or any(
            w in kinds for w in ("quota", "credit", "spend_limit", "usage_limit")
        ):
            raise McbmError(
                f"The quota at {self.host} is spent: {cause}. Add credit, and run the same "
                "command to go on."
            ) from None
        if status == 429:
            return _RATE_LIMIT_WAITS
        blind = any(word in cause.lower() for word in ("image", "vision", "multimodal"))
        if not blind and (status is None or status >= 500 or status in (408, 409)):
            return _OUTAGE_WAITS
        cure = "It must be a model with vision." if blind else "Check the model's name and --llm."
        raise RejectedError(
            f"{self.host} rejects the request to {self.model}: {cause}. {cure}"
        ) from None

    def _cause(self, error: Exception) -> str:
        return brief(Exception(self._redact(str(error)))).rstrip(".")

    def _redact(self, text: str) -> str:
        return text.replace(self._key, "[key]") if len(self._key) > 7 else text


def _pause(error: openai.APIError, waits: int) -> float:
    headers = error.response.headers if isinstance(error, openai.APIStatusError) else {}
    for name, unit in (("retry-after-ms", 1e-3), ("retry-after", 1.0)):
        with suppress(KeyError, ValueError):
            return min(float(headers[name]) * unit, 300)
    return min(0.5 * 2**waits, 60)


def _content(part: str | Picture) -> dict[str, Any]:
    if isinstance(part, str):
        return {"type": "text", "text": part}
    buffer = io.BytesIO()
    picture = part.draw().copy()
    picture.info.clear()  # Nothing but pixels leaves the machine.
    picture.save(buffer, "JPEG", quality=90)
    address = f"data:image/jpeg;base64,{base64.b64encode(buffer.getvalue()).decode()}"
    return {"type": "image_url", "image_url": {"url": address}}
