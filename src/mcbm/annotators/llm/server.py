"""One request to an OpenAI-compatible server, and what each way of failing means."""

import base64
import io
import itertools
import os
import re
import threading
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any
from urllib.parse import urlsplit

import httpx2
import openai

from mcbm.annotators.llm.client import RejectedError
from mcbm.annotators.llm.failures import Failure, classify
from mcbm.annotators.llm.prompts import Picture, Request
from mcbm.config import LlmSettings
from mcbm.runtime.errors import McbmError, brief
from mcbm.store.answers import MAX_REPLY_BYTES, TOO_LONG, Answer

_OPENAI = "https://api.openai.com/v1"
_SENT = ("host", "content-length", "x-stainless-raw-response")  # The SDK reads the last itself.
_HEADERS = {
    "accept": "application/json",
    "accept-encoding": "identity",
    "content-type": "application/json",
    "user-agent": "mcbm",
}
_TOO_LONG = Answer("", TOO_LONG)
_WAITS = {"pace": 12, "outage": 4}
_FAULTS = {"length": "cut off", "content_filter": "refused", "error": "server error"}


class _TooLongError(Exception):
    pass


class _FailedError(Exception):
    def __init__(self, kind: Failure, cause: str, headers: Mapping[str, str], began: bool) -> None:
        self.kind, self.cause, self.headers = kind, cause, headers
        self.began = began
        """Whether it came with status 200, after the model had been given the request."""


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
    def __init__(
        self, model: str, base_url: str | None, settings: LlmSettings, picked: bool = True
    ) -> None:
        self.model, self.settings, self._picked = model, settings, picked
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
        # Ollama ignores the newer name, and Gemini rejects the two together.
        self._length_fields = ["max_tokens", "max_completion_tokens"][:: -1 if self.official else 1]
        self._client = openai.OpenAI(
            api_key=self._key or "none",
            base_url=self.url,
            max_retries=0,
            timeout=settings.timeout,
            default_headers={"Accept-Encoding": "identity"},
            http_client=openai.DefaultHttpxClient(
                event_hooks={"request": [] if self.official else [self._strip], "response": [_cap]},
                follow_redirects=False,
            ),
        )

    def _strip(self, request: httpx2.Request) -> None:
        """Remove the headers that the SDK takes from the environment; they are meant for OpenAI."""
        kept = {name: request.headers[name] for name in _SENT if name in request.headers}
        key = {"authorization": f"Bearer {self._key or 'none'}"}
        if request.url.userinfo:  # The address's own password, which httpx has put in.
            key = {"authorization": request.headers["authorization"]}
        request.headers = httpx2.Headers(_HEADERS | kept | key)

    def _check_picked(self) -> None:
        if not self._picked:
            raise McbmError(
                f"This fit has new questions for {self.model} at {self.host}. Only the run's "
                "settings name it, so nothing was sent. To send photos there, give "
                f"openai:{self.model} again, with any --base-url and --llm settings."
            )

    def check_key(self) -> None:
        if self._key_name and not self._key:
            named = (
                "the variable named by --llm.key-env" if self.settings.key_env else self._key_name
            )
            raise McbmError(f"No API key for {self.host}: set {named} in the environment.")

    def complete(self, request: Request) -> Answer:
        """Return the reply. One that may have been billed but is of no use has a `fault`."""
        self._check_picked()
        messages: Any = [{"role": "user", "content": [_content(part) for part in request.parts]}]
        options = self._options(request)
        try:
            return self._patiently(messages, options)
        except RejectedError as error:
            # Servers differ in what they take. Go without an option that was our own choice.
            ours = {"response_format", self._length_fields[0]}
            ours |= {"temperature"} if self.settings.temperature is None else set()
            if refused := {name for name in ours & options.keys() if name in str(error)}:
                self._unsupported |= refused
                return self.complete(request)
            raise

    def embed(self, model: str, texts: list[str]) -> tuple[list[list[float]], int]:
        """Return the embeddings, and the tokens that they took."""
        self._check_picked()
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
        length = next(name for name in self._length_fields if name not in self._unsupported)
        options: dict[str, Any] = {length: settings.max_tokens}
        if settings.reasoning_effort:
            options["reasoning_effort"] = settings.reasoning_effort
        if settings.temperature is not None or settings.reasoning_effort in (None, "none"):
            options["temperature"] = settings.temperature or 0
        if request.schema:
            schema = {"name": "answers", "schema": request.plain_schema, "strict": True}
            options["response_format"] = {"type": "json_schema", "json_schema": schema}
        return {name: value for name, value in options.items() if name not in self._unsupported}

    def _patiently(self, messages: Any, options: dict[str, Any]) -> Answer:
        """Wait out rate limits and short outages. The SDK's own retries would wait on a quota."""
        for waits in itertools.count():
            try:
                return self._once(messages, options)
            except _FailedError as error:
                failed = error
            if failed.kind in ("filtered", "cut off"):
                return Answer("", failed.kind)
            if failed.began and failed.kind == "outage":  # It may be billed, so it is an attempt.
                self.stopping.wait(_pause(failed.headers, 1))
                return Answer("", "server error")
            hopeless = waits >= _WAITS.get(failed.kind, 0)
            if hopeless or self.stopping.wait(_pause(failed.headers, waits)):
                break
        raise self._fatal(failed.kind, failed.cause)

    def _once(self, messages: Any, options: dict[str, Any]) -> Answer:
        create = self._client.chat.completions.with_raw_response.create
        try:
            response = create(model=self.model, messages=messages, **options).http_response
        except _TooLongError:
            return _TOO_LONG
        except openai.APIError as error:
            if isinstance(error.__cause__, _TooLongError):
                return _TOO_LONG
            if isinstance(error.__cause__, httpx2.ReadTimeout):
                return Answer("", "timed out")
            status, details = getattr(error, "status_code", None), error.body or str(error)
            headers = error.response.headers if isinstance(error, openai.APIStatusError) else {}
            raise self._failure(status, details, headers, began=False) from None
        try:
            body = response.json()
            if not (inner := body.get("error") or body["choices"][0].get("error")):
                return self._answer(body)
        except (ValueError, AttributeError, LookupError, TypeError):
            inner = "the reply is no completion"
        # OpenRouter sends status 200 first, and any later error's real status in the body.
        code = str(inner.get("code")) if isinstance(inner, dict) else ""
        status = int(code) if code.isdecimal() else 502
        raise self._failure(status, inner, response.headers, began=True)

    def _answer(self, body: dict[str, Any]) -> Answer:
        choice = body["choices"][0]
        message, finish = choice["message"], choice.get("finish_reason")
        content, refusal = message.get("content"), message.get("refusal")
        if isinstance(content, list):  # Parts of other types hold the model's reasoning.
            parts = [{"text": part} if isinstance(part, str) else part for part in content]
            refusal = refusal or "".join(part.get("refusal") or "" for part in parts)
            texts = (part for part in parts if part.get("type", "text") in ("text", "output_text"))
            content = "".join(part["text"] for part in texts)
        text = self._redact(content or refusal or "")
        fault = "refused" if refusal else _FAULTS.get(finish, "")
        sent, received, written = _usage(body.get("usage") or {})
        text = text[:20_000].encode(errors="replace").decode()
        return Answer(text, fault, sent, received, cache_writes=written)

    def _failure(self, status: int | None, body: Any, headers: Any, *, began: bool) -> _FailedError:
        fields = body if isinstance(body, dict) else {}
        codes = f"{fields.get('type')} {fields.get('code')}"
        # The model's name may hold a telling word, as llama3.2-vision does.
        text = re.sub(rf"\b{re.escape(self.model)}\b", "", str(body))
        words = (status, fields.get("param"), fields.get("message") or body)
        cause = self._cause(Exception(" ".join(str(word) for word in words if word)))
        return _FailedError(classify(status, codes, text), cause, headers, began)

    def _fatal(self, kind: Failure, cause: str) -> McbmError:
        if kind == "key":
            cure = "Check the key." if self._key else "Name its variable with --llm.key-env."
            return McbmError(f"{self.host} refused the API key: {cause}. {cure}")
        if kind == "quota":
            return McbmError(
                f"The quota at {self.host} is spent: {cause}. Add credit, and run the same "
                "command to go on."
            )
        if kind in _WAITS:
            return McbmError(
                f"The server at {self.host} keeps failing: {cause}. Check --base-url. Every "
                "answer is saved; the same command goes on from here."
            )
        blind = kind == "blind"
        cure = "It must be a model with vision." if blind else "Check the model's name and --llm."
        return RejectedError(f"{self.host} rejects the request to {self.model}: {cause}. {cure}")

    def _cause(self, error: Exception) -> str:
        return brief(Exception(self._redact(str(error)))).rstrip(".")

    def _redact(self, text: str) -> str:
        return text.replace(self._key, "[key]") if len(self._key) > 7 else text


def _usage(usage: dict[str, Any]) -> tuple[int, int, int]:
    """Return the input tokens, the output tokens, and the input tokens written to a cache."""

    def count(name: str, within: str | None = None) -> int:
        return int(((usage.get(within) or {}) if within else usage).get(name) or 0)

    sent, shown = count("prompt_tokens"), count("completion_tokens")
    # OpenAI counts hidden reasoning in the completion. Gemini has it only in the total.
    hidden = count("reasoning_tokens", "completion_tokens_details")
    received = max(shown + hidden * (hidden > shown), count("total_tokens") - sent)
    written = count("cache_write_tokens", "prompt_tokens_details")
    return sent, received, written or count("cache_creation_input_tokens")


def _pause(headers: Mapping[str, str], waits: int) -> float:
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
