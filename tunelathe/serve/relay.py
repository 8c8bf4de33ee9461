"""Sends the fallback's reply on to the caller, in the caller's spelling, and logs it before its end."""

import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable

from starlette.responses import Response

from tunelathe.serve.bodies import Json, event_line, json_response
from tunelathe.serve.fallback import DONE, RESPONSES_PATH, Fallback
from tunelathe.serve.generation import streamed
from tunelathe.serve.guard import Exchange
from tunelathe.serve.relayed import Relayed, as_chunk
from tunelathe.serve.request_log import Entry
from tunelathe.serve.response_events import ResponseSpelling

Note = Callable[[Relayed], Awaitable[Json]]
"""Gives what the log says of a reply besides the reply itself."""


async def ask_whole(fallback: Fallback, body: Json) -> tuple[Json, Relayed]:
    """The fallback's completion for a chat request, which is not streamed whatever it says."""
    document = await fallback.whole({key: value for key, value in body.items() if not key.startswith("stream")})
    reply = Relayed(fallback.endpoint.model)
    _add(fallback, reply, document)
    _check_ended(fallback, reply)
    return document, reply


def _add(fallback: Fallback, reply: Relayed, document: Json) -> None:
    reply.has_ended |= document is DONE
    try:
        reply.add(document)
    except (ValueError, TypeError):
        raise fallback.failure(502, "gave no chat completion. Check its `url`.") from None


def _check_ended(fallback: Fallback, reply: Relayed) -> None:
    if reply.has_broken_off:
        raise fallback.failure(502, "broke a reply off.")


class Relay:
    """One request that is passed on. A reply keeps our own id, so that it can take feedback."""

    def __init__(
        self, fallback: Fallback, exchange: Exchange, entry: Entry, confidence: float | None, note: Note
    ) -> None:
        self._fallback = fallback
        self._exchange = exchange
        self._entry = entry
        self._confidence = confidence
        self._decision = {"confidence": confidence, "deferred": True}
        self._note = note

    async def chat(self, body: Json) -> Response:
        if body.get("stream") is True:
            return await streamed(self._chunks(body))
        document, reply = await ask_whole(self._fallback, body)
        await self._record(reply)
        return json_response(self._as_ours(document, reply))

    async def response(self, chat_body: Json) -> Response:
        """Reply to a request for /v1/responses that has been respelt as a chat completion's."""
        if chat_body.get("stream") is True:
            return await streamed(self._response_events(chat_body | {"stream_options": {"include_usage": True}}))
        _, reply = await ask_whole(self._fallback, chat_body)
        await self._record(reply)
        return json_response(ResponseSpelling(self._entry, reply.model, {}).whole(reply.outcome(self._confidence)))

    async def unread_response(self, body: Json) -> Response:
        """Reply to a request that only the fallback's own /responses can take."""
        if body.get("stream") is True:
            return await streamed(self._unread_events(body))
        document = await self._fallback.whole(body, RESPONSES_PATH)
        await self._entry.write(self._decision)
        return json_response(document | self._decision)

    def _documents(self, body: Json, *path: str) -> AsyncIterator[Json]:
        documents = self._fallback.documents(body, *path)
        self._exchange.cleanup.push_async_exit(contextlib.aclosing(documents))  # a caller may leave at any time
        return documents

    async def _chunks(self, body: Json) -> AsyncIterator[bytes]:
        """A caller may leave once a reply has ended, so that chunk and the rest wait for the log."""
        reply = Relayed(self._fallback.endpoint.model)
        waiting = b""
        async for document in self._documents(body):
            _add(self._fallback, reply, document)
            waiting += b"" if document is DONE else event_line(self._as_ours(as_chunk(document), reply))
            if not reply.has_ended:
                yield waiting
                waiting = b""
        _check_ended(self._fallback, reply)
        await self._record(reply)
        yield waiting + b"data: [DONE]\n\n"

    async def _response_events(self, body: Json) -> AsyncIterator[bytes]:
        reply = Relayed(self._fallback.endpoint.model)
        spelling = ResponseSpelling(self._entry, reply.model, {})
        async for document in self._documents(body):
            _add(self._fallback, reply, document)
            spelling.model = reply.model
            if not reply.has_ended and (events := spelling.growth(0, *reply.texts)):
                yield events
        _check_ended(self._fallback, reply)
        await self._record(reply)
        yield spelling.ending(reply.outcome(self._confidence))

    async def _unread_events(self, body: Json) -> AsyncIterator[bytes]:
        async for event in self._documents(body, RESPONSES_PATH):
            if event is DONE:
                continue
            kind = "".join(str(event.get("type")).split())
            if kind in ("response.completed", "response.incomplete"):
                await self._entry.write(self._decision)
            yield f"event: {kind}\n".encode(errors="replace") + event_line(event | self._decision)

    def _as_ours(self, document: Json, reply: Relayed) -> Json:
        return document | {"id": self._entry.id, "model": reply.model} | self._decision

    async def _record(self, reply: Relayed) -> None:
        notes = await self._note(reply)
        await self._entry.write(reply.record | self._decision | {"fallback": self._fallback.identity} | notes)
