"""A Hugging Face folder run by torch, behind the same protocol as an engine: the yardstick for all of them."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from transformers import GenerationConfig

from tunelathe.engines.session import BatchSession, NextTokens
from tunelathe.models.load import load_model
from tunelathe.models.tokenizer import ChatTokenizer


class _Steps:
    """A transformers streamer. Its first call carries the prompts."""

    def __init__(self, on_step: Callable[[list[int]], None]) -> None:
        self._on_step = on_step
        self._begun = False

    def put(self, tokens: torch.Tensor) -> None:
        if self._begun:
            self._on_step(tokens.tolist())
        self._begun = True

    def end(self) -> None: ...


@torch.no_grad()
def torch_next_tokens(model: Any, prompt: list[int], answer: list[int]) -> NextTokens:
    output = model(input_ids=torch.tensor([prompt + answer[:-1]], device=model.device), use_cache=False)
    return NextTokens.from_logits(output.logits[0, len(prompt) - 1 :].float().cpu().numpy())


class TorchSession(BatchSession):
    def __init__(self, folder: Path, tokenizer: ChatTokenizer) -> None:
        super().__init__(tokenizer)
        self._model: Any = load_model(folder)
        self._model.generation_config = GenerationConfig()  # a model's own may sample or penalise repeats
        self._context_length = getattr(self._model.config, "max_position_embeddings", 2**31)

    def next_tokens(self, prompt: list[int], answer: list[int]) -> NextTokens:
        return torch_next_tokens(self._model, prompt, answer)

    def encode(self, texts: list[str]) -> list[list[int]]:
        return self._tokenizer.encode(texts)

    @torch.inference_mode()
    def _decode(
        self, prompts: list[list[int]], steps: int, on_step: Callable[[list[int]], None], *, ignore_stop: bool = False
    ) -> None:
        pad, width = self._tokenizer.stop_ids[0], max(map(len, prompts))
        self._model.generate(
            input_ids=self._tensor([[pad] * (width - len(row)) + row for row in prompts]),
            attention_mask=self._tensor([[0] * (width - len(row)) + [1] * len(row) for row in prompts]),
            generation_config=GenerationConfig(
                do_sample=False,
                max_new_tokens=max(1, min(steps, self._context_length - width)),
                eos_token_id=None if ignore_stop else self._tokenizer.stop_ids,
                pad_token_id=pad,
            ),
            streamer=_Steps(on_step),
        )

    def _tensor(self, rows: list[list[int]]) -> torch.Tensor:
        return torch.tensor(rows, device=self._model.device)


def release_gpu_memory() -> None:
    """Call after dropping a model, before a server starts: those size their caches by the memory that is free."""
    import gc

    gc.collect()
    if torch.cuda.is_initialized():
        torch.cuda.empty_cache()
