"""Runs passes of a generator's graph in ONNX Runtime, on caches that it writes in place."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnxruntime
from onnxruntime import OrtValue

from tunelathe.backends.onnx import names
from tunelathe.backends.onnx.options import PROVIDERS, session_options
from tunelathe.files import read_json
from tunelathe.hardware import compute_threads

_KEYS_AND_VALUES, _RECURRENT = "past_key_values.", "past."
"""How the names of the builder's inputs begin. Those of its outputs begin with `present.` instead."""
_PROBES = ((1, 1), (1, 4), (2, 3), (5, 14))
"""A feed's length and its neighbour's. Kernels take tokens in groups, and may treat those left over differently."""


@dataclass(frozen=True)
class Feed:
    """One slot's part in a pass."""

    kept: int
    """How many of its cache's tokens come before these."""
    tokens: list[int]
    read: int = 1
    """How many of the last tokens get logits."""


class Runtime:
    """A loaded graph. That of an engine from 0.1.0 has no slots, and may not be trimmed."""

    def __init__(self, folder: Path) -> None:
        settings = read_json(folder / names.GENAI_CONFIG)["model"]
        self.context_length: int = settings["context_length"]
        self.vocabulary: int = settings["vocab_size"]
        self.heads: int = settings["decoder"]["num_key_value_heads"]
        self.head_size: int = settings["decoder"]["head_size"]
        self.has_two_ropes = settings["type"] == "phi3"
        self.is_trimmed = (folder / names.TRIMMED_GRAPH).exists()
        options = session_options(compute_threads())
        options.enable_mem_pattern = False  # it would keep a plan for every length
        path = folder / (names.TRIMMED_GRAPH if self.is_trimmed else names.GRAPH)
        self.session = onnxruntime.InferenceSession(path, options, PROVIDERS)
        self.inputs = {each.name: each.shape for each in self.session.get_inputs()}
        self.slots: int = self.inputs.get(names.STARTS, [1])[0]
        self.caches = [name for name in self.inputs if name.startswith(_KEYS_AND_VALUES) and "/" not in name]
        self.states = {name: (1, *shape[1:]) for name, shape in self.inputs.items() if name.startswith(_RECURRENT)}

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

    A pass overwrites the first token of each slot that has no part in it.
    """

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._binding = runtime.session.io_binding()
        self.caches: dict[int, np.ndarray] = {}
        """By slot. The axes are the graph's cache, the batch, the head, the token and the head's channel."""
        self._states: dict[str, np.ndarray] = {}
        for slot in range(runtime.slots):
            self.resize(slot, 1)

    def resize(self, slot: int, room: int) -> None:
        """Give a slot an empty cache for so many tokens."""
        runtime = self._runtime
        cache = np.zeros((len(runtime.caches), 1, runtime.heads, room, runtime.head_size), np.float32)
        for name, part in zip(runtime.caches, cache, strict=True):
            self._bind(names.slot_name(name, slot), part, part)
        self.caches[slot] = cache

    def run(self, feeds: Mapping[int, Feed]) -> dict[int, np.ndarray]:
        """Run one pass, and return each slot's logits."""
        ordered = dict(sorted(feeds.items()))
        inputs = self._inputs(ordered)
        for name in self._runtime.inputs.keys() & inputs.keys():
            self._binding.bind_cpu_input(name, inputs[name])
        states = self._bind_states(feeds[0].kept) if self._runtime.states else {}
        count = len(inputs[names.READ])
        computed = count if self._runtime.is_trimmed else inputs["input_ids"].size
        logits = np.empty((1, computed, self._runtime.vocabulary), np.float32)
        self._binding.bind_ortvalue_output("logits", OrtValue.ortvalue_from_numpy(logits))
        self._runtime.session.run_with_iobinding(self._binding)
        self._states = states
        ends = np.cumsum([feed.read for feed in ordered.values()])
        return dict(zip(ordered, np.split(logits[0, -count:], ends[:-1]), strict=True))

    def _inputs(self, feeds: Mapping[int, Feed]) -> dict[str, np.ndarray]:
        """All that a graph may ask for. One with no slots goes by the mask and the positions."""
        count = self._runtime.slots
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
        shapes = self._runtime.states
        if not kept:
            self._states = {name: np.zeros(shape, np.float32) for name, shape in shapes.items()}
        following = {name: np.empty(shape, np.float32) for name, shape in shapes.items()}
        for name, state in following.items():
            self._bind(name, self._states[name], state)
        return following

    def _bind(self, name: str, past: np.ndarray, present: np.ndarray) -> None:
        self._binding.bind_ortvalue_input(name, OrtValue.ortvalue_from_numpy(past))
        self._binding.bind_ortvalue_output(f"present.{name.partition('.')[2]}", OrtValue.ortvalue_from_numpy(present))
