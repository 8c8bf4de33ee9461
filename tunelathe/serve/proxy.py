"""Passes requests on to llama-server or trtllm-serve, for the routes and the options that only they have."""

import json
from collections.abc import AsyncIterator, Callable
from typing import Any

import httpx
from starlette.requests import Request
from starlette.responses import Response, StreamingResponse

from tunelathe.engines.server import REPLY_SECONDS, ServerSession
from tunelathe.serve.completions import Json, event_line
from tunelathe.serve.errors import ApiError
from tunelathe.serve.guard import Exchange

_OF_ONE_HOP = {"host", "connection", "keep-alive", "transfer-encoding", "content-length", "expect", "date", "server"}
_OF_THE_CLIENT = {"authorization", "x-api-key"}


class Proxy:
    def __init__(self) -> None:
        # No connection is kept: servers drop idle ones, and one in use holds a thread of llama-server's.
        limits = httpx.Limits(max_connections=None, max_keepalive_connections=0)
        self._client = httpx.AsyncClient(trust_env=False, timeout=REPLY_SECONDS, limits=limits)

    async def fetch(self, exchange: Exchange, path: str) -> httpx.Response | None:
        """What the engine's own server has at a path, if it has a server and that has anything there."""
        if isinstance(session := exchange.served.chat.session, ServerSession):
            try:
                reply = await self._client.get(session.url + path, headers=session.headers, timeout=2)
                return reply if reply.is_success else None
            except httpx.TransportError:
                pass
        return None

    async def pass_on(self, request: Request, exchange: Exchange) -> Response:
        """The engine's answer to a request, byte for byte."""
        headers = {k: v for k, v in request.headers.items() if k not in _OF_ONE_HOP | _OF_THE_CLIENT}
        reply = await self._send(request, exchange, {"accept-encoding": "identity"} | headers, exchange.body)
        kept = {name: value for name, value in reply.headers.items() if name not in _OF_ONE_HOP}
        return StreamingResponse(reply.aiter_raw(), reply.status_code, kept)

    async def complete(
        self, request: Request, exchange: Exchange, body: Json, key: str, log: Callable[[Json], None]
    ) -> Response:
        """The engine's own completion, under our id and our name for the version."""
        reply = await self._send(request, exchange, {"content-type": "application/json"}, json.dumps(body).encode())
        ours, said = {"id": key, "model": exchange.served.name}, list[Any]()

        def renamed(text: bytes) -> Any:
            document = json.loads(text.decode(errors="replace"))
            said.append(document)
            return [each | ours for each in document] if isinstance(document, list) else document | ours

        async def events() -> AsyncIterator[str | bytes]:
            rest = b""
            async for piece in reply.aiter_bytes():
                *lines, rest = (rest + piece).split(b"\n")
                for line in filter(bytes.strip, lines):
                    if line.startswith(b"data: [DONE]"):
                        log({"engine_reply": said})
                    yield event_line(renamed(line[5:])) if line.startswith(b"data: {") else line + b"\n\n"

        if not reply.is_success:
            reason = (await reply.aread()).decode(errors="replace")[:500]
            raise ApiError(reply.status_code, f"The engine's server refused the request: {reason}")
        if body.get("stream"):
            return StreamingResponse(events(), media_type="text/event-stream")
        whole = json.dumps(renamed(await reply.aread()))
        log({"engine_reply": said})
        return Response(whole, media_type="application/json")

    async def _send(self, request: Request, exchange: Exchange, headers: dict[str, str], body: bytes) -> httpx.Response:
        if not isinstance(session := exchange.served.chat.session, ServerSession):
            raise ApiError(404, f"There is no {request.method} {request.url.path:.200}.")
        query = request.scope["query_string"]
        url = httpx.URL(session.url).copy_with(raw_path=request.scope["raw_path"] + (query and b"?" + query))
        sent = self._client.build_request(request.method, url, headers=headers | session.headers, content=body)
        reply = await self._client.send(sent, stream=True)
        exchange.cleanup.push_async_callback(reply.aclose)  # which ends its generation too
        return reply
