"""Sends requests on to llama-server or trtllm-serve, for the routes and the options that only they have."""

import asyncio
import http.client
import json
from collections.abc import Iterable, Iterator
from typing import Any

from starlette.responses import Response

from tunelathe.backends.connection import AbandonedError
from tunelathe.backends.server import ServerSession
from tunelathe.errors import TunelatheError
from tunelathe.serve.bodies import Json, system_marks
from tunelathe.serve.engine_replies import correct, lacks_call
from tunelathe.serve.errors import ApiError
from tunelathe.serve.forwarding import Forwarded
from tunelathe.serve.generation import Send, respond
from tunelathe.serve.guard import Exchange
from tunelathe.serve.request_log import Entry

_OVERFLOW = "Context size has been exceeded"


async def pass_on(exchange: Exchange, method: str, path: str) -> Response:
    """The engine's answer at a route that generates nothing. No header of the client's or the engine's is passed."""

    def ask() -> Response:
        with _session(exchange).request(method, path, exchange.body) as reply:
            return Response(reply.read(), reply.status, media_type=reply.getheader("content-type"))

    return await asyncio.to_thread(ask)


async def generate(exchange: Exchange, forwarded: Forwarded, entry: Entry | None) -> Response:
    """The engine's own reply. With an `entry`, it gets our id and is logged."""
    relay = _Relay(exchange, forwarded, entry)
    return await respond(exchange, forwarded.tokens, relay.write, is_stream=bool(forwarded.body.get("stream")))


class _Relay:
    """One reply on its way from the engine's server to the client."""

    def __init__(self, exchange: Exchange, forwarded: Forwarded, entry: Entry | None) -> None:
        self._exchange = exchange
        self._forwarded = forwarded
        self._entry = entry
        self._said: list[Any] = []

    def write(self, send: Send) -> None:
        try:
            rest = self._ask(send)
        except ApiError as error:
            if _OVERFLOW not in str(error):
                raise
            rest = self._ask(send)  # old conversations were in the way of `n` replies, and the failure has cleared them
        if self._exchange.hangup.has_happened:
            raise AbandonedError
        if self._forwarded.must_call and lacks_call(self._said):
            message = "The model wrote no whole call, though one was forced. Allow it more tokens, or force none."
            raise ApiError(400, message, param="tool_choice", code="no_tool_call")
        if self._entry:
            self._entry.write({"engine_reply": self._said})
        send(rest)

    def _ask(self, send: Send) -> bytes:
        """Ask the server, and return what has not been sent yet."""
        session = _session(self._exchange)
        body = self._forwarded.body
        if "prompt" in body:  # plain text, which the server is not to parse as a message
            body = session.fields | body
        with session.request("POST", self._forwarded.path, json.dumps(body).encode()) as reply:
            if reply.status != 200:
                reason = reply.read().decode(errors="replace")[:500]
                raise ApiError(reply.status, f"The engine's server refused the request: {reason}")
            return self._stream(_lines_of(reply), send) if body.get("stream") else self._corrected(reply.read())

    def _stream(self, lines: Iterable[bytes], send: Send) -> bytes:
        """Send each event, and return those that must wait: the last, or all while a forced call is unchecked."""
        held: list[bytes] = []
        is_holding = self._forwarded.must_call
        for line in lines:
            if line.startswith((b"data: {", b"data: [{")):
                line = b"data: %s\n" % self._corrected(line.removeprefix(b"data: "))
            held.append(line)
            is_holding = is_holding or line.startswith(b"data: [DONE]")
            if not (is_holding or line.strip()):
                send(b"".join(held))
                held.clear()
        return b"".join(held)

    def _corrected(self, text: bytes) -> bytes:
        value = json.loads(text.decode(errors="replace"))
        ours: Json = {"id": self._entry.id, "model": self._exchange.served.name} if self._entry else {}
        for document in value if isinstance(value, list) else [value]:
            correct(document)
            document |= ours | system_marks(self._forwarded.system_mark)
        self._said.append(value)
        return json.dumps(value).encode()


def _lines_of(reply: http.client.HTTPResponse) -> Iterator[bytes]:
    """A stream's lines as they come. Iterating over the response would take one that broke off for whole."""
    rest = b""
    try:
        while piece := reply.read1():
            *lines, rest = (rest + piece).split(b"\n")
            yield from (line + b"\n" for line in lines)
    except http.client.IncompleteRead as error:
        raise TunelatheError("The server broke off a reply.") from error


def _session(exchange: Exchange) -> ServerSession:
    session = exchange.served.chat.session
    assert isinstance(session, ServerSession)
    return session
