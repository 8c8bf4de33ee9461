"""Sizes each slot's cache for its request, and fills it with the prefix that prompts share.

A cache's size follows from its request alone, so no reply depends on those before it.
"""

from dataclasses import dataclass

import numpy as np

from tunelathe.backends.onnx.binding import Feed
from tunelathe.backends.onnx.runtime import Passes, Runtime
from tunelathe.backends.onnx.writing import Reading, Writing

_LEAST_ROOM = 256
_ROPE_SWITCH = 4096  # past it, Phi-3 computes every position anew


@dataclass
class Slot:
    passes: Passes
    number: int
    """Among those that share its passes."""
    key: int | None = None
    """That of the request that it serves."""
    holds_prefix: bool = False

    @property
    def cache(self) -> np.ndarray:
        return self.passes.caches[self.number]

    @property
    def room(self) -> int:
        return int(self.cache.shape[3])

    def resize(self, room: int) -> None:
        self.passes.resize(self.number, room)
        self.holds_prefix = False


class Caches:
    """No pass may be running on a slot that it is given."""

    def __init__(self, runtime: Runtime, prefix: list[int]) -> None:
        self._runtime = runtime
        self._prefix = prefix
        self._prefix_cache: np.ndarray | None = None

    def prepare(self, slot: Slot, work: Writing | Reading, prompt: list[int]) -> None:
        """Make room for a new request, with the prefix if its prompt begins with that."""
        room = self._room_for(len(work.tokens))
        length = len(self._prefix)
        has_prefix = 0 < length < len(prompt) and prompt[:length] == self._prefix
        prefix = self._computed_prefix() if has_prefix and self._carries_over(length, room) else None
        if slot.room != room:
            slot.resize(room)
        if prefix is not None:
            stale = 1 if slot.holds_prefix else length  # passes overwrite an idle slot's first token
            slot.cache[:, :, :, :stale] = prefix[:, :, :, :stale]
            work.kept = length
        slot.holds_prefix = prefix is not None

    def grow(self, slot: Slot, work: Writing | Reading) -> None:
        """Make room for all that a request has written."""
        if len(work.tokens) > slot.room:
            outgrown = slot.cache
            slot.resize(self._room_for(len(work.tokens)))
            if not self._carries_over(work.kept, slot.room):
                work.kept = 0
            slot.cache[:, :, :, : work.kept] = outgrown[:, :, :, : work.kept]

    def shrink(self, slot: Slot) -> None:
        """Give a long conversation's memory back."""
        if slot.room > 2 * self._room_for(len(self._prefix)):
            slot.resize(1)

    def _computed_prefix(self) -> np.ndarray:
        if self._prefix_cache is None:
            passes = Passes(self._runtime)
            passes.resize(0, len(self._prefix))
            passes.run({0: Feed(0, self._prefix)}, is_alone=True)
            self._prefix_cache = passes.caches[0]
        return self._prefix_cache

    def _room_for(self, length: int) -> int:
        """A power of two, so that like requests take over each other's caches."""
        return min(max(_LEAST_ROOM, 1 << (length - 1).bit_length()), self._runtime.context_length)

    def _carries_over(self, kept: int, room: int) -> bool:
        """Whether so many computed tokens still hold in a cache of that size."""
        return not (self._runtime.has_two_ropes and kept <= _ROPE_SWITCH < room)
