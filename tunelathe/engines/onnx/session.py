"""Generation on a built ONNX engine. Requests made at once run as one static batch."""

import time
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime_genai as genai

from tunelathe.engines.protocol import Reply
from tunelathe.files import read_json


class OnnxSession:
    def __init__(self, folder: Path) -> None:
        settings = read_json(folder / "genai_config.json")["model"]
        self._stop_ids = set(settings["eos_token_id"])
        self._pad_id = settings["pad_token_id"]
        self._context_length: int = settings["context_length"]
        self._model = genai.Model(str(folder))
        self._tokenizer: Any = None

    def generate(self, prompts: list[list[int]], max_new_tokens: int, *, ignore_stop: bool = False) -> list[Reply]:
        replies = [Reply(sent=time.perf_counter()) for _ in prompts]
        generator = self._start(prompts, max_new_tokens, ignore_stop=ignore_stop)
        while not generator.is_done():
            generator.generate_next_token()
            tokens, now = generator.get_next_tokens().tolist(), time.perf_counter()
            for reply, token in zip(replies, tokens, strict=True):
                reply.stopped = reply.stopped or token in self._stop_ids
                if not reply.stopped:
                    reply.token_ids.append(token)
                    reply.token_times.append(now)
        return replies

    def logits(self, prompt: list[int], answer: list[int]) -> Any:
        generator = self._start([prompt + answer[:-1]], 1)
        return np.array(generator.get_output("logits")[0, len(prompt) - 1 :])

    def encode(self, text: str) -> list[int]:
        self._tokenizer = self._tokenizer or genai.Tokenizer(self._model)
        ids: list[int] = self._tokenizer.encode(text).tolist()
        return ids

    def _start(self, prompts: list[list[int]], new_tokens: int, *, ignore_stop: bool = False) -> Any:
        width = max(map(len, prompts))
        length = min(width + new_tokens, self._context_length)
        parameters = genai.GeneratorParams(self._model)
        parameters.set_search_options(
            batch_size=len(prompts),
            max_length=length,
            min_length=length if ignore_stop else 0,
            do_sample=False,
            repetition_penalty=1.0,
        )
        generator = genai.Generator(self._model, parameters)
        # The runtime expects padding on the right. On the left it runs too, and answers wrongly.
        generator.append_tokens(np.array([row + [self._pad_id] * (width - len(row)) for row in prompts], np.int32))
        return generator
