"""Keeps loaded the version that a reference names. When an alias moves, the new one is warm before it is asked."""

import contextlib
import logging
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from typing import NamedTuple, Self

from tunelathe.errors import describe
from tunelathe.inference.session import Capacity
from tunelathe.registry.defaults import labels_of
from tunelathe.registry.reference import Checkout, ResolvedReference, checkout_of, resolve
from tunelathe.serve.metrics import Metrics
from tunelathe.serve.registry_view import RegistryView
from tunelathe.serve.served import LoadedVersion, name_of
from tunelathe.site.model import Site
from tunelathe.store.registry import is_reference, read_log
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
        self,
        store: Store,
        site: Site,
        reference: str | ResolvedReference,
        metrics: Metrics,
        size: Capacity,
        *,
        needs_labels: bool,
        prepare: Callable[[Checkout], None],
        may_wait: bool = False,
    ) -> None:
        """`prepare` gets each loaded version before any request. With `may_wait`, an alias need not exist yet.

        A reference that is resolved already, as an export's is, never moves.
        """
        self._store = store
        self._site = site
        self._wanted: ResolvedReference | None = None
        self._may_move = isinstance(reference, str) and "@" in reference
        if isinstance(reference, ResolvedReference):
            self._wanted = reference
            reference = reference.exported_as or reference.reference
        elif not (may_wait and _is_to_come(store, reference)):
            self._wanted = resolve(store, reference)
        self._reference = reference
        self._metrics = metrics
        self._size = size
        self._needs_labels = needs_labels
        self._prepare = prepare
        self._changes_seen = 0
        self._store_problem: str | None = None
        self._reading_since: float | None = None
        self._failed: dict[str, _Failure] = {}
        self._users = Counter[LoadedVersion | None]()
        self._in_use = threading.Condition()
        self._loading = threading.Lock()
        self._moved = threading.Event()
        self._closing = threading.Event()
        self._retiring: list[threading.Thread] = []
        self.model_name = (self._wanted and self._wanted.model_name) or reference.partition("@")[0]
        self.registry = RegistryView(store, self.model_name, reference)
        self._read_registry()
        self.current: LoadedVersion | None = None
        self._files = contextlib.ExitStack()
        if self._wanted:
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
            if self.current:
                self.current.close()
            for thread in self._retiring:
                thread.join()

    @property
    def problems(self) -> list[str]:
        """Why what is served may not be what the reference names."""
        failed = self._failed.copy()
        references = {each.reference for each in (self._wanted, self._loaded) if each}
        problems = [failed[each].problem for each in references & failed.keys()]
        since = self._reading_since
        is_slow = since is not None and time.monotonic() - since > _SLOW_STORE_SECONDS
        if self._may_move and (self._store_problem or is_slow):
            problems.insert(0, self._store_problem or f"The store {self._store.url} does not answer.")
        return problems

    @property
    def _loaded(self) -> ResolvedReference | None:
        return self.current.resolved if self.current else None

    def name_of(self, served: LoadedVersion | None) -> str:
        """What metrics and the log call a version, or the lack of one."""
        return served.name if served else self.model_name

    @contextlib.contextmanager
    def lease(self) -> Iterator[LoadedVersion | None]:
        """The current version, which stays loaded until the block ends."""
        with self._in_use:
            served = self.current
            self._users[served] += 1
        try:
            yield served
        finally:
            with self._in_use:
                self._users[served] -= 1
                self._in_use.notify_all()

    def _follow(self) -> None:
        while not self._closing.wait(_POLL_SECONDS):
            self._read_registry()

    def _read_registry(self) -> None:
        problem = None
        self._reading_since = time.monotonic()
        try:
            changes = self.registry.refresh()
            if self._may_move and (changes != self._changes_seen or not changes):
                if self._wanted or not _is_to_come(self._store, self._reference):
                    self._wanted = resolve(self._store, self._reference)
                self._changes_seen = changes
                self._moved.set()
        except Exception as error:
            problem = f"{self._reference} cannot be looked up: {describe(error)}"
        if problem and problem != self._store_problem and self._may_move:
            logger.warning("%s What is loaded is still served.", problem)
        self._store_problem = problem
        self._reading_since = None

    def _keep_loaded(self) -> None:
        while not self._closing.is_set():
            self._moved.wait(_POLL_SECONDS)
            self._moved.clear()
            with self._loading:
                if self.current and not (self._closing.is_set() or self.current.chat.session.is_alive):
                    self._switch_to(self.current.resolved)
                wanted, loaded = self._wanted, self._loaded
                if wanted and not (self._closing.is_set() or (loaded and loaded.reference == wanted.reference)):
                    self._switch_to(wanted)

    def _switch_to(self, resolved: ResolvedReference) -> None:
        began = time.monotonic()
        old = self.current
        earlier = self._failed.get(resolved.reference)
        if earlier and began < earlier.retry_at:
            return
        try:
            new, files = self._restart(old) if old and resolved is old.resolved else self._load(resolved)
        except Exception as error:
            problem = f"{resolved.reference} cannot be loaded: {describe(error)}"
            now = time.monotonic()
            self._failed[resolved.reference] = _Failure(now + max(_RETRY_SECONDS, 2 * (now - began)), problem)
            self._metrics.load_failures.labels(name_of(resolved)).inc()
            if not earlier:
                logger.warning("%s\nStill serving %s, and trying again.", problem, old.name if old else "the fallback")
            return
        with self._in_use:
            self.current = new
        if old:
            self._metrics.serving.labels(old.name).set(0)
            retiring = threading.Thread(target=self._retire, args=[old, self._files])
            retiring.start()
            self._retiring = [*filter(threading.Thread.is_alive, self._retiring), retiring]
        self._files = files
        self._failed.clear()
        self._metrics.serving.labels(new.name).set(1)
        logger.info("Now serving %s.", resolved.reference)

    def _load(self, resolved: ResolvedReference) -> tuple[LoadedVersion, contextlib.ExitStack]:
        """Load a version. Closing the stack removes its files from this machine."""
        with contextlib.ExitStack() as files:
            checkout = files.enter_context(checkout_of(self._store, resolved, self._site))
            checkout.context.log = logger.debug
            labels = labels_of(self._store, resolved.version) if self._needs_labels else {}
            served = LoadedVersion(checkout, labels, self._size)
            try:
                self._prepare(checkout)
            except BaseException:
                served.close()
                raise
            for notice in checkout.defaults.notices:
                logger.warning("%s: %s", served.name, notice)
            return served, files.pop_all()

    def _restart(self, old: LoadedVersion) -> tuple[LoadedVersion, contextlib.ExitStack]:
        """Start the engine again from the files on this machine. The store may be away, or `gc` have removed them."""
        return LoadedVersion(old.checkout, old.labels, self._size), self._files.pop_all()

    def _retire(self, served: LoadedVersion, files: contextlib.ExitStack) -> None:
        with self._in_use:
            self._in_use.wait_for(lambda: not self._users[served])
            del self._users[served]
        with files:
            served.close()


def _is_to_come(store: Store, reference: str) -> bool:
    """Whether it is a NAME@ALIAS that no version has yet."""
    owner = reference.partition("/")[0]
    name, _, label = owner.partition("@")
    return is_reference(owner) and not read_log(store, name).numbers.get(label)
