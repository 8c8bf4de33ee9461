"""Makes a Prefect server on SQLite wait for the database's lock.

A transaction that has read cannot wait to write, so Prefect rolls it back and answers 503. Its own clients ask again,
but its UI only shows an error.
"""

import asyncio
import random
import time

from starlette.requests import ClientDisconnect, Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

_PATIENCE_SECONDS = 30
_LONGEST_PAUSE = 0.2


def patient(app: ASGIApp) -> ASGIApp:
    """The application, asked again for as long as it is busy."""

    async def serve(scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await app(scope, receive, send)
        try:
            body = await Request(scope, receive).body()
        except ClientDisconnect:
            return None
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while await _is_busy(app, dict(scope), body, receive, send, is_last=time.monotonic() > deadline):
            await asyncio.sleep(random.uniform(0, _LONGEST_PAUSE))
        return None

    return serve


async def _is_busy(app: ASGIApp, scope: Scope, body: bytes, receive: Receive, send: Send, *, is_last: bool) -> bool:
    """Make one try. Its answer is held back if it is a 503, unless this is the last."""
    unread: list[Message] = [{"type": "http.request", "body": body}]
    is_busy = False

    async def replay() -> Message:
        return unread.pop() if unread else await receive()

    async def pass_on(message: Message) -> None:
        nonlocal is_busy
        is_busy |= message.get("status") == 503 and not is_last
        if not is_busy:
            await send(message)

    try:
        await app(scope, replay, pass_on)
    except Exception:
        if not is_busy:  # Starlette raises an error again once it has answered for it
            raise
    return is_busy
