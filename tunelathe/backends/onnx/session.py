"""Generation on a built ONNX engine.

Every reply is written alone, from the shared prefix and with drafts, so a scored one is the one that is served.
"""

import json
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime_genai as genai

from tunelathe.backends.onnx.drafts import DRAFTS_FILE, Drafter, Drafts
from tunelathe.backends.onnx.shortcuts import PREFIX_FILE
from tunelathe.data.constraint import Constraint
from tunelathe.errors import InputError
from tunelathe.files import read_json
from tunelathe.hardware import compute_threads
from tunelathe.inference.sampling import Picker, Sampling
from tunelathe.inference.session import BatchSession, NextTokens, OnStep, Reply
from tunelathe.models.tokenizer import ChatTokenizer

TRIMMED_GRAPH, FIRST_READ, LAST_LOGITS = "trimmed.onnx", "first_read", "last_logits"
"""The graph that gives `logits` only from a position on, its input for that, and its output for the runtime's use."""
_SPARE_ROOM = 1024
_LONGROPE_SWITCH = 4096  # past it, Phi-3 computes every position anew


class _Cache:
    """The keys and values of up to `room` tokens. The runtime sets memory aside for them all."""

    def __init__(self, model: Any, room: int) -> None:
        self.room = room
        self._length = 0
        parameters = genai.GeneratorParams(model)
        parameters.set_search_options(batch_size=1, max_length=room, do_sample=False, repetition_penalty=1.0)
        self._generator = genai.Generator(model, parameters)
        self._first_read = np.array([-1])
        """The generator reads it in place in each pass. A graph that has no such input ignores it."""
        self._generator.set_model_input(FIRST_READ, self._first_read)

    def logits(self, kept: int, tokens: list[int], count: int) -> Any:
        """Put tokens after the first `kept`, and return the logits of the last `count`."""
        if kept < self._length:
            self._generator.rewind_to(kept)
        self._length, self._first_read[0] = kept + len(tokens), -count
        self._generator.append_tokens(np.array(tokens, np.int32))
        return (self._generator.get_logits() if count == 1 else self._generator.get_output("logits"))[0, -count:]


class OnnxSession(BatchSession):
    def __init__(self, folder: Path) -> None:
        super().__init__(ChatTokenizer(folder))
        settings = read_json(folder / "genai_config.json")["model"]
        self.context_length = settings["context_length"]
        trimmed = {"filename": TRIMMED_GRAPH, "outputs": {"logits": LAST_LOGITS}}
        self._model = load_runtime(folder, **trimmed if (folder / TRIMMED_GRAPH).exists() else {})
        self._drafts = Drafts.load(folder, self._tokenizer) if (folder / DRAFTS_FILE).exists() else None
        self._prefix: list[int] = read_json(folder / PREFIX_FILE)["ids"] if (folder / PREFIX_FILE).exists() else []
        self._prefixed: _Cache | None = None

    def generate(
        self, prompts: list[list[int]], max_new_tokens: int, constraint: Constraint | None = None
    ) -> list[Reply]:
        return [BatchSession.generate(self, [prompt], max_new_tokens, constraint)[0] for prompt in prompts]

    def next_tokens(self, prompt: list[int], answer: list[int]) -> NextTokens:
        self._check_fits(len(tokens := prompt + answer[:-1]))
        cache, kept = self._from_prefix(prompt)
        if cache is None or len(tokens) > cache.room:
            cache, kept = _Cache(self._model, len(tokens)), 0
        return NextTokens.from_logits(cache.logits(kept, tokens[kept:], len(answer)))

    def encode(self, texts: list[str]) -> list[list[int]]:
        own = genai.Tokenizer(self._model)
        return [own.encode(text).tolist() for text in texts]

    def _decode(self, prompts: list[list[int]], steps: int, on_step: OnStep, sampling: Sampling) -> None:
        """Write up to a stop token, or `steps`. A drafted token is kept only if the model picks it too."""
        (prompt,) = prompts
        self._check_fits(len(prompt))
        tokens = list(prompt)
        end = min(len(prompt) + steps, self.context_length)
        stop_ids = [] if sampling.ignores_stop else self._tokenizer.stop_ids
        pick = Picker(sampling, self._grammars)
        cache, kept = self._from_prefix(tokens)
        may_draft = not (sampling.temperature or sampling.ignores_stop)  # drafts would flatter a timing
        drafter = Drafter(self._drafts, tokens) if self._drafts and may_draft else None
        while len(tokens) < end:
            if cache is None or len(tokens) > cache.room:
                cache, kept = _Cache(self._model, min(self._room_for(len(tokens)), end)), 0
            spare = min(cache.room, end - 1) - len(tokens)
            draft = drafter.draft(spare) if drafter else []
            rows = cache.logits(kept, tokens[kept:] + draft, len(draft) + 1)
            for logits, drafted in zip(rows, [*draft, None], strict=True):
                picked = pick(logits)
                tokens.append(token := picked.id)
                on_step([picked])
                if token in stop_ids:
                    return
                if drafter:
                    drafter.add(token)
                if token != drafted:
                    break
            kept = len(tokens) - 1

    def _from_prefix(self, prompt: list[int]) -> tuple[_Cache | None, int]:
        """A cache that holds the start of the prompt, and how many tokens of it."""
        length = len(self._prefix)
        room = self._room_for(length)
        if not (0 < length < len(prompt) <= room and prompt[:length] == self._prefix):
            return None, 0
        if self._prefixed is None:
            (cache := _Cache(self._model, room)).logits(0, self._prefix, 1)
            self._prefixed = cache
        return self._prefixed, length

    def _room_for(self, length: int) -> int:
        """A reply that outgrows its room starts again in a larger one."""
        room = min(length + max(length, _SPARE_ROOM), self.context_length)
        return min(room, _LONGROPE_SWITCH) if length <= _LONGROPE_SWITCH else room

    def _check_fits(self, length: int) -> None:
        if length >= self.context_length:
            raise InputError(f"A prompt of {length} tokens fills the model's {self.context_length}. Shorten it.")


def load_runtime(folder: Path, **decoder: Any) -> Any:
    """Load an engine's graph. By itself, the runtime would take only half of the processors."""
    config, threads = genai.Config(str(folder)), {"intra_op_num_threads": compute_threads()}
    config.overlay(json.dumps({"model": {"decoder": {"session_options": threads, **decoder}}}))
    return genai.Model(config)
