"""What every request passes first: the key, the limits, and a hold on one version until it is answered or abandoned."""

import asyncio
import contextlib
import time
from dataclasses import dataclass, field

from starlette.datastructures import Headers, MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from tunelathe.backends.connection import Hangup
from tunelathe.serve.errors import ApiError
from tunelathe.serve.follower import Follower
from tunelathe.serve.keys import Keys
from tunelathe.serve.metrics import Metrics
from tunelathe.serve.served import LoadedVersion

MOST_BODY_BYTES = 2 * 2**20
MOST_PASSED_ON_BYTES = 20 * 2**20
"""With a fallback, which may read images."""
CHAT = "/v1/chat/completions"
RESPONSES = "/v1/responses"
TEXT = "/v1/completions"
FEEDBACK = "/v1/feedback"

_BODY_SECONDS = 60
_PROBES = ("/health", "/metrics")


@dataclass
class Exchange:
    """One request, as its route sees it."""

    served: LoadedVersion | None
    """None while the reference names no version yet."""
    has_key: bool
    """Whether it brought a right key, or none is needed."""
    body: bytes = b""
    began: float = field(default_factory=time.perf_counter)
    hangup: Hangup = field(default_factory=Hangup)
    """Happens when nobody waits for the reply any more, which stops its generation."""
    cleanup: contextlib.AsyncExitStack = field(default_factory=contextlib.AsyncExitStack)

    @property
    def version(self) -> LoadedVersion:
        if self.served is None:
            raise ApiError(503, "There is no version yet, and only chat requests are passed on to the fallback.")
        return self.served


class Guard:
    """The application that every request meets first."""

    def __init__(self, app: ASGIApp, keys: Keys, follower: Follower, metrics: Metrics, *, has_fallback: bool) -> None:
        self._app = app
        self._keys = keys
        self._follower = follower
        self._metrics = metrics
        self._passed_on = (CHAT, RESPONSES) if has_fallback else ()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        path = scope["path"]
        headers = Headers(scope=scope)
        status = 0
        is_whole = False

        async def reply(message: Message) -> None:
            nonlocal status, is_whole
            if message["type"] == "http.response.start":
                status = message["status"]
                if served:
                    MutableHeaders(scope=message)["tunelathe-version"] = served.resolved.reference
            is_whole = message["type"] == "http.response.body" and not message.get("more_body")
            await send(message)

        with self._follower.lease() as served:
            exchange = scope["exchange"] = Exchange(served, self._keys.has_key(headers))
            scope["app"] = self  # with one, the router raises for a wrong method instead of answering in plain text
            try:
                async with exchange.cleanup:
                    exchange.cleanup.callback(exchange.hangup.hang_up)
                    self._keys.refuse_web_pages(headers)
                    if not (exchange.has_key or path in _PROBES):
                        message = "Send the server's key, as `Authorization: Bearer KEY`."
                        raise ApiError(401, message, code="invalid_api_key")
                    most = MOST_PASSED_ON_BYTES if path in self._passed_on else MOST_BODY_BYTES
                    exchange.body = await _read_body(headers, receive, most)
                    await self._until_client_leaves(scope, receive, reply)
            except Exception as error:
                refusal = ApiError.of(error)
                if not status:
                    await refusal.response()(scope, receive, reply)
        if path not in _PROBES:
            route = path if path in (CHAT, RESPONSES, TEXT, FEEDBACK) else "other"
            self._metrics.requests.labels(self._follower.name_of(served), route, status if is_whole else 499).inc()

    async def _until_client_leaves(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def nothing() -> Message:
            return await asyncio.Future()

        answering = asyncio.ensure_future(self._app(scope, nothing, send))
        leaving = asyncio.ensure_future(receive())  # after the body, all that can come is the end of the connection
        try:
            await asyncio.wait((answering, leaving), return_when=asyncio.FIRST_COMPLETED)
        finally:
            leaving.cancel()
            answering.cancel()
        with contextlib.suppress(asyncio.CancelledError):
            await answering


async def _read_body(headers: Headers, receive: Receive, most: int) -> bytes:
    body, has_more = bytearray(), True
    try:
        async with asyncio.timeout(_BODY_SECONDS):
            while has_more and max(len(body), int(headers.get("content-length", 0))) <= most:
                message = await receive()
                if message["type"] == "http.disconnect":
                    raise ApiError(499, "The client left before its request was whole.")
                body += message.get("body", b"")
                has_more = message.get("more_body", False)
    except TimeoutError:
        raise ApiError(408, f"The request's body did not arrive within {_BODY_SECONDS} s.") from None
    if has_more or len(body) > most:
        raise ApiError(413, f"The request's body is over the limit of {most:,} bytes.", code="body_too_large")
    return bytes(body)
