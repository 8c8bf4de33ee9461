"""How the nodes of one training find each other through the store, and notice that one of them is gone."""

import contextlib
import time
from collections.abc import Callable
from typing import Self

from tunelathe.errors import TransientError
from tunelathe.store.leases import Holder, Lease, live_holder, lock
from tunelathe.store.store import Store
from tunelathe.work.base import Node

_LEASE_SECONDS = 30
_PATIENCE_SECONDS = 30
_POLL_SECONDS = 1


def turn_to_gather(store: Store, pool: str, on_wait: Callable[[], None]) -> contextlib.AbstractContextManager[None]:
    """Let one run at a time start nodes on a pool. Two that each held some of theirs could wait for ever."""
    return lock(store, f"pool.{pool.replace('.', '_')}", on_wait)


def gathering(store: Store, gang: str) -> Lease:
    """The lease by which a run tells the nodes that have started that the others are still to come."""
    return Lease(store, f"gathering.{gang}", seconds=_LEASE_SECONDS)


class Gang(contextlib.ExitStack):
    """One node's view of the others. The first watches them all, and they watch the first."""

    def __init__(self, store: Store, node: Node, key: str, run: str | None) -> None:
        super().__init__()
        self.node, self._store = node, store
        self._watched = [0] if node.rank else list(range(1, node.count))
        self._checkpoints, self._shrink = f"checkpoints/{key}", f"shrink.{run}."
        self._missed_since: float | None = None

    def __enter__(self) -> Self:
        self._hold("node")
        return self

    def meet(self, address: str, starting_point: str) -> str:
        if self.node.rank:
            self._hold("ready", starting_point)
            return self._notes_when_ready()[0]
        if set(self._notes_when_ready()) != {starting_point}:
            raise TransientError("The nodes found different checkpoints, so all must start again.")
        self._hold("ready", address)
        return address

    def check(self, *, is_cut_off: bool = False) -> None:
        gone = [rank for rank in self._watched if not self._holder("node", rank)]
        if not is_cut_off and (not gone or live_holder(self._store, f"gathering.{self.node.gang}")):
            self._missed_since = None
        elif self._missed_since is None:
            self._missed_since = time.monotonic()
        elif time.monotonic() - self._missed_since > _PATIENCE_SECONDS:
            raise TransientError(
                f"Node {gone[0]} of the training is gone, or never started."
                if gone
                else f"Node {self.node.rank} cannot reach node 0. Check that the nodes may connect to each other on "
                "any port, or set TUNELATHE_NODE_ADDRESS on each to the address at which the others reach it."
            )

    def shrinks(self) -> int:
        return sum(name.startswith(self._shrink) for name in self._store.storage.names(self._checkpoints))

    def note_shrink(self, count: int) -> None:
        self._store.storage.write(f"{self._checkpoints}/{self._shrink}{count}", b"")

    def _notes_when_ready(self) -> list[str]:
        while True:
            notes = [holder.note for rank in self._watched if (holder := self._holder("ready", rank))]
            if len(notes) == len(self._watched):
                return notes
            self.check()
            time.sleep(_POLL_SECONDS)

    def _hold(self, kind: str, note: str = "") -> None:
        name = f"{kind}.{self.node.gang}.{self.node.rank}"
        self.enter_context(Lease(self._store, name, seconds=_LEASE_SECONDS, note=note))

    def _holder(self, kind: str, rank: int) -> Holder | None:
        return live_holder(self._store, f"{kind}.{self.node.gang}.{rank}")
