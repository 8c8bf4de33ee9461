"""Runs a request on one of its version's threads, and hands what that writes to the event loop."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable

from starlette.responses import Response, StreamingResponse

from tunelathe.serve.bodies import event_line
from tunelathe.serve.errors import ApiError
from tunelathe.serve.guard import Exchange

Send = Callable[[bytes], None]
Writer = Callable[[Send], None]
"""Sends a reply's body: whole, or for a stream in pieces."""


async def respond(exchange: Exchange, tokens: int, write: Writer, *, is_stream: bool) -> Response:
    """Wait until the context has room for `tokens` and a thread is free, and answer with what `write` sends."""
    pieces = await _start(exchange, tokens, write)
    first = await pieces.get()  # until the first piece, a failure can still have its own status
    if isinstance(first, Exception):
        raise first
    if not is_stream:
        return Response(first, media_type="application/json")

    async def stream(piece: bytes | Exception | None) -> AsyncIterator[bytes]:
        while isinstance(piece, bytes):
            yield piece
            piece = await pieces.get()
        if piece:
            yield event_line(ApiError.of(piece).document())

    return StreamingResponse(stream(first), media_type="text/event-stream", headers={"cache-control": "no-cache"})


async def _start(exchange: Exchange, tokens: int, write: Writer) -> asyncio.Queue[bytes | Exception | None]:
    """Queue the work. A reply's pieces are followed by None, or by the error that ended it."""
    served = exchange.served
    session = served.chat.session
    loop = asyncio.get_running_loop()
    pieces: asyncio.Queue[bytes | Exception | None] = asyncio.Queue()

    def on_loop(call: Callable[..., None], value: object) -> None:
        with contextlib.suppress(RuntimeError):  # the server has stopped
            loop.call_soon_threadsafe(call, value)

    def run() -> None:
        with session.waiting(), exchange.hangup:
            try:
                write(lambda piece: on_loop(pieces.put_nowait, piece))
                on_loop(pieces.put_nowait, None)
            except Exception as error:
                on_loop(pieces.put_nowait, error)

    room = served.room
    if room:
        await room.take(tokens)
    work = served.workers.submit(run)
    exchange.cleanup.callback(work.cancel)
    if room:
        work.add_done_callback(lambda _: on_loop(room.give_back, tokens))
    return pieces
