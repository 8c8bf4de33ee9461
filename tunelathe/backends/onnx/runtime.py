"""Runs a generator's passes, each on the graph that is fastest for it."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np

from tunelathe.backends.onnx import names
from tunelathe.backends.onnx.binding import Binding, Feed, LoadedGraph
from tunelathe.files import read_json
from tunelathe.hardware import compute_threads

_MOST_BYTES_LOADED_TWICE = 2**29
"""Each loaded graph packs its own copy of the weights. With more of them, idle slots are a small part of a pass."""
_PROBES = ((1, 1), (1, 4), (2, 3), (5, 14))
"""A feed's length and its neighbour's. Kernels take tokens in groups, and may treat those left over differently."""
LANES = 2
"""A small model's operators are too short for threads to share well, so two passes side by side do more than one."""

Logits = dict[int, np.ndarray]
"""By slot."""


def is_small(folder: Path) -> bool:
    """Whether an engine is loaded twice, and so can run passes side by side."""
    return (folder / names.WEIGHTS).stat().st_size <= _MOST_BYTES_LOADED_TWICE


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
        has_lone_graph = has_slots and is_small(folder)
        threads = compute_threads()
        # With more threads than heads the runtime splits a head's keys, so the two graphs could round differently.
        has_lanes = has_lone_graph and threads <= settings["decoder"]["num_attention_heads"]
        self.lanes = min(LANES, threads) if has_lanes else 1
        """How many passes may run at once. Each brings a thread of its own, and they share the graph's others."""
        path = folder / (names.SLOTTED_GRAPH if has_slots else plain)
        self.graph = LoadedGraph(path, self.vocabulary, threads - self.lanes + 1)
        self.slots = self.graph.slots
        self.lone_graph = LoadedGraph(folder / plain, self.vocabulary, threads) if has_lone_graph else None
        """For a request that has the engine to itself: it has every thread, and no idle slots to slow it."""

    def sharing_slots(self) -> int:
        """How many slots may work in one pass: one, if a neighbour changes even a logit's last bit here."""
        if self.slots == 1:
            return 1
        passes = Passes(self)
        for slot in (0, 1):
            passes.resize(slot, max(map(max, _PROBES)))
        for own, other in _PROBES:
            feed = Feed(0, list(range(own)))
            alone = passes.run({0: feed}, is_alone=True)[0]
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

    def run(self, feeds: Mapping[int, Feed], *, is_alone: bool = False) -> Logits:
        """Run one pass. `is_alone` says that the engine has no other request."""
        if self._alone and is_alone:
            return {slot: self._alone[slot].run({0: feed})[0] for slot, feed in feeds.items()}
        return self._together.run(feeds)
