"""Keeps loaded the version that a reference names. When an alias moves, the new one is warm before it is asked."""

import contextlib
import ctypes
import gc
import logging
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Self

from tunelathe.engines.session import Capacity
from tunelathe.errors import describe
from tunelathe.release.reference import Runnable, loaded, resolve
from tunelathe.serve.metrics import Metrics
from tunelathe.site.model import Site
from tunelathe.store.registry import last_change
from tunelathe.store.store import Store

logger = logging.getLogger(__name__)

_POLL_SECONDS = 1
_RETRY_SECONDS = 3
_LAST_LOAD_SECONDS = 30
_SLOTS = 8


class Served:
    """One loaded version, with the threads that generate on it. Their queue is the server's."""

    def __init__(self, store: Store, site: Site, runnable: Runnable) -> None:
        self.runnable, self.name, self.since = runnable, _name_of(runnable), int(time.time())
        self.users = 0
        with contextlib.ExitStack() as stack:
            capacity = Capacity(_SLOTS, served_as=self.name)
            self.chat = stack.enter_context(loaded(store, runnable, site, capacity))
            self.workers = stack.enter_context(ThreadPoolExecutor(self.chat.session.slots))
            self.workers.submit(self._warm).result()
            self._stack = stack.pop_all()

    def close(self) -> None:
        self._stack.close()
        del self.chat  # an idle connection still refers to its last request, and so to this object
        gc.collect()
        with contextlib.suppress(AttributeError):  # only glibc keeps freed weights from the system
            ctypes.CDLL(None).malloc_trim(0)

    def _warm(self) -> None:
        prompt = self.chat.prompt([{"role": "user", "content": "Hello"}])
        self.chat.ask(prompt, 2)


def _name_of(runnable: Runnable) -> str:
    """What replies call a version: NAME@NUMBER, or the engine's name for a run's."""
    owner, _, title = runnable.reference.partition("/")
    return owner if "@" in owner else title


class Follower:
    def __init__(self, store: Store, site: Site, reference: str, metrics: Metrics) -> None:
        self._store, self._site, self._reference, self._metrics = store, site, reference, metrics
        self._wanted, self._changes_seen = resolve(store, reference), 0
        self._store_problem: str | None = None
        self._failed: dict[str, tuple[float, str]] = {}
        """By reference, when to try loading it again, and what went wrong."""
        self._in_use, self._loading, self._closing = threading.Condition(), threading.Lock(), threading.Event()
        self._retiring: list[threading.Thread] = []
        self.current = self._load(self._wanted)
        metrics.serving.labels(self.current.name).set(1)

    def __enter__(self) -> Self:
        threading.Thread(target=self._watch, daemon=True).start()  # it may be waiting for the store at the end
        return self

    def __exit__(self, *_: object) -> None:
        self._closing.set()
        self._loading.acquire(timeout=_LAST_LOAD_SECONDS)
        self.current.close()
        for thread in self._retiring:
            thread.join()

    @property
    def problems(self) -> list[str]:
        """Why what is served may not be what the reference names."""
        failed = self._failed.copy()
        found = [failed[each][1] for each in {self._wanted.reference, self.current.runnable.reference} & failed.keys()]
        return [*filter(None, [self._store_problem]), *found]

    @contextlib.contextmanager
    def lease(self) -> Iterator[Served]:
        """The current version, which stays loaded until the block ends."""
        with self._in_use:
            served = self.current
            served.users += 1
        try:
            yield served
        finally:
            with self._in_use:
                served.users -= 1
                self._in_use.notify_all()

    def _watch(self) -> None:
        while not self._closing.wait(_POLL_SECONDS):
            if "@" in self._reference:
                self._read_registry()
            with self._loading:
                if self._wanted.reference != self.current.runnable.reference and not self._closing.is_set():
                    self._switch_to(self._wanted)
                if not (self._closing.is_set() or self.current.chat.session.is_alive):
                    self._switch_to(self.current.runnable)

    def _read_registry(self) -> None:
        problem = None
        try:
            changes = last_change(self._store, self._reference.partition("@")[0])
            if changes != self._changes_seen or not changes:
                self._wanted, self._changes_seen = resolve(self._store, self._reference), changes
        except Exception as error:
            problem = f"{self._reference} cannot be looked up: {describe(error)}"
        if problem and problem != self._store_problem:
            logger.warning("%s Still serving %s.", problem, self.current.name)
        self._store_problem = problem

    def _switch_to(self, runnable: Runnable) -> None:
        began, (retry_at, said) = time.monotonic(), self._failed.get(runnable.reference, (0, ""))
        if began < retry_at:
            return
        try:
            new = self._load(runnable)
        except Exception as error:
            problem, now = f"{runnable.reference} cannot be loaded: {describe(error)}", time.monotonic()
            self._failed[runnable.reference] = now + max(_RETRY_SECONDS, 2 * (now - began)), problem
            self._metrics.load_failures.labels(_name_of(runnable)).inc()
            if not said:
                logger.warning("%s\nStill serving %s, and trying again.", problem, self.current.name)
            return
        with self._in_use:
            old, self.current = self.current, new
        self._failed.clear()
        self._metrics.serving.labels(old.name).set(0)
        self._metrics.serving.labels(new.name).set(1)
        logger.info("Now serving %s.", runnable.reference)
        self._retiring = [
            *filter(threading.Thread.is_alive, self._retiring),
            threading.Thread(target=self._retire, args=[old]),
        ]
        self._retiring[-1].start()

    def _load(self, runnable: Runnable) -> Served:
        served = Served(self._store, self._site, runnable)
        for notice in served.chat.defaults.notices:
            logger.warning("%s: %s", served.name, notice)
        return served

    def _retire(self, served: Served) -> None:
        with self._in_use:
            self._in_use.wait_for(lambda: not served.users)
        served.close()
