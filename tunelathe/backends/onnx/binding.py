"""Loads one of a generator's graphs, and runs it on caches that it writes in place."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnxruntime
from onnxruntime import OrtValue

from tunelathe.backends.onnx import names
from tunelathe.backends.onnx.options import PROVIDERS, session_options

_KEYS_AND_VALUES, _RECURRENT = "past_key_values.", "past."
"""How the names of the builder's inputs begin. Those of its outputs begin with `present.` instead."""


@dataclass(frozen=True)
class Feed:
    """One slot's part in a pass."""

    kept: int
    """How many of its cache's tokens come before these."""
    tokens: list[int]
    read: int = 1
    """How many of the last tokens get logits."""


class LoadedGraph:
    def __init__(self, path: Path, vocabulary: int, threads: int) -> None:
        options = session_options(threads)
        options.enable_mem_pattern = False  # it would keep a plan for every length
        self.session = onnxruntime.InferenceSession(path, options, PROVIDERS)
        self.vocabulary = vocabulary
        self.is_trimmed = path.name != names.GRAPH
        self.inputs = {each.name: each.shape for each in self.session.get_inputs()}
        self.slots: int = self.inputs.get(names.STARTS, [1])[0]
        self.caches = [name for name in self.inputs if name.startswith(_KEYS_AND_VALUES) and "/" not in name]
        self.states = {name: (1, *shape[1:]) for name, shape in self.inputs.items() if name.startswith(_RECURRENT)}


class Binding:
    """A graph with a cache in each of its slots."""

    def __init__(self, graph: LoadedGraph) -> None:
        self._graph = graph
        self._binding = graph.session.io_binding()
        self._states: dict[str, np.ndarray] = {}

    def attach(self, slot: int, cache: np.ndarray) -> None:
        for name, part in zip(self._graph.caches, cache, strict=True):
            self._bind(names.slot_name(name, slot), part, part)

    def run(self, feeds: Mapping[int, Feed]) -> dict[int, np.ndarray]:
        """Run one pass, and return each slot's logits."""
        ordered = dict(sorted(feeds.items()))
        inputs = self._inputs(ordered)
        for name in self._graph.inputs.keys() & inputs.keys():
            self._binding.bind_cpu_input(name, inputs[name])
        states = self._bind_states(feeds[0].kept) if self._graph.states else {}
        count = len(inputs[names.READ])
        computed = count if self._graph.is_trimmed else inputs["input_ids"].size
        logits = np.empty((1, computed, self._graph.vocabulary), np.float32)
        self._binding.bind_ortvalue_output("logits", OrtValue.ortvalue_from_numpy(logits))
        self._graph.session.run_with_iobinding(self._binding)
        self._states = states
        ends = np.cumsum([feed.read for feed in ordered.values()])
        return dict(zip(ordered, np.split(logits[0, -count:], ends[:-1]), strict=True))

    def _inputs(self, feeds: Mapping[int, Feed]) -> dict[str, np.ndarray]:
        """All that a graph may ask for. One with no slots goes by the mask and the positions."""
        count = self._graph.slots
        starts = [0] * count
        ends = [1] * count
        lengths = [1] * count
        tokens: list[int] = []
        read: list[int] = []
        kept: list[int] = []
        for busy_before, (slot, feed) in enumerate(feeds.items()):
            idle_before = slot - busy_before
            starts[slot] = len(tokens)
            tokens += feed.tokens
            ends[slot] = len(tokens)
            lengths[slot] = feed.kept + len(feed.tokens)
            read += range(len(tokens) - feed.read, len(tokens))
            kept += range(starts[slot] + idle_before, ends[slot] + idle_before)
        positions = np.arange(lengths[0] - len(tokens), lengths[0])
        return {
            "input_ids": np.array([tokens]),
            "attention_mask": np.ones((1, lengths[0]), np.int64),
            "position_ids": np.array([[positions]] * 3),
            names.READ: np.array(read),
            "first_read": np.array([-len(read)]),  # what 0.1.0's trimmed graph takes in its place
            names.STARTS: np.array(starts),
            names.ENDS: np.array(ends),
            names.LENGTHS: np.array(lengths, np.int32),
            names.KEPT: np.array(kept),
            names.IS_SHARED: np.array(max(feeds) > 0),
        }

    def _bind_states(self, kept: int) -> dict[str, np.ndarray]:
        """Carry the recurrent layers' states into the next pass, and return where it will write its own."""
        shapes = self._graph.states
        if not kept:
            self._states = {name: np.zeros(shape, np.float32) for name, shape in shapes.items()}
        following = {name: np.empty(shape, np.float32) for name, shape in shapes.items()}
        for name, state in following.items():
            self._bind(name, self._states[name], state)
        return following

    def _bind(self, name: str, past: np.ndarray, present: np.ndarray) -> None:
        self._binding.bind_ortvalue_input(name, OrtValue.ortvalue_from_numpy(past))
        self._binding.bind_ortvalue_output(f"present.{name.partition('.')[2]}", OrtValue.ortvalue_from_numpy(present))
