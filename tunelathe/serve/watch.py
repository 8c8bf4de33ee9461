"""One version's audits and its drift alarm, which servers share through files in their log.

audits/NAME/VERSION/SERVER-N.audit has a server's audits, and audits/NAME/VERSION.audit says that the alarm has sounded.
"""

import contextlib
import json
import secrets
import threading
import time
from datetime import UTC, datetime

from pydantic import BaseModel, TypeAdapter, ValidationError

from tunelathe.data.log_files import AUDIT
from tunelathe.files import canonical_json, sha256
from tunelathe.metrics.drift import DriftAlarm
from tunelathe.recipe.defer import wanted_rows
from tunelathe.registry.reference import Checkout
from tunelathe.registry.versions import began_before
from tunelathe.serve.served import name_of
from tunelathe.store.storage import Storage

_AUDITS_IN_A_FILE = 1000

_Audit = tuple[float, bool]
"""Its time, and whether it disagreed."""
_AUDITS = TypeAdapter(list[_Audit])


class Alarm(BaseModel):
    version: str
    time: str
    task: str | None
    max_error: float


class Watch:
    """`add` is quick. `share` waits for the log, so one thread of its own calls it."""

    def __init__(self, checkout: Checkout, log: Storage | None) -> None:
        defaults = checkout.defaults
        assert defaults.certificate is not None
        assert defaults.certificate.max_error is not None
        self.name = name_of(checkout.resolved)
        self.alarm: Alarm | None = None
        self._version = checkout.resolved.version
        self._task = defaults.traffic.task if defaults.traffic else None
        self._max_error = defaults.certificate.max_error
        self._log = log
        self._folder = f"audits/{checkout.resolved.model_name}"
        self._place = f"{self._folder}/{sha256(canonical_json(self._version.identity))[:16]}"
        self._server = secrets.token_hex(4)
        self._detector = DriftAlarm(self._max_error)
        self._lock = threading.Lock()
        self._unshared: list[_Audit] = []
        self._file: list[_Audit] = []
        self._files_filled = 0
        self._read: dict[str, tuple[int, int]] = {}
        """Of each file of another server's, its size and how many audits it had."""
        self._read_alarms: set[str] = set()
        self._is_alarm_shared = False
        self._answers_since_alarm = 0
        self._next_sample = wanted_rows(self._max_error)

    def add(self, disagreed: bool) -> None:
        """Count an audit, or after the alarm an answer of the fallback's."""
        audit = round(time.time(), 4), disagreed
        with self._lock:
            self._unshared.append(audit)
            self._count([audit])

    def _count(self, audits: list[_Audit]) -> None:
        since = datetime.fromisoformat(self.alarm.time).timestamp() if self.alarm else None
        for moment, disagreed in audits:
            self._detector.add(disagreed)
            self._answers_since_alarm += since is not None and moment > since
        if self._detector.has_sounded and self.alarm is None:
            now = datetime.now(UTC).isoformat(timespec="microseconds")
            self.alarm = Alarm(version=self.name, time=now, task=self._task, max_error=self._max_error)

    def share(self) -> None:
        """Write this server's new audits."""
        with self._lock:
            new = self._unshared[: _AUDITS_IN_A_FILE - len(self._file)]
        if new and self._log:
            name = f"{self._place}/{self._server}-{self._files_filled}{AUDIT}"
            self._log.write(name, json.dumps(self._file + new).encode())
        with self._lock:
            del self._unshared[: len(new)]
        self._file += new
        if len(self._file) == _AUDITS_IN_A_FILE:
            self._file = []
            self._files_filled += 1
            self.share()

    def read_others(self) -> None:
        """Take in the alarms and the audits that other servers have written, or this one before a restart."""
        if self._log is None:
            return
        self._read_their_alarms(self._log)
        new: list[_Audit] = []
        read = dict(self._read)
        for name, stat in self._log.walk(self._place).items():
            size, count = read.get(name, (0, 0))
            if stat.size != size and not name.startswith(f"{self._place}/{self._server}-"):
                with contextlib.suppress(ValidationError):  # an edit may have left anything
                    audits = _AUDITS.validate_json(self._log.read(name) or b"[]")
                    new += audits[count:]
                    read[name] = stat.size, len(audits)
        self._read = read
        with self._lock:
            self._count(sorted(new, key=lambda audit: audit[0]))

    def _read_their_alarms(self, log: Storage) -> None:
        """A version that learned this task from answers before an alarm is no better than the one that raised it."""
        for name in (f"{self._folder}/{each}" for each in log.names(self._folder)):
            if name not in self._read_alarms and not self._is_alarm_shared:
                with contextlib.suppress(ValidationError):
                    alarm = Alarm.model_validate_json(log.read(name) or b"")
                    is_outdated = self._task and alarm.task == self._task and began_before(self._version, alarm.time)
                    if is_outdated or name == self._place + AUDIT:
                        self.alarm = alarm
                        self._is_alarm_shared = True
                self._read_alarms.add(name)

    def claims_alarm(self) -> bool:
        """Whether it falls to this server to tell of the alarm. It is true at most once, among all servers."""
        if self.alarm is None or self._is_alarm_shared:
            return False
        is_first = self._log is None or self._log.create(self._place + AUDIT, self.alarm.model_dump_json().encode())
        self._is_alarm_shared = True
        return is_first

    def claims_sample(self) -> int | None:
        """The count of answers since the alarm, if it has doubled, and it falls to this server to say so."""
        if self._log is None or self._answers_since_alarm < self._next_sample:
            return None
        answers = self._next_sample
        is_first = self._log.create(f"{self._place}/{answers}{AUDIT}", b"")
        self._next_sample *= 2
        return answers if is_first else None
