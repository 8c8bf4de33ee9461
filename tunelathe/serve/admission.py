"""Bounds how many requests an engine has, running or waiting."""

import contextlib
from collections.abc import Iterator

from tunelathe.serve.errors import ENGINE_STOPPED, ApiError
from tunelathe.serve.metrics import Metrics
from tunelathe.serve.served import LoadedVersion


class Admission:
    """It belongs to the event loop."""

    def __init__(self, queue: int, metrics: Metrics) -> None:
        self._queue = queue
        self._metrics = metrics
        self._admitted = 0

    @contextlib.contextmanager
    def to(self, served: LoadedVersion) -> Iterator[None]:
        session = served.chat.session
        if not session.is_alive:
            raise ApiError(503, ENGINE_STOPPED)
        if self._admitted >= session.slots + self._queue:
            raise ApiError(429, f"The queue is at its limit of {self._queue} requests. Try again.", code="queue_full")
        self._admitted += 1
        try:
            with self._metrics.in_flight.labels(served.name).track_inprogress():
                yield
        finally:
            self._admitted -= 1
