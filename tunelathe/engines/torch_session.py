"""A Hugging Face folder run by torch, behind the same protocol as an engine: the yardstick for all of them."""

import functools
from pathlib import Path
from typing import Any

import torch
from transformers import GenerationConfig, LogitsProcessor, LogitsProcessorList, TopKLogitsWarper, TopPLogitsWarper

from tunelathe.engines.session import GREEDY, BatchSession, NextTokens, OnStep, Sampling
from tunelathe.models.load import load_model
from tunelathe.models.tokenizer import ChatTokenizer


class _Steps:
    """A transformers streamer. Its first call carries the prompts."""

    def __init__(self, on_step: OnStep) -> None:
        self._on_step = on_step
        self._begun = False

    def put(self, tokens: torch.Tensor) -> None:
        if self._begun:
            self._on_step(tokens.tolist())
        self._begun = True

    def end(self) -> None: ...


class _Draw(LogitsProcessor):
    """Samples a token and makes it the likeliest. Unlike transformers' sampling, it leaves the global seed alone."""

    def __init__(self, sampling: Sampling) -> None:
        self._temperature, self._random = sampling.temperature, torch.Generator()
        self._random.manual_seed(self._random.seed() if sampling.seed is None else sampling.seed)
        self._limits = LogitsProcessorList(
            [TopKLogitsWarper(sampling.top_k or 2**31), TopPLogitsWarper(sampling.top_p)]
        )

    def __call__(self, input_ids: Any, scores: Any) -> Any:
        chances = self._limits(input_ids, scores.float() / self._temperature).softmax(-1)
        drawn = torch.multinomial(chances.cpu(), 1, generator=self._random)
        return torch.zeros_like(scores).scatter(-1, drawn.to(scores.device), 1)


@torch.no_grad()
def torch_next_tokens(model: Any, prompt: list[int], answer: list[int]) -> NextTokens:
    output = model(input_ids=torch.tensor([prompt + answer[:-1]], device=model.device), use_cache=False)
    return NextTokens.from_logits(output.logits[0, len(prompt) - 1 :].float().cpu().numpy())


class TorchSession(BatchSession):
    def __init__(self, folder: Path, tokenizer: ChatTokenizer) -> None:
        super().__init__(tokenizer)
        self._model: Any = load_model(folder)
        self._model.generation_config = GenerationConfig()  # a model's own may sample or penalise repeats
        self.context_length = getattr(self._model.config.get_text_config(), "max_position_embeddings", 2**31)

    def next_tokens(self, prompt: list[int], answer: list[int]) -> NextTokens:
        return torch_next_tokens(self._model, prompt, answer)

    def encode(self, texts: list[str]) -> list[list[int]]:
        return self._tokenizer.encode(texts)

    @torch.inference_mode()
    def _decode(
        self,
        prompts: list[list[int]],
        steps: int,
        on_step: OnStep,
        sampling: Sampling = GREEDY,
        *,
        ignore_stop: bool = False,
    ) -> None:
        steps = max(1, min(steps, self.context_length - max(map(len, prompts))))
        stop_ids = [] if ignore_stop else self._tokenizer.stop_ids
        pick: Any = LogitsProcessorList([_Draw(sampling)] if sampling.temperature else [])
        if self._generates_as_trained:
            self._generate(prompts, steps, _Steps(on_step), pick, eos_token_id=stop_ids or None)
            return
        rows, going = [list(prompt) for prompt in prompts], set(range(len(prompts)))
        for _ in range(steps):
            for number in going:
                rows[number].append(int(pick(None, self._logits(rows[number])[None]).argmax()))
            on_step([row[-1] for row in rows])
            if not (going := {number for number in going if rows[number][-1] not in stop_ids}):
                return

    @functools.cached_property
    def _generates_as_trained(self) -> bool:
        """Whether padded, cached generation gives the forward pass's numbers. Some models miscount positions in it."""
        prompts = [list(range(20, 23)), list(range(30, 39))]
        try:
            output = self._generate(prompts, 2, None, None, output_logits=True, return_dict_in_generate=True)
        except (IndexError, ValueError, TypeError):
            return False
        expected = self._logits(prompts[0] + output.sequences[0, -2:-1].tolist())
        error = (output.logits[-1][0].float() - expected).norm() / (expected - expected.mean()).norm()
        return bool(error < (1e-2 if self._model.dtype == torch.float32 else 0.25))

    def _generate(
        self, prompts: list[list[int]], steps: int, streamer: _Steps | None, pick: Any, **settings: Any
    ) -> Any:
        pad, width = self._tokenizer.stop_ids[0], max(map(len, prompts))
        return self._model.generate(
            input_ids=self._tensor([[pad] * (width - len(row)) + row for row in prompts]),
            attention_mask=self._tensor([[0] * (width - len(row)) + [1] * len(row) for row in prompts]),
            generation_config=GenerationConfig(do_sample=False, max_new_tokens=steps, pad_token_id=pad, **settings),
            logits_processor=pick,
            streamer=streamer,
        )

    def _logits(self, ids: list[int]) -> Any:
        return self._model(input_ids=self._tensor([ids]), use_cache=False).logits[0, -1].float()

    def _tensor(self, rows: list[list[int]]) -> torch.Tensor:
        return torch.tensor(rows, device=self._model.device)
