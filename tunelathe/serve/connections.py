"""Keeps silent clients from using up the server's connections. uvicorn limits only the time between two requests."""

import asyncio
import functools
import logging
import resource
import socket
from collections.abc import Awaitable, Callable
from typing import Any

import uvicorn
from starlette.types import ASGIApp
from uvicorn.protocols.http.h11_impl import H11Protocol

_HEAD_SECONDS = 10
_UNREAD_SECONDS = 60
_IDLE_SECONDS = 75  # longer than clients keep a connection, or a request might meet one as it closes
_DRAIN_SECONDS = 120
_MOST_SPARE_CONNECTIONS = 2048
_ACCEPTED_AT_ONCE = 32
_BACKLOG = 2048


class _Connection(H11Protocol):
    """A connection that is closed when its client is silent, or when a newer one needs its descriptor."""

    def __init__(self, *arguments: Any, line: dict["_Connection", None], most: int, **settings: Any) -> None:
        super().__init__(*arguments, **settings)
        self._line = line
        """All the open connections, beginning with the one that was answered longest ago."""
        self._most = most
        self._head_timer: asyncio.TimerHandle | None = None
        self._unread_timer: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._line[self] = None
        self._time_the_head()
        if len(self._line) > self._most:
            next(each for each in self._line if not each._is_owed_a_reply)._drop()

    def data_received(self, data: bytes) -> None:
        super().data_received(data)
        self._time_the_head()

    def on_response_complete(self) -> None:
        super().on_response_complete()
        if self in self._line:
            self._line[self] = self._line.pop(self)

    def pause_writing(self) -> None:
        super().pause_writing()
        self._unread_timer = self.loop.call_later(_UNREAD_SECONDS, self._drop)

    def resume_writing(self) -> None:
        super().resume_writing()
        if self._unread_timer:
            self._unread_timer.cancel()

    def timeout_keep_alive_handler(self) -> None:
        self._drop()  # merely closing would wait for the client to read what is left

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self._line.pop(self, None)
        for timer in filter(None, (self._head_timer, self._unread_timer)):
            timer.cancel()

    @property
    def _has_request(self) -> bool:
        return self.cycle is not None and not self.cycle.response_complete

    @property
    def _is_owed_a_reply(self) -> bool:
        return self._has_request and not self.cycle.more_body

    def _time_the_head(self) -> None:
        """A request's line and headers must arrive in time, however they trickle. The guard times its body."""
        if self._has_request:
            if self._head_timer:
                self._head_timer.cancel()
            self._head_timer = None
        elif self._head_timer is None:
            self._head_timer = self.loop.call_later(_HEAD_SECONDS, self._drop)

    def _drop(self) -> None:
        self._line.pop(self, None)
        self.transport.abort()


class HttpServer(uvicorn.Server):
    """Serves an application until SIGTERM or Ctrl-C, and then finishes the requests under way."""

    def __init__(self, app: ASGIApp, queue: int, finish: Callable[[], Awaitable[None]] | None = None) -> None:
        """`finish` ends the work that outlasts requests."""
        self._finish = finish
        descriptors, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
        most = queue + _MOST_SPARE_CONNECTIONS
        if descriptors != resource.RLIM_INFINITY:
            most = min(most, descriptors // 2)  # the rest are for the engine, the log and the store
        connection: Any = functools.partial(_Connection, line={}, most=most)
        logging.getLogger("uvicorn.error").setLevel(logging.ERROR)  # it warns of each request that is not HTTP
        config = uvicorn.Config(
            app,
            http=connection,
            ws="none",
            lifespan="off",
            log_config=None,
            access_log=False,
            backlog=_ACCEPTED_AT_ONCE,
            timeout_keep_alive=_IDLE_SECONDS,
            timeout_graceful_shutdown=_DRAIN_SECONDS,
        )
        super().__init__(config)

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        # asyncio accepts a whole backlog before any connection is counted, so only the kernel is told of the real one.
        for listener in sockets or ():
            listener.listen(_BACKLOG)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        await super().shutdown(sockets)
        if self._finish:
            await self._finish()
