"""Generation on a built ONNX engine, for any number of threads at once."""

import contextlib
import itertools
import threading
import time
from collections import deque
from collections.abc import Generator
from dataclasses import replace
from pathlib import Path
from typing import Protocol

from tunelathe.backends.onnx.messages import Request, Step
from tunelathe.backends.onnx.names import GENAI_CONFIG
from tunelathe.data.constraint import Constraint
from tunelathe.errors import InputError
from tunelathe.files import read_json
from tunelathe.inference.sampling import Sampling, Token
from tunelathe.inference.session import TIMED, BatchSession, NextTokens, OnStep, Reply, Timing
from tunelathe.models.tokenizer import ChatTokenizer

_ROUNDS_AT_ONCE = 8
"""A call of `generate` keeps the slots full but for its last round."""
_TOKENS_A_SLOT = 1024
"""It bounds the caches' memory: longer conversations are written fewer at a time."""

_Inbox = deque[tuple[int, Step]]


class Stepper(Protocol):
    """A Batcher, in this process or another."""

    def send(self, key: int, request: Request | None) -> None: ...

    def step(self) -> dict[int, Step]: ...


class OnnxSession(BatchSession):
    """Its callers take turns to advance the batcher, and hand each other what a pass has written."""

    batching = "continuous"

    def __init__(self, folder: Path, slots: int = 1) -> None:
        super().__init__(ChatTokenizer(folder))
        self.slots = slots
        self.context_length = read_json(folder / GENAI_CONFIG)["model"]["context_length"]
        self._cached_tokens = max(self.context_length, slots * _TOKENS_A_SLOT)
        self.shared_tokens = self._cached_tokens
        self._folder = folder
        self._keys = itertools.count()
        self._inboxes: dict[int, _Inbox] = {}
        self._turn = threading.Condition()
        self._is_stepping = False
        self._stepper = self._open()

    def _open(self) -> Stepper:
        from tunelathe.backends.onnx.batcher import Batcher

        return Batcher(self._folder, self._tokenizer, self.slots)

    def batch_size(self, tokens: int) -> int:
        fitting = max(1, self._cached_tokens // tokens)
        return self.slots * _ROUNDS_AT_ONCE if fitting >= self.slots else fitting

    def generate(
        self, prompts: list[list[int]], max_new_tokens: int, constraint: Constraint | None = None
    ) -> list[Reply]:
        sampling = Sampling(constraint=constraint)
        written: list[list[Token]] = [[] for _ in prompts]
        for index, step in self._steps([Request(prompt, max_new_tokens, sampling) for prompt in prompts]):
            written[index] += step.tokens
        return list(map(self._reply_of, written))

    def timed(self, prompts: list[list[int]], output_tokens: int) -> list[Timing]:
        sent = time.perf_counter()
        times: list[list[float]] = [[] for _ in prompts]
        for index, _ in self._steps([Request(prompt, output_tokens, TIMED) for prompt in prompts]):
            times[index].append(time.perf_counter())
        return [Timing(sent, each[0], each[-1], len(each)) for each in times]

    def next_tokens(self, prompt: list[int], answer: list[int]) -> NextTokens:
        self._check_fits(len(prompt) + len(answer) - 1)
        ((_, step),) = self._steps([Request(prompt, len(answer), answer=answer)])
        return NextTokens.from_logits(step.logits)

    def encode(self, texts: list[str]) -> list[list[int]]:
        import onnxruntime_genai as genai

        own = genai.Tokenizer(str(self._folder))
        return [own.encode(text).tolist() for text in texts]

    def _decode(self, prompts: list[list[int]], steps: int, on_step: OnStep, sampling: Sampling) -> None:
        (prompt,) = prompts
        with contextlib.closing(self._steps([Request(prompt, steps, sampling)])) as arriving:
            for _, step in arriving:
                for token in step.tokens:
                    on_step([token])

    def _steps(self, requests: list[Request]) -> Generator[tuple[int, Step]]:
        """Each step of the requests, with its request's index. Those left when it is closed are cancelled."""
        requests = list(map(self._fitted, requests))
        inbox = _Inbox()
        unfinished: dict[int, int] = {}
        try:
            for index, request in enumerate(requests):
                key = next(self._keys)
                unfinished[key] = index
                self._inboxes[key] = inbox
                self._stepper.send(key, request)
            while unfinished:
                key, step = self._next_in(inbox)
                if step.error:
                    raise step.error
                index = unfinished[key]
                if step.is_last:
                    del unfinished[key], self._inboxes[key]
                yield index, step
        finally:
            for key in unfinished:
                self._inboxes.pop(key, None)
                self._stepper.send(key, None)

    def _next_in(self, inbox: _Inbox) -> tuple[int, Step]:
        while True:
            with self._turn:
                self._turn.wait_for(lambda: inbox or not self._is_stepping)
                if inbox:
                    return inbox.popleft()
                self._is_stepping = True
            steps: dict[int, Step] = {}
            try:
                steps = self._stepper.step()
            finally:
                self._hand_out(steps)

    def _hand_out(self, steps: dict[int, Step]) -> None:
        with self._turn:
            for key, step in steps.items():
                self._inboxes.get(key, _Inbox()).append((key, step))  # a cancelled request has none
            self._is_stepping = False
            self._turn.notify_all()

    def _fitted(self, request: Request) -> Request:
        self._check_fits(len(request.prompt))
        return replace(request, steps=min(request.steps, self.context_length - len(request.prompt)))

    def _check_fits(self, length: int) -> None:
        if length >= self.context_length:
            raise InputError(f"A prompt of {length} tokens fills the model's {self.context_length}. Shorten it.")
