"""Generation on a built ONNX engine. Requests made at once run as one static batch."""

from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime_genai as genai

from tunelathe.engines.session import GREEDY, BatchSession, NextTokens, OnStep, Reply, Sampling
from tunelathe.errors import InputError
from tunelathe.files import read_json
from tunelathe.models.tokenizer import ChatTokenizer

_FIRST_ROOM = 512


class OnnxSession(BatchSession):
    def __init__(self, folder: Path) -> None:
        super().__init__(ChatTokenizer(folder))
        settings = read_json(folder / "genai_config.json")["model"]
        self._pad_id = settings["pad_token_id"]
        self.context_length = settings["context_length"]
        self._vocabulary: int = settings["vocab_size"]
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
        self,
        prompts: list[list[int]],
        steps: int,
        on_step: OnStep,
        sampling: Sampling = GREEDY,
        *,
        ignore_stop: bool = False,
    ) -> None:
        # The runtime sets memory aside for all that it may write, so a lone reply starts again whenever it needs more.
        room = min(steps, _FIRST_ROOM) if len(prompts) == 1 and not ignore_stop else steps
        generator, written = self._start(prompts, room, sampling, ignore_stop=ignore_stop), list[int]()
        while not generator.is_done():
            generator.generate_next_token()
            on_step(tokens := generator.get_next_tokens().tolist())
            written.append(tokens[0])
            is_open = tokens[0] not in self._tokenizer.stop_ids and len(prompts[0]) + room < self.context_length
            if len(written) == room < steps and is_open:
                room = min(steps, 4 * room)
                generator = self._start([prompts[0] + written], room - len(written), sampling)

    def _start(
        self, prompts: list[list[int]], new_tokens: int, sampling: Sampling = GREEDY, *, ignore_stop: bool = False
    ) -> Any:
        width = max(map(len, prompts))
        if width >= self.context_length:
            raise InputError(f"A prompt of {width} tokens fills the model's {self.context_length}. Shorten it.")
        length = min(width + new_tokens, self.context_length)
        parameters = genai.GeneratorParams(self._model)
        parameters.set_search_options(
            batch_size=len(prompts),
            max_length=length,
            min_length=length if ignore_stop else 0,
            do_sample=False,
            repetition_penalty=1.0,
        )
        if sampling.temperature:
            parameters.set_search_options(
                do_sample=True,
                temperature=sampling.temperature,
                top_k=min(sampling.top_k or self._vocabulary, self._vocabulary),
                top_p=sampling.top_p,
                random_seed=-1 if sampling.seed is None else (sampling.seed + width) % 2**31,
            )
        generator = genai.Generator(self._model, parameters)
        # The runtime expects padding on the right. On the left it runs too, and answers wrongly.
        generator.append_tokens(np.array([row + [self._pad_id] * (width - len(row)) for row in prompts], np.int32))
        return generator
