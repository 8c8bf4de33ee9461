"""Generation on a built ONNX engine. Requests made at once run as one static batch."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime_genai as genai

from tunelathe.engines.session import BatchSession, NextTokens, Reply
from tunelathe.errors import InputError
from tunelathe.files import read_json
from tunelathe.models.tokenizer import ChatTokenizer


class OnnxSession(BatchSession):
    def __init__(self, folder: Path) -> None:
        super().__init__(ChatTokenizer(folder))
        settings = read_json(folder / "genai_config.json")["model"]
        self._pad_id = settings["pad_token_id"]
        self._context_length: int = settings["context_length"]
        self._is_recurrent = settings["type"].startswith("qwen3_5")
        self._model = genai.Model(str(folder))

    def generate(self, prompts: list[list[int]], max_new_tokens: int) -> list[Reply]:
        if self._is_recurrent and len(prompts) > 1:  # padding would pass into its state
            return [self.generate([prompt], max_new_tokens)[0] for prompt in prompts]
        return super().generate(prompts, max_new_tokens)

    def next_tokens(self, prompt: list[int], answer: list[int]) -> NextTokens:
        generator = self._start([prompt + answer[:-1]], 1)
        return NextTokens.from_logits(np.array(generator.get_output("logits")[0, len(prompt) - 1 :]))

    def encode(self, texts: list[str]) -> list[list[int]]:
        own = genai.Tokenizer(self._model)
        return [own.encode(text).tolist() for text in texts]

    def _decode(
        self, prompts: list[list[int]], steps: int, on_step: Callable[[list[int]], None], *, ignore_stop: bool = False
    ) -> None:
        generator = self._start(prompts, steps, ignore_stop=ignore_stop)
        while not generator.is_done():
            generator.generate_next_token()
            on_step(generator.get_next_tokens().tolist())

    def _start(self, prompts: list[list[int]], new_tokens: int, *, ignore_stop: bool = False) -> Any:
        width = max(map(len, prompts))
        if width >= self._context_length:
            raise InputError(f"A prompt of {width} tokens fills the model's {self._context_length}. Shorten it.")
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
