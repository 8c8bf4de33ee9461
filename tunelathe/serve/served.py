"""One loaded version, with the threads that generate on it and the one that watches its engine."""

import contextlib
import ctypes
import gc
import logging
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

from tunelathe.errors import InputError
from tunelathe.inference import watchdog
from tunelathe.inference.session import Capacity
from tunelathe.registry.reference import Checkout, ResolvedReference
from tunelathe.serve.room import Room

logger = logging.getLogger(__name__)


class LoadedVersion:
    """A version that is warm and can be asked. An engine that has less than `size` asks for gives what it has."""

    def __init__(self, checkout: Checkout, labels: dict[str, bool], size: Capacity) -> None:
        self.checkout = checkout
        self.resolved = checkout.resolved
        self.name = name_of(self.resolved)
        self.labels = labels
        self.since = int(time.time())
        self._closing = threading.Event()
        with contextlib.ExitStack() as stack:
            self.chat = stack.enter_context(checkout.open(replace(size, served_as=self.name)))
            self.parser = self.chat.parser
            """An audit may need it after the version has been closed."""
            session = self.chat.session
            session.slots = min(session.slots, size.at_once or session.slots)
            session.context_length = min(session.context_length, size.tokens or session.context_length)
            self.room = Room(session.shared_tokens) if session.shared_tokens else None
            self.workers = ThreadPoolExecutor(session.slots)
            stack.callback(self.workers.shutdown, wait=False, cancel_futures=True)  # one may be waiting for the engine
            stack.callback(self._closing.set)
            threading.Thread(target=self._watch, args=[session.watchdogs], daemon=True).start()
            self.workers.submit(self._warm).result()
            self._stack = stack.pop_all()

    def check_size(self, size: Capacity) -> None:
        session = self.chat.session
        if size.at_once and session.slots < size.at_once:
            raise InputError(f"{self.name} writes at most {session.slots:,} replies at once. Lower --slots.")
        if size.tokens and session.context_length < size.tokens:
            raise InputError(
                f"{self.name} has a context of at most {session.context_length:,} tokens. Lower --context."
            )

    def close(self) -> None:
        self._stack.close()
        self.workers.shutdown()
        del self.chat  # an idle connection still refers to its last request, and so to this object
        gc.collect()
        with contextlib.suppress(AttributeError):  # only glibc keeps freed weights from the system
            ctypes.CDLL(None).malloc_trim(0)

    def _warm(self) -> None:
        self.chat.ask(self.chat.prompt([{"role": "user", "content": "Hello"}]), 2)

    def _watch(self, watchdogs: list[watchdog.Watchdog]) -> None:
        while watchdogs and not self._closing.wait(watchdog.TICK_SECONDS):
            for each in watchdogs:
                if each.tick():
                    logger.warning("The engine of %s hung, and was stopped.", self.name)


def name_of(resolved: ResolvedReference) -> str:
    """What replies call a version: NAME@NUMBER, or the engine's name for a run's."""
    owner, _, title = resolved.reference.partition("/")
    return owner if "@" in owner else title
