"""Continuous batching: each pass serves every request that has a slot, and a request takes a slot once one is free.

How a request is cut into feeds, and the size of its cache, follow from that request alone. So its reply is the same
whatever is written beside it or before it.
"""

import math
import queue
from collections import deque
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from tunelathe.backends.onnx.binding import Feed
from tunelathe.backends.onnx.drafter import Drafter
from tunelathe.backends.onnx.drafts import DRAFTS_FILE, Drafts
from tunelathe.backends.onnx.messages import Request, Step
from tunelathe.backends.onnx.runtime import Passes, Runtime
from tunelathe.backends.onnx.shortcuts import PREFIX_FILE
from tunelathe.backends.onnx.writing import Reading, Writing
from tunelathe.errors import InputError
from tunelathe.files import read_json
from tunelathe.inference.grammars import Grammars
from tunelathe.inference.sampling import Picker
from tunelathe.models.tokenizer import ChatTokenizer

_MOST_NEW_TOKENS = 512
"""No further prompt joins a pass that has so many. It would gain nothing, and keep the others waiting."""
_LEAST_ROOM = 256
_ROPE_SWITCH = 4096  # past it, Phi-3 computes every position anew


@dataclass
class _Slot:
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


class Batcher:
    """Any thread may call `send`. Only one at a time may call `step`."""

    def __init__(self, folder: Path, tokenizer: ChatTokenizer, slots: int) -> None:
        self._runtime = runtime = Runtime(folder, shares=slots > 1)
        width = runtime.sharing_slots()
        groups = [Passes(runtime) for _ in range(math.ceil(slots / width))]
        self._slots = [_Slot(passes, number) for passes in groups for number in range(width)][:slots]
        self._stop_ids = tokenizer.stop_ids
        self._grammars = Grammars(tokenizer)
        self._drafts = Drafts.load(folder, tokenizer) if (folder / DRAFTS_FILE).exists() else None
        self._prefix: list[int] = read_json(folder / PREFIX_FILE).get("ids", [])
        self._prefix_cache: np.ndarray | None = None
        self._sent = queue.SimpleQueue[tuple[int, Request | None]]()
        self._waiting = deque[tuple[int, Request]]()
        self._working: dict[int, Writing | Reading] = {}

    def send(self, key: int, request: Request | None) -> None:
        """Add a request, or with None cancel it."""
        self._sent.put((key, request))

    def step(self) -> dict[int, Step]:
        """Advance each request that has a slot by one pass. With no request at all, wait for one."""
        while not self._sent.empty() or not (self._waiting or self._working):
            self._take(*self._sent.get())
        steps = self._admit()
        groups: dict[Passes, dict[int, _Slot]] = {}
        for slot in self._slots:
            if slot.key is not None:
                groups.setdefault(slot.passes, {})[slot.key] = slot
        for passes, slots in groups.items():
            steps |= self._pass(passes, slots)
        for key, step in steps.items():
            if step.is_last:
                self._release(key)
        return steps

    def _take(self, key: int, request: Request | None) -> None:
        if request:
            self._waiting.append((key, request))
        else:
            self._waiting = deque(each for each in self._waiting if each[0] != key)
            self._release(key)

    def _admit(self) -> dict[int, Step]:
        """Give waiting requests the first free slots, and return the steps of any that fail to start."""
        failures = {}
        new_tokens = 0
        for slot in self._slots:
            if slot.key is None and self._waiting and new_tokens < _MOST_NEW_TOKENS:
                key, request = self._waiting.popleft()
                try:
                    work = self._started(request, slot)
                except Exception as error:
                    failures[key] = Step(error=error)
                    continue
                self._working[key] = work
                slot.key = key
                new_tokens += len(work.tokens) - work.kept
        return failures

    def _started(self, request: Request, slot: _Slot) -> Writing | Reading:
        """Begin a request in a slot, whose cache then holds the prefix if the prompt begins with it."""
        self._check_tokens(request)
        work = Reading(request.prompt, request.answer) if request.answer else self._writing(request)
        room = self._room_for(len(work.tokens))
        length = len(self._prefix)
        has_prefix = 0 < length < len(request.prompt) and request.prompt[:length] == self._prefix
        prefix = self._computed_prefix() if has_prefix and self._carries_over(length, room) else None
        if slot.room != room:
            slot.resize(room)
        if prefix is not None:
            stale = 1 if slot.holds_prefix else length  # passes overwrite an idle slot's first token
            slot.cache[:, :, :, :stale] = prefix[:, :, :, :stale]
            work.kept = length
        slot.holds_prefix = prefix is not None
        return work

    def _check_tokens(self, request: Request) -> None:
        """Refuse what would fail a whole pass, and so the requests beside it."""
        if not request.prompt:
            raise InputError("The prompt is empty. Give it at least one token.")
        for token in (*request.prompt, *(request.answer or ())):
            if not 0 <= token < self._runtime.vocabulary:
                raise InputError(f"This model has no embedding for the token {token}. Remove it from the prompt.")

    def _writing(self, request: Request) -> Writing:
        sampling = request.sampling
        picker = Picker(sampling, self._grammars)
        may_draft = not (sampling.temperature or sampling.ignores_stop)  # drafts would flatter a timing
        drafter = None
        if self._drafts and may_draft:
            drafter = Drafter(self._drafts, request.prompt, picker.matcher(self._runtime.vocabulary))
        return Writing(request, picker, drafter, self._stop_ids)

    def _computed_prefix(self) -> np.ndarray:
        if self._prefix_cache is None:
            passes = Passes(self._runtime)
            passes.resize(0, len(self._prefix))
            passes.run({0: Feed(0, self._prefix)})
            self._prefix_cache = passes.caches[0]
        return self._prefix_cache

    def _pass(self, passes: Passes, slots: dict[int, _Slot]) -> dict[int, Step]:
        """One pass for the requests in these slots, by their keys."""
        try:
            logits = passes.run({slot.number: self._feed(self._working[key], slot) for key, slot in slots.items()})
        except Exception as error:
            return dict.fromkeys(slots, Step(error=error))
        steps = {}
        for key, slot in slots.items():
            try:
                steps[key] = self._working[key].step(logits[slot.number])
            except Exception as error:  # such as a schema that proves too hard, which is no fault of the others
                steps[key] = Step(error=error)
        return steps

    def _feed(self, work: Writing | Reading, slot: _Slot) -> Feed:
        if len(work.tokens) > slot.room:
            outgrown = slot.cache
            slot.resize(self._room_for(len(work.tokens)))
            if not self._carries_over(work.kept, slot.room):
                work.kept = 0
            slot.cache[:, :, :, : work.kept] = outgrown[:, :, :, : work.kept]
        return work.feed(slot.room)

    def _release(self, key: int) -> None:
        self._working.pop(key, None)
        for slot in self._slots:
            if slot.key == key:
                slot.key = None
                if slot.room > 2 * self._room_for(len(self._prefix)):  # a long conversation's memory is given back
                    slot.resize(1)

    def _room_for(self, length: int) -> int:
        """A power of two, so that like requests take over each other's caches."""
        return min(max(_LEAST_ROOM, 1 << (length - 1).bit_length()), self._runtime.context_length)

    def _carries_over(self, kept: int, room: int) -> bool:
        """Whether so many computed tokens still hold in a cache of that size."""
        return not (self._runtime.has_two_ropes and kept <= _ROPE_SWITCH < room)
