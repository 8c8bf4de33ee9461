"""Tells an engine's process that hangs from one that is only slow, and kills it so that it can be started again."""

import contextlib
import threading
from collections.abc import Callable, Iterator

import psutil

from tunelathe.process import Program

TICK_SECONDS = 1.0
STILL_TICKS = 10
"""How long a process that owes a reply may show no sign of life."""
REPLY_SECONDS = 1800
"""How long even a busy one may send nothing."""
_LEAST_WORK_SECONDS = 0.05


class Watchdog:
    """Watches one program. Time is counted in calls of `tick`, so a pause of the whole machine does not count.

    A sign of life is processor time, or `is_answering`, for a server whose work a GPU or a container may hide.
    """

    def __init__(self, program: Program, is_answering: Callable[[], bool] = lambda: False) -> None:
        self._program = program
        self._is_answering = is_answering
        self._counting = threading.Lock()
        self._waits = 0
        self._worked_seconds = 0.0
        self._still_ticks = 0
        self._silent_ticks = 0

    @contextlib.contextmanager
    def waiting(self) -> Iterator[None]:
        """Mark a block in which the program owes us something."""
        with self._counting:
            self._waits += 1
        try:
            yield
        finally:
            with self._counting:
                self._waits -= 1
            self.heard()

    def heard(self) -> None:
        """Note that the program has sent something."""
        self._silent_ticks = 0

    def tick(self) -> bool:
        """Look at the program, and kill it if it hangs. Returns whether it did."""
        try:
            process = psutil.Process(self._program.pid)
            is_owing = self._waits > 0 or process.status() == psutil.STATUS_STOPPED
            worked_seconds = sum(process.cpu_times()[:2])
        except psutil.NoSuchProcess:
            return False
        if not is_owing or worked_seconds - self._worked_seconds > _LEAST_WORK_SECONDS or self._is_answering():
            self._worked_seconds = worked_seconds
            self._still_ticks = 0
        else:
            self._still_ticks += 1
        self._silent_ticks = self._silent_ticks + 1 if is_owing else 0
        hangs = self._still_ticks >= STILL_TICKS or self._silent_ticks * TICK_SECONDS >= REPLY_SECONDS
        if hangs:
            self._program.kill()
        return hangs
