"""A Hugging Face folder run by torch, behind the same protocol as an engine: the yardstick for all of them."""

import time
from pathlib import Path
from typing import Any

import torch
from transformers import GenerationConfig

from tunelathe.engines.protocol import Reply
from tunelathe.models.load import load_model
from tunelathe.models.tokenizer import ChatTokenizer


class _Clock:
    """A transformers streamer that notes when each step's tokens appear. The first call carries the prompts."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, tokens: torch.Tensor) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        del self.times[0]


class TorchSession:
    def __init__(self, folder: Path, tokenizer: ChatTokenizer) -> None:
        self._model: Any = load_model(folder)
        self._model.generation_config = GenerationConfig()  # a model's own may sample or penalise repeats
        self._tokenizer = tokenizer

    @torch.inference_mode()
    def generate(self, prompts: list[list[int]], max_new_tokens: int, *, ignore_stop: bool = False) -> list[Reply]:
        stop_ids = [] if ignore_stop else self._tokenizer.stop_ids
        pad, width = self._tokenizer.stop_ids[0], max(map(len, prompts))
        room = getattr(self._model.config, "max_position_embeddings", width + max_new_tokens) - width
        sent, clock = time.perf_counter(), _Clock()
        rows = self._model.generate(
            input_ids=self._tensor([[pad] * (width - len(row)) + row for row in prompts]),
            attention_mask=self._tensor([[0] * (width - len(row)) + [1] * len(row) for row in prompts]),
            generation_config=GenerationConfig(
                do_sample=False,
                max_new_tokens=max(1, min(max_new_tokens, room)),
                eos_token_id=stop_ids or None,
                pad_token_id=pad,
            ),
            streamer=clock,
        )
        replies = []
        for row in rows[:, width:].tolist():
            length = next((index for index, token in enumerate(row) if token in stop_ids), len(row))
            replies.append(Reply(sent, row[:length], clock.times[:length], stopped=length < len(row)))
        return replies

    @torch.inference_mode()
    def logits(self, prompt: list[int], answer: list[int]) -> Any:
        output = self._model(input_ids=self._tensor([prompt + answer[:-1]]), use_cache=False)
        return output.logits[0, len(prompt) - 1 :].float().cpu().numpy()

    def encode(self, text: str) -> list[int]:
        return self._tokenizer.encode([text])[0]

    def _tensor(self, rows: list[list[int]]) -> torch.Tensor:
        return torch.tensor(rows, device=self._model.device)
