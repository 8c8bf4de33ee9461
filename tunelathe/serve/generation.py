"""Runs a request on one of its version's threads, and hands what that writes to the event loop."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable

from starlette.responses import Response, StreamingResponse

from tunelathe.serve.bodies import event_line
from tunelathe.serve.errors import ApiError
from tunelathe.serve.guard import Exchange
from tunelathe.serve.outcome import Outcome

Send = Callable[[bytes], None]
Writer = Callable[[Send], Outcome]
"""Generates a reply, and may send a stream's events on the way."""


async def generated(exchange: Exchange, tokens: int, write: Writer) -> AsyncIterator[bytes | Outcome]:
    """Wait until the context has room for `tokens` and a thread is free. Gives what `write` sends, and its outcome."""
    served = exchange.version
    session = served.chat.session
    loop = asyncio.get_running_loop()
    pieces: asyncio.Queue[bytes | Outcome | Exception] = asyncio.Queue()

    def on_loop(call: Callable[..., None], value: object) -> None:
        with contextlib.suppress(RuntimeError):  # the server has stopped
            loop.call_soon_threadsafe(call, value)

    def run() -> None:
        with session.waiting(), exchange.hangup:
            try:
                on_loop(pieces.put_nowait, write(lambda piece: on_loop(pieces.put_nowait, piece)))
            except Exception as error:
                on_loop(pieces.put_nowait, error)

    room = served.room
    if room:
        await room.take(tokens)
    work = served.workers.submit(run)
    exchange.cleanup.callback(work.cancel)
    if room:
        work.add_done_callback(lambda _: on_loop(room.give_back, tokens))
    while isinstance(piece := await pieces.get(), bytes):
        yield piece
    if isinstance(piece, Exception):
        raise piece
    yield piece


async def streamed(events: AsyncIterator[bytes]) -> Response:
    """A stream of events. Until the first, a failure can still have its own status."""
    first = await anext(events)

    async def all_events() -> AsyncIterator[bytes]:
        yield first
        try:
            async for each in events:
                yield each
        except Exception as error:
            yield event_line(ApiError.of(error).document())

    return StreamingResponse(all_events(), media_type="text/event-stream", headers={"cache-control": "no-cache"})
