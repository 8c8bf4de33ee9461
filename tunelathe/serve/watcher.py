"""Keeps each served version's audits shared with the log's other servers, and tells of an alarm."""

import logging
import secrets
import threading
import time
from collections.abc import Callable
from typing import Literal, Self

from tunelathe.errors import TunelatheError, describe
from tunelathe.registry.reference import Checkout
from tunelathe.report.message import drift_message
from tunelathe.report.notify import send
from tunelathe.serve.bodies import Json
from tunelathe.serve.request_log import RequestLog
from tunelathe.serve.watch import Alarm, Watch
from tunelathe.site.model import Site
from tunelathe.store.store import open_storage

logger = logging.getLogger(__name__)

POLL_SECONDS = 2
_PAUSE_SECONDS = 0.1
_LAST_SHARE_SECONDS = 15

Emit = Callable[[str, Literal["drifted", "resampled"], Json], list[str]]
"""Tells Prefect of an event of the model with that name. Returns a notice if it could not."""


class Watcher:
    def __init__(self, site: Site, log: RequestLog | None, emit: Emit) -> None:
        self.problem: str | None = None
        self._site = site
        self._log = log
        self._storage = open_storage(log.url) if log else None
        self._emit = emit
        self._model_name = ""
        self._watches: list[Watch] = []
        """That of the version which was loaded last, and of the one before it, which may still be answering."""
        self._noted: set[str] = set()
        self._due = threading.Event()
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._watch_on, daemon=True)
        self._telling: list[threading.Thread] = []

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._closing.set()
        self._due.set()
        self._thread.join(_LAST_SHARE_SECONDS)
        for thread in self._telling:
            thread.join(_LAST_SHARE_SECONDS)

    def watch(self, checkout: Checkout) -> Watch | None:
        """Begin with a version, from all the evidence that the log has. One with no budget has none to break."""
        certificate = checkout.defaults.certificate
        if certificate is None or certificate.max_error is None:
            return None
        watch = Watch(checkout, self._storage)
        watch.read_others()
        self._model_name = checkout.resolved.model_name or ""
        self._watches = [*self._watches[-1:], watch]
        self._due.set()
        return watch

    def add(self, watch: Watch, disagreed: bool) -> None:
        watch.add(disagreed)
        self._note_alarm(watch)
        self._due.set()

    def _watch_on(self) -> None:
        next_poll = 0.0
        is_last = False
        while not is_last:
            self._due.wait(POLL_SECONDS)
            self._due.clear()
            is_last = self._closing.is_set()
            polls = time.monotonic() >= next_poll and not is_last
            next_poll = time.monotonic() + POLL_SECONDS if polls else next_poll
            try:
                for watch in self._watches:
                    self._sync(watch, polls=polls)
                self.problem = None
            except (TunelatheError, OSError) as error:
                self.problem = f"The audits cannot be shared through the log: {describe(error)}"
            self._closing.wait(_PAUSE_SECONDS)

    def _sync(self, watch: Watch, *, polls: bool) -> None:
        watch.share()
        if polls:
            watch.read_others()
        self._note_alarm(watch)
        if watch.alarm and watch.claims_alarm():
            self._tell(self._tell_of_alarm, watch.alarm)
        if answers := watch.claims_sample():
            self._tell(self._emit, self._model_name, "resampled", {"version": watch.name, "answers": answers})

    def _note_alarm(self, watch: Watch) -> None:
        """Its line in the log tells training which answers came before the change."""
        alarm = watch.alarm
        if alarm and watch.name not in self._noted:
            self._noted.add(watch.name)
            logger.warning("%s", drift_message(watch.name, alarm.max_error).body)
            if self._log:
                line = {"model": alarm.version, "alarm": alarm.model_dump(exclude={"version"})}
                self._log.add({"id": f"alarm-{self._log.segment}-{secrets.token_hex(8)}"} | line)

    def _tell_of_alarm(self, alarm: Alarm) -> list[str]:
        message = drift_message(alarm.version, alarm.max_error)
        payload = alarm.model_dump() | {"subject": message.subject, "body": message.body}
        return send(self._site, message) + self._emit(self._model_name, "drifted", payload)

    def _tell(self, tell: Callable[..., list[str]], *arguments: object) -> None:
        """On a thread of its own, since a notifier or Prefect may be slow."""

        def run() -> None:
            for notice in tell(*arguments):
                logger.warning("%s", notice)

        thread = threading.Thread(target=run, daemon=True)
        thread.start()
        self._telling = [*filter(threading.Thread.is_alive, self._telling), thread]
