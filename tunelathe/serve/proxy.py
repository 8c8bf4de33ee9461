"""Sends requests on to llama-server or trtllm-serve, for the routes and the options that only they have."""

import functools
import json
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Any

import httpx
from starlette.responses import Response, StreamingResponse

from tunelathe.engines.server import Address, ServerSession
from tunelathe.engines.watchdog import REPLY_SECONDS
from tunelathe.serve.bodies import Json, event_line, system_marks
from tunelathe.serve.engine_replies import correct, lacks_call
from tunelathe.serve.errors import ApiError
from tunelathe.serve.forwarding import Forwarded
from tunelathe.serve.guard import Exchange
from tunelathe.serve.request_log import Entry

_EVENTS = "text/event-stream"


async def pass_on(exchange: Exchange, method: str, path: str) -> Response:
    """The engine's answer at a route that generates nothing. No header of the client's or the engine's is passed."""
    reply = await _send(exchange, method, path, exchange.body)
    content = await _read(exchange, reply)
    return Response(content, reply.status_code, media_type=reply.headers.get("content-type"))


async def generate(exchange: Exchange, forwarded: Forwarded, entry: Entry | None) -> Response:
    """The engine's own reply, once the context has room for it. With an `entry`, it gets our id and is logged."""
    relay = _Relay(exchange, forwarded, entry)
    if room := exchange.served.room:
        await room.take(forwarded.tokens)
        exchange.cleanup.callback(lambda: room.give_back(forwarded.tokens, 0 if relay.is_over else forwarded.tokens))
    return await relay.response()


class _Relay:
    """One reply on its way from the engine's server to the client."""

    def __init__(self, exchange: Exchange, forwarded: Forwarded, entry: Entry | None) -> None:
        self.is_over = False
        self._exchange = exchange
        self._forwarded = forwarded
        self._entry = entry
        self._said: list[Any] = []

    async def response(self) -> Response:
        body = self._forwarded.body
        if "prompt" in body:  # plain text, which the server is not to parse as a message
            body = _session(self._exchange).fields | body
        reply = await _send(self._exchange, "POST", self._forwarded.path, json.dumps(body).encode())
        if not reply.is_success:
            self.is_over = True
            reason = (await _read(self._exchange, reply)).decode(errors="replace")[:500]
            raise ApiError(reply.status_code, f"The engine's server refused the request: {reason}")
        if not body.get("stream"):
            whole = self._corrected(await _read(self._exchange, reply))
            self._finish()
            return Response(json.dumps(whole), media_type="application/json")
        if self._forwarded.must_call:  # held back, since only its end shows whether there is a call
            return Response(b"".join([line async for line in self._lines(reply)]), media_type=_EVENTS)
        return StreamingResponse(self._lines_or_error(reply), media_type=_EVENTS)

    async def _lines(self, reply: httpx.Response) -> AsyncIterator[bytes]:
        rest = b""
        async for piece in _pieces(self._exchange, reply):
            *lines, rest = (rest + piece).split(b"\n")
            if any(line.startswith(b"data: [DONE]") for line in lines):  # at which a client may leave at once
                corrected = b"".join(map(self._line, lines))
                self._finish()
                yield corrected
            else:
                yield b"".join(map(self._line, lines))
        self._finish()

    async def _lines_or_error(self, reply: httpx.Response) -> AsyncIterator[bytes | str]:
        try:
            async for line in self._lines(reply):
                yield line
        except httpx.TransportError as error:
            yield event_line(ApiError.of(error).document())

    def _line(self, line: bytes) -> bytes:
        if line.startswith((b"data: {", b"data: [{")):
            line = b"data: " + json.dumps(self._corrected(line.removeprefix(b"data: "))).encode()
        return line + b"\n"

    def _corrected(self, text: bytes) -> Any:
        value = json.loads(text.decode(errors="replace"))
        ours: Json = {"id": self._entry.id, "model": self._exchange.served.name} if self._entry else {}
        for document in value if isinstance(value, list) else [value]:
            correct(document)
            document |= ours | system_marks(self._forwarded.system_mark)
        self._said.append(value)
        return value

    def _finish(self) -> None:
        if self.is_over:
            return
        self.is_over = True
        if self._forwarded.must_call and lacks_call(self._said):
            message = (
                "The model wrote no whole call, though one was forced. Raise the limit on its tokens, or force none."
            )
            raise ApiError(400, message, param="tool_choice", code="no_tool_call")
        if self._entry:
            self._entry.write({"engine_reply": self._said})


async def _send(exchange: Exchange, method: str, path: str, body: bytes) -> httpx.Response:
    session = _session(exchange)
    client = _client(session.address)
    with session.waiting():
        reply = await client.send(
            client.build_request(method, path, headers=session.headers, content=body), stream=True
        )
    exchange.cleanup.push_async_callback(reply.aclose)  # which ends its generation too
    return reply


async def _pieces(exchange: Exchange, reply: httpx.Response) -> AsyncIterator[bytes]:
    pieces = reply.aiter_bytes()
    while True:
        with _session(exchange).waiting():  # not while a slow client holds us up
            piece = await anext(pieces, None)
        if piece is None:
            return
        yield piece


async def _read(exchange: Exchange, reply: httpx.Response) -> bytes:
    with _session(exchange).waiting():
        return await reply.aread()


def _session(exchange: Exchange) -> ServerSession:
    session = exchange.served.chat.session
    assert isinstance(session, ServerSession)
    return session


@functools.lru_cache(maxsize=2)  # the served version's, and that of the one before it
def _client(address: Address) -> httpx.AsyncClient:
    # No connection is kept: servers drop idle ones, and one in use holds a thread of llama-server's.
    limits = httpx.Limits(max_connections=None, max_keepalive_connections=0)
    is_socket = isinstance(address, Path)
    transport = httpx.AsyncHTTPTransport(uds=str(address) if is_socket else None, limits=limits)
    base_url = "http://localhost" if is_socket else str(address)
    return httpx.AsyncClient(base_url=base_url, transport=transport, trust_env=False, timeout=REPLY_SECONDS)
