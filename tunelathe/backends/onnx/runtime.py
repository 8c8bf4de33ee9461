"""Runs a generator's passes, each on the graph that is fastest for it."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np

from tunelathe.backends.onnx import names
from tunelathe.backends.onnx.binding import Binding, Feed, LoadedGraph
from tunelathe.files import read_json

_MOST_BYTES_LOADED_TWICE = 2**29
"""Each loaded graph packs its own copy of the weights. With more of them, idle slots are a small part of a pass."""
_PROBES = ((1, 1), (1, 4), (2, 3), (5, 14))
"""A feed's length and its neighbour's. Kernels take tokens in groups, and may treat those left over differently."""


class Runtime:
    """An engine's loaded graphs. One from 0.1.0 has none with slots, and may have no trimmed one."""

    def __init__(self, folder: Path, *, shares: bool) -> None:
        settings = read_json(folder / names.GENAI_CONFIG)["model"]
        self.context_length: int = settings["context_length"]
        self.vocabulary: int = settings["vocab_size"]
        self.heads: int = settings["decoder"]["num_key_value_heads"]
        self.head_size: int = settings["decoder"]["head_size"]
        self.has_two_ropes = settings["type"] == "phi3"
        plain = names.TRIMMED_GRAPH if (folder / names.TRIMMED_GRAPH).exists() else names.GRAPH
        has_slots = shares and (folder / names.SLOTTED_GRAPH).exists()
        self.graph = LoadedGraph(folder / (names.SLOTTED_GRAPH if has_slots else plain), self.vocabulary)
        self.slots = self.graph.slots
        self.lone_graph = None
        """For passes with one request, which idle slots would slow by a fifth."""
        if has_slots and (folder / names.WEIGHTS).stat().st_size <= _MOST_BYTES_LOADED_TWICE:
            self.lone_graph = LoadedGraph(folder / plain, self.vocabulary)

    def sharing_slots(self) -> int:
        """How many slots may work in one pass: one, if a neighbour changes even a logit's last bit here."""
        if self.slots == 1:
            return 1
        passes = Passes(self)
        for slot in (0, 1):
            passes.resize(slot, max(map(max, _PROBES)))
        for own, other in _PROBES:
            feed = Feed(0, list(range(own)))
            alone = passes.run({0: feed})[0]
            beside = passes.run({0: Feed(0, list(range(other))), 1: feed})[1]
            if not np.array_equal(alone, beside):
                return 1
        return self.slots


class Passes:
    """A cache for each of a graph's slots, and the passes over them.

    A pass may overwrite the first token of each slot that has no part in it.
    """

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._together = Binding(runtime.graph)
        self._alone = [Binding(runtime.lone_graph) for _ in range(runtime.slots)] if runtime.lone_graph else []
        self.caches: dict[int, np.ndarray] = {}
        """By slot. The axes are the graph's cache, the batch, the head, the token and the head's channel."""
        for slot in range(runtime.slots):
            self.resize(slot, 1)

    def resize(self, slot: int, room: int) -> None:
        """Give a slot an empty cache for so many tokens."""
        runtime = self._runtime
        cache = np.zeros((len(runtime.graph.caches), 1, runtime.heads, room, runtime.head_size), np.float32)
        self._together.attach(slot, cache)
        if self._alone:
            self._alone[slot].attach(0, cache)
        self.caches[slot] = cache

    def run(self, feeds: Mapping[int, Feed]) -> dict[int, np.ndarray]:
        """Run one pass, and return each slot's logits."""
        if self._alone and len(feeds) == 1:
            return {slot: self._alone[slot].run({0: feed})[0] for slot, feed in feeds.items()}
        return self._together.run(feeds)
