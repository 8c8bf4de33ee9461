"""Continuous batching: a request takes a slot once one is free, and a pass serves every request in its group of slots.

How a request is cut into feeds follows from that request alone. So its reply is the same whatever is written beside it.
"""

import math
import queue
from collections import Counter, deque
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from tunelathe.backends.onnx.binding import Feed
from tunelathe.backends.onnx.caches import Caches, Slot
from tunelathe.backends.onnx.drafter import Drafter
from tunelathe.backends.onnx.drafts import DRAFTS_FILE, Drafts
from tunelathe.backends.onnx.messages import Request, Step
from tunelathe.backends.onnx.runtime import Logits, Passes, Runtime
from tunelathe.backends.onnx.shortcuts import PREFIX_FILE
from tunelathe.backends.onnx.writing import Reading, Writing
from tunelathe.errors import InputError
from tunelathe.files import read_json
from tunelathe.inference.grammars import Grammars
from tunelathe.inference.sampling import Picker
from tunelathe.models.tokenizer import ChatTokenizer

_MOST_NEW_TOKENS = 512
"""No further prompt joins a pass that has so many. It would gain nothing, and keep the others waiting."""


@dataclass(frozen=True)
class _Sent:
    key: int
    request: Request | None


@dataclass(frozen=True)
class _Ended:
    passes: Passes
    result: Logits | Exception


class Batcher:
    """Any thread may call `send`. Only one at a time may call `step`, which does all but the passes themselves."""

    def __init__(self, folder: Path, tokenizer: ChatTokenizer, slots: int) -> None:
        self._runtime = runtime = Runtime(folder, shares=slots > 1)
        width = min(runtime.sharing_slots(), math.ceil(slots / runtime.lanes))
        groups = [Passes(runtime) for _ in range(math.ceil(slots / width))]
        self._slots = _in_order_of_use(groups, width, runtime.lanes)[:slots]
        self._caches = Caches(runtime, read_json(folder / PREFIX_FILE).get("ids", []))
        self._stop_ids = tokenizer.stop_ids
        self._grammars = Grammars(tokenizer)
        self._drafts = Drafts.load(folder, tokenizer) if (folder / DRAFTS_FILE).exists() else None
        self._events = queue.SimpleQueue[_Sent | _Ended]()
        self._waiting = deque[tuple[int, Request]]()
        self._working: dict[int, Writing | Reading] = {}
        self._lanes = ThreadPoolExecutor(runtime.lanes)
        self._running = set[Passes]()

    def send(self, key: int, request: Request | None) -> None:
        """Add a request, or with None cancel it."""
        self._events.put(_Sent(key, request))

    def step(self) -> dict[int, Step]:
        """Start each pass that can start, and return the steps of the first that ends. With no request, wait."""
        while True:
            if self._events.empty():
                if failures := self._admit():
                    return failures
                self._start_passes()
            event = self._events.get()
            if isinstance(event, _Sent):
                self._take(event)
            elif steps := self._steps_of(event):
                return steps

    def _take(self, sent: _Sent) -> None:
        if sent.request:
            self._waiting.append((sent.key, sent.request))
        else:
            self._waiting = deque(each for each in self._waiting if each[0] != sent.key)
            self._working.pop(sent.key, None)
            self._free_slots()

    def _resting_slots(self) -> list[Slot]:
        """Those whose caches no pass is writing."""
        return [slot for slot in self._slots if slot.passes not in self._running]

    def _admit(self) -> dict[int, Step]:
        """Give waiting requests the first free slots, and return the steps of any that fail to start."""
        failures = {}
        new_tokens = Counter[Passes]()
        for slot in self._resting_slots():
            if slot.key is None and self._waiting and new_tokens[slot.passes] < _MOST_NEW_TOKENS:
                key, request = self._waiting.popleft()
                try:
                    self._check_tokens(request)
                    work = Reading(request.prompt, request.answer) if request.answer else self._writing(request)
                    self._caches.prepare(slot, work, request.prompt)
                except Exception as error:
                    failures[key] = Step(error=error)
                    continue
                self._working[key] = work
                slot.key = key
                new_tokens[slot.passes] += len(work.tokens) - work.kept
        return failures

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

    def _start_passes(self) -> None:
        """Each of them ends as an event."""
        for passes in dict.fromkeys(slot.passes for slot in self._resting_slots() if slot.key is not None):
            try:
                feeds = {slot.number: self._feed(key, slot) for key, slot in self._requests_in(passes).items()}
            except Exception as error:
                self._events.put(_Ended(passes, error))
                continue
            if len(self._working) == 1:
                self._run(passes, feeds, is_alone=True)
            else:
                self._running.add(passes)
                self._lanes.submit(self._run, passes, feeds, is_alone=False)

    def _requests_in(self, passes: Passes) -> dict[int, Slot]:
        """The slots of a group's requests, by their keys. One that was cancelled is left out."""
        slots = {slot.key: slot for slot in self._slots if slot.passes is passes}
        return {key: slots[key] for key in self._working if key in slots}

    def _feed(self, key: int, slot: Slot) -> Feed:
        self._caches.grow(slot, self._working[key])
        return self._working[key].feed(slot.room)

    def _run(self, passes: Passes, feeds: dict[int, Feed], *, is_alone: bool) -> None:
        try:
            self._events.put(_Ended(passes, passes.run(feeds, is_alone=is_alone)))
        except Exception as error:
            self._events.put(_Ended(passes, error))

    def _steps_of(self, ended: _Ended) -> dict[int, Step]:
        self._running.discard(ended.passes)
        steps = {}
        for key, slot in self._requests_in(ended.passes).items():
            steps[key] = self._step_of(key, slot, ended.result)
            if steps[key].is_last:
                del self._working[key]
        self._free_slots()
        return steps

    def _step_of(self, key: int, slot: Slot, result: Logits | Exception) -> Step:
        if isinstance(result, Exception):
            return Step(error=result)
        try:
            return self._working[key].step(result[slot.number])
        except Exception as error:  # such as a schema that proves too hard, which is no fault of the others
            return Step(error=error)

    def _free_slots(self) -> None:
        for slot in self._resting_slots():
            if slot.key is not None and slot.key not in self._working:
                slot.key = None
                self._caches.shrink(slot)


def _in_order_of_use(groups: list[Passes], width: int, lanes: int) -> list[Slot]:
    """Requests spread evenly over a group for each lane, and fill those before they take further groups."""
    return [
        Slot(passes, number)
        for start in range(0, len(groups), lanes)
        for number in range(width)
        for passes in groups[start : start + lanes]
    ]
