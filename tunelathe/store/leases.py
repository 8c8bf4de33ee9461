"""Says who is at work in a store. A lease is a small file that its holder keeps writing, so a dead holder's runs out.

Each has a name of its own, and only its holder writes it, so nothing relies on conditional deletes.
"""

import contextlib
import errno
import functools
import os
import platform
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Self

import psutil
from pydantic import Field

from tunelathe.errors import DamagedStoreError, TunelatheError
from tunelathe.store.store import Record, Store

FOLDER = "leases"
_BEAT_SECONDS = 5
_POLL_SECONDS = 0.5
_LOCK_SECONDS = 30  # wrongly taking a holder for dead only repeats its work
_SAFE_SECONDS = 300  # here it could lose data, so this outlasts outages and clocks that differ


@functools.cache
def _process_space() -> str:
    """A name that is equal where process ids mean the same: one boot of one machine, in one container."""
    with contextlib.suppress(OSError):
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return f"{platform.node()} {boot} {Path('/proc/self/ns/pid').readlink()}"
    return f"{platform.node()} {psutil.boot_time()}"


class Holder(Record):
    token: str = Field(default_factory=lambda: uuid.uuid4().hex)
    space: str = Field(default_factory=_process_space)
    pid: int = Field(default_factory=os.getpid)
    expires: float = 0
    folders: list[str] = []
    """The stored folders that it reads."""
    note: str = ""

    @property
    def is_live(self) -> bool:
        try:
            is_dead = self.space == _process_space() and psutil.Process(self.pid).status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            is_dead = True
        return not is_dead and time.time() < self.expires


class Lease:
    def __init__(
        self, store: Store, name: str, folders: list[str] | None = None, seconds: int = _SAFE_SECONDS, note: str = ""
    ) -> None:
        self._store, self._name, self._seconds = store, f"{FOLDER}/{name}", seconds
        self._holder = Holder(folders=folders or [], note=note)
        self._released = threading.Event()
        self._thread = threading.Thread(target=self._renew, daemon=True)

    def take(self, *, only_if_absent: bool = False) -> bool:
        self._holder.expires = time.time() + self._seconds
        if not only_if_absent:
            self._write(self._holder)
        elif self._store.create(self._name, self._holder).token != self._holder.token:
            return False
        self._thread.start()
        return True

    def release(self) -> None:
        self._released.set()
        self._thread.join()
        with contextlib.suppress(TunelatheError, OSError):  # it then runs out
            self._store.storage.delete(self._name)

    @property
    def is_safely_held(self) -> bool:
        return time.time() < self._holder.expires - self._seconds / 2

    def __enter__(self) -> Self:
        self.take()
        return self

    def __exit__(self, *_: object) -> None:
        self.release()

    def _write(self, holder: Holder) -> None:
        """Write the lease. gc must work on a full disk, where only an empty file can still be made."""
        try:
            self._store.write(self._name, holder)
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT) or not self._name.startswith(f"{FOLDER}/gc."):
                raise
            self._store.storage.write(self._name, b"")

    def _renew(self) -> None:
        while not self._released.wait(_BEAT_SECONDS):
            renewed = self._holder.model_copy(update={"expires": time.time() + self._seconds})
            with contextlib.suppress(TunelatheError, OSError):
                self._write(renewed)
                self._holder = renewed


def live_holder(store: Store, name: str) -> Holder | None:
    try:
        holder = store.read(Holder, f"{FOLDER}/{name}")
    except DamagedStoreError:  # an empty lease of gc's runs from when it was written
        stat = store.storage.walk(FOLDER).get(f"{FOLDER}/{name}") if name.startswith("gc.") else None
        holder = Holder(space="unknown", expires=stat.modified + _SAFE_SECONDS) if stat and not stat.size else None
    return holder if holder and holder.is_live else None


def live_holders(store: Store, kind: str = "") -> dict[str, Holder]:
    """The live leases by name, which is KIND.SUBJECT for a run, and KIND.SUBJECT.NUMBER for a step."""
    names = [name for name in store.storage.names(FOLDER) if name.startswith(kind)]
    return {name: holder for name in names if (holder := live_holder(store, name))}


@contextlib.contextmanager
def apart_from_gc(store: Store) -> Iterator[None]:
    """Keep gc out. Whatever comes to rely on stored things must record that it does before the block ends."""
    while True:
        with Lease(store, f"writer.{uuid.uuid4().hex}"):
            if not live_holders(store, "gc."):
                yield
                return
        while live_holders(store, "gc."):
            time.sleep(_POLL_SECONDS)


@contextlib.contextmanager
def apart_from_writers(store: Store, patience: float = 600) -> Iterator[Lease]:
    """Keep writers out, for gc. Each side first shows itself and then looks for the other, so only one goes ahead."""
    with Lease(store, f"gc.{uuid.uuid4().hex}") as marker:
        deadline = time.monotonic() + patience
        while live_holders(store, "writer."):
            if time.monotonic() > deadline:
                raise TunelatheError(f"A run has been writing to {store.url} for {patience:g} s. Try again later.")
            time.sleep(_POLL_SECONDS)
        yield marker


def step_lock(
    store: Store, key: str, folders: list[str], on_wait: Callable[[], None]
) -> contextlib.AbstractContextManager[None]:
    return lock(store, f"step.{key}", on_wait, folders)


@contextlib.contextmanager
def lock(store: Store, subject: str, on_wait: Callable[[], None], folders: list[str] | None = None) -> Iterator[None]:
    """Let one process at a time in.

    Tries are numbered, and only one process can create each, so a dead holder is passed rather than removed.
    """
    prefix = f"{subject}."

    def listed() -> list[int]:
        return [int(name.removeprefix(prefix)) for name in store.storage.names(FOLDER) if name.startswith(prefix)]

    while True:
        tries = listed()
        if any(live_holder(store, f"{prefix}{number}") for number in tries):
            on_wait()
            time.sleep(_POLL_SECONDS)
            continue
        if tries and tries != listed():
            continue  # its holder was not dead, but done
        lease = Lease(store, f"{prefix}{max(tries, default=0) + 1}", folders, _LOCK_SECONDS)
        if lease.take(only_if_absent=True):
            break
    try:
        yield
    finally:
        lease.release()
