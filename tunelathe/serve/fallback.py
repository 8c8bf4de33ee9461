"""Asks the large model that a server hands back to. It gets no header of the caller's, and its key is never shown."""

import asyncio
import contextlib
import json
import logging
from collections.abc import AsyncGenerator, AsyncIterator

import httpx2

from tunelathe.data.call_syntax import refuse_constant
from tunelathe.data.values import is_too_deep
from tunelathe.inference.endpoint.connection import MOST_REPLY_BYTES, client_of, redacted
from tunelathe.inference.endpoint.outcome import AskAgain, EndOfRun, error_in, outcome_of
from tunelathe.serve.bodies import Json
from tunelathe.serve.errors import ApiError
from tunelathe.serve.metrics import Metrics
from tunelathe.site.endpoint import Endpoint

logger = logging.getLogger(__name__)

CHAT_PATH, RESPONSES_PATH = "/chat/completions", "/responses"
DONE: Json = {}
"""Stands for the mark at the end of a stream, and is told by its identity."""
MOST_AT_ONCE = 256
_KEPT_CONNECTIONS = 20
_LONGEST_MESSAGE = 2000


class FallbackError(ApiError):
    """The fallback gave no reply."""


class RejectedError(FallbackError):
    """The fallback turned this very request down, as a content filter does."""


class Fallback:
    """It belongs to the event loop. It tries once, since the caller's own client knows how long it can wait."""

    def __init__(self, name: str, endpoint: Endpoint, metrics: Metrics) -> None:
        self.endpoint = endpoint
        self.identity = {"endpoint": name, "model": endpoint.model, "revision": endpoint.revision}
        self.problem: str | None = None
        """What was wrong with its last reply, unless the caller was at fault."""
        self._name = name
        self._metrics = metrics
        self._key = endpoint.key()
        self._client = client_of(endpoint, _KEPT_CONNECTIONS)
        self._at_once = 0

    async def close(self) -> None:
        await self._client.aclose()

    async def whole(self, body: Json, path: str = CHAT_PATH) -> Json:
        async with contextlib.aclosing(self.documents(body, path)) as documents:
            return [each async for each in documents if each is not DONE][-1]

    async def documents(self, body: Json, path: str = CHAT_PATH) -> AsyncGenerator[Json, None]:
        """The events of a stream, or else the one whole reply. There is at least one."""
        if self._at_once >= MOST_AT_ONCE:
            self._metrics.fallback_failures.inc()
            raise FallbackError(429, f"{MOST_AT_ONCE} requests are waiting for the fallback. Try again.")
        self._at_once += 1
        try:
            async with contextlib.aclosing(self._documents(body, path)) as documents:
                async for document in documents:
                    yield document
            self.problem = None
        except TimeoutError:
            raise self.failure(
                504, f"was silent for the {self.endpoint.timeout_seconds:g} s that it is given."
            ) from None
        except httpx2.RequestError as error:
            raise self.failure(502, f"does not answer ({type(error).__name__}).") from None
        finally:
            self._at_once -= 1

    def failure(self, status: int, what: str) -> FallbackError:
        """Note a fault that is not the caller's."""
        problem = f"The fallback {self._name} {what}"
        if self.problem is None:
            logger.warning("%s", problem)
        self.problem = problem
        self._metrics.fallback_failures.inc()
        return FallbackError(status, problem, code="fallback_failed")

    async def _documents(self, body: Json, path: str) -> AsyncGenerator[Json, None]:
        async with asyncio.timeout(self.endpoint.timeout_seconds):
            response = await self._send(body, path)
        try:
            pieces = self._pieces(response)
            if response.is_success and "event-stream" in response.headers.get("content-type", ""):
                has_events = False
                async for data in _event_data(pieces):
                    if data != b"[DONE]":
                        has_events = True
                        yield self._document(data, response)
                    elif has_events:
                        yield DONE
                if not has_events:
                    raise self.failure(502, "gave a stream with nothing in it.")
            else:
                yield self._document(b"".join([piece async for piece in pieces]), response)
        finally:
            await response.aclose()

    async def _send(self, body: Json, path: str) -> httpx2.Response:
        options = self.endpoint.options if path == CHAT_PATH else {}
        sent = {
            name: value
            for name, value in (body | {"model": self.endpoint.model} | options).items()
            if value is not None
        }
        headers = {"content-type": "application/json"}
        request = self._client.build_request(
            "POST", self.endpoint.url + path, content=json.dumps(sent), headers=headers
        )
        return await self._client.send(request, stream=True)

    async def _pieces(self, response: httpx2.Response) -> AsyncIterator[bytes]:
        pieces = response.aiter_bytes()
        size = 0
        most = MOST_REPLY_BYTES * (8 if "event-stream" in response.headers.get("content-type", "") else 1)
        while size <= most:
            async with asyncio.timeout(self.endpoint.timeout_seconds):
                piece = await anext(pieces, None)
            if piece is None:
                return
            size += len(piece)
            yield piece
        raise self.failure(502, f"gave a reply over the limit of {most >> 20} MiB.")

    def _document(self, data: bytes, response: httpx2.Response) -> Json:
        data = redacted(data, self._key)
        try:
            document = json.loads(data, parse_constant=refuse_constant)
        except (ValueError, RecursionError):
            document = None
        found: Json = document if isinstance(document, dict) and not is_too_deep(document) else {}
        if not response.is_success or found.get("error"):
            raise self._refusal(response, data)
        if not found:
            raise self.failure(502, "gave a reply that is no JSON object.")
        return found

    def _refusal(self, response: httpx2.Response, data: bytes) -> FallbackError:
        """Its own error, for the caller. One about the key or the account may name them, and is not shown."""
        status = response.status_code
        outcome = outcome_of(status, data, None)
        if isinstance(outcome, EndOfRun) or status == httpx2.codes.FORBIDDEN:
            return self.failure(502, f"answered {status}. Check its key, its credit, its `url` and its `model`.")
        if isinstance(outcome, AskAgain):
            self.failure(status, f"answered {status}{' with an error' if response.is_success else ''}.")
        error = error_in(data)
        said = error if isinstance(error, dict) else {"message": error}
        message, param, code = (str(said.get(key) or "")[:_LONGEST_MESSAGE] for key in ("message", "param", "code"))
        seconds = response.headers.get("retry-after", "")
        return (FallbackError if isinstance(outcome, AskAgain) else RejectedError)(
            status if status >= 400 else 502,
            message or f"The fallback answered {status}.",
            param=param or None,
            code=code or None,
            retry_after=seconds if seconds.isascii() and seconds.isdigit() else None,
        )


async def _event_data(pieces: AsyncIterator[bytes]) -> AsyncIterator[bytes]:
    """The data of each server-sent event. Lines are split as bytes, since text has more kinds of line break."""
    rest = b""
    async for piece in pieces:
        *lines, rest = (rest + piece).split(b"\n")
        for line in lines:
            data = line.removeprefix(b"data:").strip()
            if line.startswith(b"data:") and data:
                yield data
