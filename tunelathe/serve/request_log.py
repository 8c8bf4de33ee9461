"""Writes requests, replies and feedback as JSONL, to a folder or S3.

S3 cannot append, so each server has files of its own, which it writes again whole as they grow. A reply's id names its
file, so that any server can find it.
"""

import json
import logging
import re
import secrets
import threading
import time
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any, Self

from tunelathe.data.feedback import FEEDBACK, REQUESTS, SEGMENT
from tunelathe.errors import InputError, TunelatheError, describe
from tunelathe.serve.metrics import Metrics
from tunelathe.store.store import open_storage

logger = logging.getLogger(__name__)

_FLUSH_SECONDS = 1
_SEGMENT_BYTES, _SEGMENT_SECONDS = 2**20, 24 * 3600
_MOST_UNWRITTEN_BYTES = 64 * 2**20
_LAST_FLUSH_SECONDS = 15
_LOOKS = 6
_ID = re.compile(rf"\w+-({SEGMENT})-[0-9a-f]+")


@dataclass(eq=False)
class Segment:
    """One file of the log."""

    name: str = field(default_factory=lambda: f"{datetime.now(UTC):%Y%m%d-%H%M%S}-{secrets.token_hex(4)}")
    begun: float = field(default_factory=time.monotonic)
    content: bytes = b""

    @property
    def is_full(self) -> bool:
        return len(self.content) > _SEGMENT_BYTES or time.monotonic() - self.begun > _SEGMENT_SECONDS


class RequestLog:
    def __init__(self, place: str, metrics: Metrics) -> None:
        self._storage, self._metrics = open_storage(place, "The log"), metrics
        self._requests, self._feedback = Segment(), Segment()
        self._unwritten: dict[str, Segment] = {}
        self._adding, self._adding_feedback, self._closing = threading.Lock(), threading.Lock(), threading.Event()
        self._writer = threading.Thread(target=self._write_on, daemon=True)
        self.problem: str | None = None
        try:
            if "://" in place:
                self._storage.check()
            self._storage.write(self._requests.name + REQUESTS, b"")  # it also marks the place as a log
        except OSError as error:
            raise InputError(f"The log {place} cannot be written ({error.strerror}). Choose another --log.") from error

    def __enter__(self) -> Self:
        self._writer.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._closing.set()
        self._writer.join(_LAST_FLUSH_SECONDS)
        if self._unwritten:
            logger.warning("The last requests could not be written to %s.", self._storage.url)

    def segment(self) -> Segment:
        """The file for a request that begins now."""
        if self._requests.is_full:
            self._requests = Segment()
        return self._requests

    def add(self, segment: Segment, record: dict[str, Any]) -> None:
        """Queue a request's record. It never waits for the disk or the network."""
        line = _line(record)
        with self._adding:
            if sum(len(each.content) for each in self._unwritten.values()) > _MOST_UNWRITTEN_BYTES:
                self._metrics.unlogged.inc()
                return
            segment.content += line
            self._unwritten[segment.name] = segment

    def find(self, key: str) -> dict[str, Any] | None:
        """A request's record. Another server's may take a moment to be written."""
        if not (named := _ID.fullmatch(key)):
            return None
        for _ in range(_LOOKS):
            ours = self._unwritten.get(named[1])
            content = ours.content if ours else self._storage.read(named[1] + REQUESTS) or b""
            if line := re.search(rb'^\{"id": "%s".*' % key.encode(), content, re.MULTILINE):
                return dict(json.loads(line[0]))
            time.sleep(_FLUSH_SECONDS / 2)
        return None

    def add_feedback(self, record: dict[str, Any]) -> None:
        """Write feedback, and return once it is stored."""
        with self._adding_feedback:
            # After a failure nobody knows what the file holds, so the next feedback begins another.
            segment, self._feedback = Segment() if self._feedback.is_full else self._feedback, Segment()
            segment.content += _line(record)
            self._storage.write(segment.name + FEEDBACK, segment.content)
            self._feedback = segment

    def _write_on(self) -> None:
        is_last = False
        while not is_last:
            is_last = self._closing.wait(_FLUSH_SECONDS)
            try:
                for segment in self._unwritten.copy().values():
                    self._storage.write(segment.name + REQUESTS, content := segment.content)
                    with self._adding:
                        if segment.content is content:
                            del self._unwritten[segment.name]
                self.problem = None
            except (TunelatheError, OSError) as error:
                if not self.problem:
                    logger.warning("The log cannot be written, and waits in memory: %s", describe(error))
                self.problem = f"The log cannot be written: {describe(error)}"


def _line(record: dict[str, Any]) -> bytes:
    stamped = {"id": record["id"], "time": datetime.now(UTC).isoformat(timespec="microseconds")} | record
    return json.dumps(stamped).encode() + b"\n"
