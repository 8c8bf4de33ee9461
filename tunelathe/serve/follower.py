"""Keeps loaded the version that a reference names. When an alias moves, the new one is warm before it is asked."""

import contextlib
import logging
import threading
import time
from collections.abc import Iterator
from typing import NamedTuple, Self

from tunelathe.errors import describe
from tunelathe.inference.session import Capacity
from tunelathe.registry.defaults import labels_of
from tunelathe.registry.reference import ResolvedReference, checkout_of, resolve
from tunelathe.serve.metrics import Metrics
from tunelathe.serve.registry_view import RegistryView
from tunelathe.serve.served import LoadedVersion, name_of
from tunelathe.site.model import Site
from tunelathe.store.store import Store

logger = logging.getLogger(__name__)

_POLL_SECONDS = 1
_SLOW_STORE_SECONDS = 5
_RETRY_SECONDS = 3
_LAST_LOAD_SECONDS = 30


class _Failure(NamedTuple):
    retry_at: float
    problem: str


class Follower:
    """One thread reads the registry and another loads, so a store that is away never holds up a restart."""

    def __init__(
        self, store: Store, site: Site, reference: str, metrics: Metrics, size: Capacity, *, needs_labels: bool
    ) -> None:
        self._store = store
        self._site = site
        self._reference = reference
        self._metrics = metrics
        self._size = size
        self._needs_labels = needs_labels
        self._wanted = resolve(store, reference)
        self._changes_seen = 0
        self._store_problem: str | None = None
        self._reading_since: float | None = None
        self._failed: dict[str, _Failure] = {}
        self._in_use = threading.Condition()
        self._loading = threading.Lock()
        self._moved = threading.Event()
        self._closing = threading.Event()
        self._retiring: list[threading.Thread] = []
        assert self._wanted.model_name
        self.registry = RegistryView(store, self._wanted.model_name, reference)
        self._read_registry()
        self.current, self._files = self._load(self._wanted)
        metrics.serving.labels(self.current.name).set(1)

    def __enter__(self) -> Self:
        for task in (self._follow, self._keep_loaded):
            threading.Thread(target=task, daemon=True).start()  # it may be waiting for the store at the end
        return self

    def __exit__(self, *_: object) -> None:
        self._closing.set()
        self._loading.acquire(timeout=_LAST_LOAD_SECONDS)
        with self._files:
            self.current.close()
            for thread in self._retiring:
                thread.join()

    @property
    def problems(self) -> list[str]:
        """Why what is served may not be what the reference names."""
        failed = self._failed.copy()
        references = {self._wanted.reference, self.current.resolved.reference}
        problems = [failed[each].problem for each in references & failed.keys()]
        since = self._reading_since
        is_slow = since is not None and time.monotonic() - since > _SLOW_STORE_SECONDS
        if "@" in self._reference and (self._store_problem or is_slow):
            problems.insert(0, self._store_problem or f"The store {self._store.url} does not answer.")
        return problems

    @contextlib.contextmanager
    def lease(self) -> Iterator[LoadedVersion]:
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

    def _follow(self) -> None:
        while not self._closing.wait(_POLL_SECONDS):
            self._read_registry()

    def _read_registry(self) -> None:
        problem = None
        self._reading_since = time.monotonic()
        try:
            changes = self.registry.refresh()
            if "@" in self._reference and (changes != self._changes_seen or not changes):
                self._wanted = resolve(self._store, self._reference)
                self._changes_seen = changes
                self._moved.set()
        except Exception as error:
            problem = f"{self._reference} cannot be looked up: {describe(error)}"
        if problem and problem != self._store_problem and "@" in self._reference:
            logger.warning("%s What is loaded is still served.", problem)
        self._store_problem = problem
        self._reading_since = None

    def _keep_loaded(self) -> None:
        while not self._closing.is_set():
            self._moved.wait(_POLL_SECONDS)
            self._moved.clear()
            with self._loading:
                if not (self._closing.is_set() or self.current.chat.session.is_alive):
                    self._switch_to(self.current.resolved)
                if not self._closing.is_set() and self._wanted.reference != self.current.resolved.reference:
                    self._switch_to(self._wanted)

    def _switch_to(self, resolved: ResolvedReference) -> None:
        began = time.monotonic()
        earlier = self._failed.get(resolved.reference)
        if earlier and began < earlier.retry_at:
            return
        try:
            new, files = self._restart() if resolved is self.current.resolved else self._load(resolved)
        except Exception as error:
            problem = f"{resolved.reference} cannot be loaded: {describe(error)}"
            now = time.monotonic()
            self._failed[resolved.reference] = _Failure(now + max(_RETRY_SECONDS, 2 * (now - began)), problem)
            self._metrics.load_failures.labels(name_of(resolved)).inc()
            if not earlier:
                logger.warning("%s\nStill serving %s, and trying again.", problem, self.current.name)
            return
        with self._in_use:
            old = self.current
            self.current = new
        retiring = threading.Thread(target=self._retire, args=[old, self._files])
        self._files = files
        self._failed.clear()
        self._metrics.serving.labels(old.name).set(0)
        self._metrics.serving.labels(new.name).set(1)
        logger.info("Now serving %s.", resolved.reference)
        retiring.start()
        self._retiring = [*filter(threading.Thread.is_alive, self._retiring), retiring]

    def _load(self, resolved: ResolvedReference) -> tuple[LoadedVersion, contextlib.ExitStack]:
        """Load a version. Closing the stack removes its files from this machine."""
        with contextlib.ExitStack() as files:
            checkout = files.enter_context(checkout_of(self._store, resolved, self._site))
            checkout.context.log = logger.debug
            labels = labels_of(self._store, resolved.version) if self._needs_labels else {}
            served = LoadedVersion(checkout, labels, self._size)
            for notice in checkout.defaults.notices:
                logger.warning("%s: %s", served.name, notice)
            return served, files.pop_all()

    def _restart(self) -> tuple[LoadedVersion, contextlib.ExitStack]:
        """Start the engine again from the files on this machine. The store may be away, or `gc` have removed them."""
        return LoadedVersion(self.current.checkout, self.current.labels, self._size), self._files.pop_all()

    def _retire(self, served: LoadedVersion, files: contextlib.ExitStack) -> None:
        with self._in_use:
            self._in_use.wait_for(lambda: not served.users)
        with files:
            served.close()
