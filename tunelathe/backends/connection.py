"""Connections to an engine's server, and how to leave one so that the server is known to have let go of the request."""

import contextlib
import http.client
import socket
import struct
import threading
from contextvars import ContextVar
from pathlib import Path
from typing import Self

Address = str | Path
"""A server's URL, or its Unix socket."""


class AbandonedError(Exception):
    """Nobody waits for this reply any more."""


class Hangup:
    """Lets another thread hang up on the connections that are made in a `with` block.

    A server goes on with a request until it notices that its client has left, which may be long after. So only our
    half of a connection is closed, and the block ends once the server has closed its own.
    """

    def __init__(self) -> None:
        self.has_happened = False
        self._sockets: list[socket.socket] = []
        self._lock = threading.Lock()

    def __enter__(self) -> Self:
        self._token = _CURRENT.set(self)
        return self

    def __exit__(self, *_: object) -> None:
        _CURRENT.reset(self._token)
        self.hang_up()
        self.let_go()

    def let_go(self) -> None:
        """Leave the connections so far, and wait until the server has closed them too."""
        with self._lock:
            sockets = self._sockets
            self._sockets = []
        for each in sockets:
            with each, contextlib.suppress(OSError):
                each.shutdown(socket.SHUT_WR)
                while each.recv(2**16):
                    pass

    def hang_up(self) -> None:
        with self._lock:
            for each in () if self.has_happened else self._sockets:
                with contextlib.suppress(OSError):
                    each.shutdown(socket.SHUT_WR)
            self.has_happened = True

    def add(self, connected: socket.socket) -> None:
        with self._lock:
            if self.has_happened:
                raise AbandonedError
            self._sockets.append(connected.dup())


_CURRENT: ContextVar[Hangup | None] = ContextVar("hangup", default=None)


def has_hung_up() -> bool:
    hangup = _CURRENT.get()
    return hangup is not None and hangup.has_happened


class Connection(http.client.HTTPConnection):
    """One request's connection. httpx would take milliseconds from the cores that the engine works on."""

    def __init__(self, address: Address, timeout: float) -> None:
        super().__init__("localhost" if isinstance(address, Path) else address.removeprefix("http://"), timeout=timeout)
        self._address = address
        self._seconds = timeout

    def connect(self) -> None:
        if isinstance(self._address, Path):
            self.sock = socket.socket(socket.AF_UNIX)
            # With Python's own timeout, connecting would fail at once whenever the server's short backlog is full.
            limit = struct.pack("ll", *divmod(round(self._seconds * 10**6), 10**6))
            self.sock.setsockopt(socket.SOL_SOCKET, socket.SO_SNDTIMEO, limit)
            self.sock.connect(str(self._address))
            self.sock.settimeout(self._seconds)
        else:
            super().connect()
        if hangup := _CURRENT.get():
            hangup.add(self.sock)


def is_healthy(address: Address, timeout: float) -> bool:
    try:
        with contextlib.closing(Connection(address, timeout)) as connection:
            connection.request("GET", "/health")
            return connection.getresponse().status == 200
    except (OSError, http.client.HTTPException):
        return False
