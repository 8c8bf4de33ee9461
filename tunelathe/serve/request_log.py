"""Writes requests, replies and feedback as JSONL. Each entry is written once, so one that is erased stays erased.

Each server has files of its own. A reply's id leads to its file, so that any server can find it.
"""

import asyncio
import collections
import contextlib
import functools
import json
import logging
import re
import secrets
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from datetime import UTC, datetime
from typing import Self

from tunelathe.data.erasing.logs import LogFiles
from tunelathe.data.log_files import FEEDBACK, REQUESTS, SEGMENT
from tunelathe.errors import InputError, TunelatheError, describe
from tunelathe.serve.bodies import Json
from tunelathe.serve.log_places import Place, Stamp, open_place
from tunelathe.serve.metrics import Metrics
from tunelathe.store.store import open_storage

logger = logging.getLogger(__name__)

FLUSH_SECONDS = 1
_EXPIRY_SECONDS = 3600
_SLOW_WRITE_SECONDS = 3
_LAST_FLUSH_SECONDS = 15
_MOST_UNWRITTEN_BYTES = 64 * 2**20
_ID = re.compile(rf"\w+-(?P<segment>{SEGMENT})-(?P<own>[0-9a-f]{{8}})[0-9a-f]*")


class _Series:
    """Files that are written one after another, such as 20250102-030405-9f3a61c0 and then ...61c1.

    A file is left alone once it is full, or someone has opened it: their editor would drop what was added meanwhile.
    """

    def __init__(self, place: Place, suffix: str) -> None:
        self.segment = _new_segment()
        self._place = place
        self._suffix = suffix
        self._stamp: Stamp | None = None

    def move_on_if_touched(self) -> None:
        if self._stamp and self._stamp != self._place.stamp(self.segment + self._suffix):
            self._move_on()

    def add(self, lines: bytes) -> None:
        self._place.add(self.segment + self._suffix, lines)
        self._note_write()

    def append(self, lines: bytes) -> None:
        self._place.append(self.segment + self._suffix, lines)
        self._note_write()

    def _note_write(self) -> None:
        self._stamp = self._place.stamp(self.segment + self._suffix)
        if self._stamp is None or not _is_todays(self.segment):
            self._move_on()

    def _move_on(self) -> None:
        self.segment = _following(self.segment) if _is_todays(self.segment) else _new_segment()
        self._stamp = None


class _Chore:
    """Work that a thread does again and again, and what is wrong with it."""

    def __init__(self, url: str, work: Callable[[], None]) -> None:
        self._url = url
        self._work = work
        self._failure: str | None = None
        self._busy_since: float | None = None

    @property
    def problem(self) -> str | None:
        since = self._busy_since
        is_slow = since is not None and time.monotonic() - since > _SLOW_WRITE_SECONDS
        return self._failure or (f"The log {self._url} does not answer." if is_slow else None)

    def do(self) -> None:
        self._busy_since = time.monotonic()
        try:
            self._work()
            self._failure = None
        except (TunelatheError, OSError) as error:
            if not self._failure:
                logger.warning("The log cannot be written, and its requests wait here: %s", describe(error))
            self._failure = f"The log cannot be written: {describe(error)}"
        self._busy_since = None


class RequestLog:
    """One thread appends each request before its reply is sent, and another stores them every second.

    If lines are kept for only so many `days`, a third removes the older ones every hour.
    """

    def __init__(self, location: str, metrics: Metrics, days: float | None = None) -> None:
        self._days = days
        self._place = open_place(location)
        self.url = self._place.url
        self._metrics = metrics
        self._requests = _Series(self._place, REQUESTS)
        self._feedback = _Series(self._place, FEEDBACK)
        self._unwritten: dict[str, bytes] = {}
        """Lines by their reply's id."""
        self._unwritten_bytes = 0
        self._next_write = Future[None]()
        self._adding = threading.Lock()
        self._appending = threading.Lock()
        self._adding_feedback = threading.Lock()
        self._arrived = threading.Event()
        self._closing = threading.Event()
        self._writing = _Chore(self.url, self._flush)
        self._settling = _Chore(self.url, self._settle)
        self._writer = threading.Thread(target=self._write_on, daemon=True)
        self._settler = threading.Thread(target=self._settle_on, daemon=True)
        try:
            self._requests.add(b"")  # which marks the place as a log
        except OSError as error:
            raise InputError(
                f"The log {location} cannot be written ({error.strerror}). Choose another --log."
            ) from error

    def __enter__(self) -> Self:
        self._writer.start()
        self._settler.start()
        if self._days is not None:
            threading.Thread(target=self._expire_on, args=[self._days], daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self._closing.set()
        self._arrived.set()
        self._settler.join(_LAST_FLUSH_SECONDS)
        if self._unwritten:
            logger.warning("The last %s requests could not be written to %s.", len(self._unwritten), self.url)
        self._place.close()

    @property
    def problem(self) -> str | None:
        return self._writing.problem or self._settling.problem

    @property
    def segment(self) -> str:
        """What a reply's id must name, for its record to be found."""
        return self._requests.segment

    def add(self, record: Json) -> None:
        """Queue a request's record. It never waits for the disk or the network."""
        line = _line(record)
        with self._adding:
            if self._unwritten_bytes > _MOST_UNWRITTEN_BYTES:
                self._metrics.unlogged.inc()
                return
            self._unwritten[record["id"]] = line
            self._unwritten_bytes += len(line)
        self._arrived.set()

    async def keep(self, record: Json) -> None:
        """Add a record, and wait until it would outlive this process. A log that is away is not waited for."""
        self.add(record)
        with self._adding:
            written = self._next_write
            self._arrived.set()
        if not self._writing.problem:
            await asyncio.wait([asyncio.wrap_future(written)], timeout=_SLOW_WRITE_SECONDS)

    def find(self, key: str) -> Json | None:
        """A request's record, if it waits here or has been written by any server."""
        if line := self._unwritten.get(key):
            return dict(json.loads(line))
        for segment in segments_of(key):
            if record := _record_in(self._place.read(segment + REQUESTS), key):
                return record
        return None

    def add_feedback(self, record: Json) -> None:
        """Write feedback, and return once it is stored."""
        with self._adding_feedback:
            self._feedback.move_on_if_touched()
            try:
                self._feedback.add(_line(record))
            except (TunelatheError, OSError):
                self._feedback = _Series(self._place, FEEDBACK)  # the write may yet land
                raise

    def _write_on(self) -> None:
        is_last = False
        while not is_last:
            self._arrived.wait(FLUSH_SECONDS)
            with self._adding:
                self._arrived.clear()
                written = self._next_write
                self._next_write = Future()
            is_last = self._closing.is_set()
            with self._appending:
                self._writing.do()
            written.set_result(None)
            if self._writing.problem:
                self._closing.wait(FLUSH_SECONDS)

    def _settle_on(self) -> None:
        while not self._closing.wait(FLUSH_SECONDS):
            self._settling.do()
        self._writer.join()
        self._settling.do()

    def _expire_on(self, days: float) -> None:
        while not self._closing.is_set():
            try:
                LogFiles(open_storage(self.url)).expire(days)
            except (TunelatheError, OSError) as error:
                logger.warning("Old lines could not be removed from the log: %s", describe(error))
            self._closing.wait(_EXPIRY_SECONDS)

    def _settle(self) -> None:
        with self._appending:
            self._place.seal()
        self._place.settle()

    def _flush(self) -> None:
        if not self._unwritten:
            return
        self._requests.move_on_if_touched()
        current = self._requests.segment
        batches = collections.defaultdict(list)
        for key in self._unwritten.copy():
            segments = segments_of(key)
            batches[current if current in segments else segments[-1]].append(key)
        for segment, keys in batches.items():
            lines = b"".join(self._unwritten[key] for key in keys)
            if segment == current:
                self._requests.append(lines)
            else:
                self._place.append(segment + REQUESTS, lines)
            with self._adding:
                self._unwritten_bytes -= len(lines)
                for key in keys:
                    del self._unwritten[key]


class Entry:
    """One reply's id, and its record, which is counted and goes to the log if there is one."""

    def __init__(self, log: RequestLog | None, metrics: Metrics, kind: str, model: str, request: Json) -> None:
        self._log = log
        self._metrics = metrics
        self._kind = kind
        self.known: Json = {"model": model, "request": request}

    @functools.cached_property
    def id(self) -> str:
        """Made as late as possible, so that the file which it names is still being written."""
        return "-".join([self._kind, *([self._log.segment] if self._log else []), secrets.token_hex(8)])

    async def write(self, outcome: Json) -> None:
        record = {"id": self.id} | self.known | outcome
        self._metrics.savings.add(record)
        if self._log:
            await self._log.keep(record)


def caller_of(body: Json) -> Json:
    """What a request says of the person behind it, by which their lines can be forgotten."""
    return {key: body[key] for key in ("user", "safety_identifier") if isinstance(body.get(key), str | int)}


def segments_of(key: str) -> list[str]:
    """Where a reply's record may be: the file that its id names, the next, or one of its own if it outlasted both."""
    named = _ID.fullmatch(key)
    if not named:
        return []
    segment = named["segment"]
    return [segment, _following(segment), segment[:-8] + named["own"]]


def _new_segment() -> str:
    return f"{datetime.now(UTC):%Y%m%d-%H%M%S}-{secrets.token_hex(4)}"


def _following(segment: str) -> str:
    return f"{segment[:-8]}{(int(segment[-8:], 16) + 1) % 2**32:08x}"


def _is_todays(segment: str) -> bool:
    return segment.startswith(f"{datetime.now(UTC):%Y%m%d}")


def _line(record: Json) -> bytes:
    stamped = {"id": record["id"], "time": datetime.now(UTC).isoformat(timespec="microseconds")} | record
    return json.dumps(stamped).encode() + b"\n"


def _record_in(content: bytes, key: str) -> Json | None:
    wanted = key.encode()
    for line in content.splitlines() if wanted in content else ():
        if wanted in line:
            with contextlib.suppress(ValueError):  # an edit may have left anything
                record = json.loads(line)
                if isinstance(record, dict) and record.get("id") == key and {"model", "request"} <= record.keys():
                    return record
    return None
