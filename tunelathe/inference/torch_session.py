"""A Hugging Face folder run by torch, behind the same protocol as an engine: the yardstick for all of them."""

import functools
import inspect
from pathlib import Path
from typing import Any

import torch
from transformers import (
    DynamicCache,
    DynamicLayer,
    GenerationConfig,
    LogitsProcessor,
    LogitsProcessorList,
)

from tunelathe.inference.sampling import Picker, Sampling, Token
from tunelathe.inference.session import BATCH_SIZE, BatchSession, NextTokens, OnStep
from tunelathe.models.load import load_model
from tunelathe.models.products import use_for_inference
from tunelathe.models.tokenizer import ChatTokenizer, common_prefix

_LEAST_SHARED = 8  # fewer tokens are not worth a pass of their own
_MOST_ROWS, _BATCH_TOKENS = 32, 4096
_PROBES = [list(range(20, 24)), [20, 21, *range(30, 38)]]


class _Pick(LogitsProcessor):
    """Picks each row's token, tells of it, and makes it the likeliest. A row that has ended repeats its stop token."""

    def __init__(self, pickers: list[Picker], stop_ids: list[int], on_step: OnStep) -> None:
        self._pickers = pickers
        self._stop_ids = stop_ids
        self._on_step = on_step
        self.ended: dict[int, Token] = {}

    def __call__(self, input_ids: Any, scores: Any) -> Any:
        rows = enumerate(zip(self._pickers, scores.float().cpu().numpy(), strict=True))
        tokens = [self.ended.get(number) or pick(logits) for number, (pick, logits) in rows]
        self.ended = {number: token for number, token in enumerate(tokens) if token.id in self._stop_ids}
        self._on_step(tokens)
        picked = torch.tensor([[token.id] for token in tokens], device=scores.device)
        return torch.zeros_like(scores).scatter(-1, picked, 1)


@torch.no_grad()
def torch_next_tokens(model: Any, prompt: list[int], answer: list[int]) -> NextTokens:
    output = model(input_ids=torch.tensor([prompt + answer[:-1]], device=model.device), use_cache=False)
    return NextTokens.from_logits(output.logits[0, len(prompt) - 1 :].float().cpu().numpy())


def _repeated(cache: Any, length: int, rows: int) -> Any:
    """A copy of a cache's first tokens for each row of a batch."""
    repeated = DynamicCache()
    for number, layer in enumerate(cache.layers):
        keys, values = (each[:, :, :length].repeat(rows, 1, 1, 1) for each in (layer.keys, layer.values))
        repeated.update(keys, values, number)
    return repeated


class TorchSession(BatchSession):
    def __init__(self, folder: Path, tokenizer: ChatTokenizer) -> None:
        super().__init__(tokenizer)
        self._model: Any = load_model(folder)
        use_for_inference(self._model)
        self._model.generation_config = GenerationConfig()  # a model's own may sample or penalise repeats
        self.context_length = getattr(self._model.config.get_text_config(), "max_position_embeddings", 2**31)
        self._previous: list[int] = []
        self._prefix: tuple[list[int], Any] = [], None
        """Tokens that prompts have shared, and their keys and values."""

    def batch_size(self, tokens: int) -> int:
        """Each step reads all the weights however few its rows are, so short rows go in larger batches."""
        return max(BATCH_SIZE, min(_MOST_ROWS, _BATCH_TOKENS // tokens))

    @torch.inference_mode()
    def next_tokens(self, prompt: list[int], answer: list[int]) -> NextTokens:
        if not (self._generates_as_trained and (cache := self._shared_cache([prompt]))):
            return torch_next_tokens(self._model, prompt, answer)
        rest = (prompt + answer[:-1])[cache.get_seq_length() :]
        logits = self._model(input_ids=self._tensor([rest]), past_key_values=cache).logits
        return NextTokens.from_logits(logits[0, -len(answer) :].float().cpu().numpy())

    def encode(self, texts: list[str]) -> list[list[int]]:
        return self._tokenizer.encode(texts)

    @torch.inference_mode()
    def _decode(self, prompts: list[list[int]], steps: int, on_step: OnStep, sampling: Sampling) -> None:
        steps = max(1, min(steps, self.context_length - max(map(len, prompts))))
        stop_ids = [] if sampling.ignores_stop else self._tokenizer.stop_ids
        pick = _Pick([Picker(sampling, self._grammars) for _ in prompts], stop_ids, on_step)
        if self._generates_as_trained:
            cache = None if sampling.ignores_stop else self._shared_cache(prompts)
            self._generate(prompts, steps, LogitsProcessorList([pick]), cache, eos_token_id=stop_ids or None)
            return
        rows = [list(prompt) for prompt in prompts]
        for _ in range(steps):
            picked = pick(None, torch.stack([self._logits(row) for row in rows])).argmax(-1).tolist()
            if len(pick.ended) == len(rows):
                return
            rows = [[*row, token] for row, token in zip(rows, picked, strict=True)]

    def _shared_cache(self, prompts: list[list[int]]) -> Any:
        """The keys and values of the tokens that these prompts share with each other, or a lone one with the last."""
        others, self._previous = [self._previous] if len(prompts) == 1 else [], prompts[0]
        shared = common_prefix([prompt[:-1] for prompt in prompts] + others)
        known = common_prefix([self._prefix[0], *(prompt[:-1] for prompt in prompts)])
        if len(shared) - len(known) >= _LEAST_SHARED and self._continues_as_trained:
            self._prefix, known = (shared, self._cache_of(shared)), shared
        return _repeated(self._prefix[1], len(known), len(prompts)) if known else None

    def _cache_of(self, ids: list[int]) -> Any:
        return self._model(input_ids=self._tensor([ids]), use_cache=True, **self._last_logits_only).past_key_values

    @functools.cached_property
    def _last_logits_only(self) -> dict[str, int]:
        return {"logits_to_keep": 1} if "logits_to_keep" in inspect.signature(self._model.forward).parameters else {}

    @functools.cached_property
    def _generates_as_trained(self) -> bool:
        """Whether padded, cached generation gives the forward pass's numbers. Some models miscount positions in it."""
        return self._agrees(None)

    @functools.cached_property
    def _continues_as_trained(self) -> bool:
        """Whether it does from a prefix's cache too. Windows and recurrent states would count the padding after it."""
        try:
            cache = self._cache_of(_PROBES[0][:2])
            is_plain = type(cache) is DynamicCache and all(type(layer) is DynamicLayer for layer in cache.layers)
        except (AttributeError, ValueError, TypeError):
            return False
        return is_plain and self._agrees(_repeated(cache, 2, len(_PROBES)))

    def _agrees(self, cache: Any) -> bool:
        try:
            output = self._generate(_PROBES, 2, None, cache, output_logits=True, return_dict_in_generate=True)
        except (IndexError, ValueError, TypeError):
            return False
        expected = self._logits(_PROBES[0] + output.sequences[0, -2:-1].tolist())
        error = (output.logits[-1][0].float() - expected).norm() / (expected - expected.mean()).norm()
        return bool(error < (1e-2 if self._model.dtype == torch.float32 else 0.25))

    def _generate(self, prompts: list[list[int]], steps: int, pick: Any, cache: Any, **settings: Any) -> Any:
        """Padding goes between the tokens that `cache` holds and the rest of each prompt."""
        pad, width, held = self._tokenizer.stop_ids[0], max(map(len, prompts)), cache.get_seq_length() if cache else 0
        return self._model.generate(
            input_ids=self._tensor([row[:held] + [pad] * (width - len(row)) + row[held:] for row in prompts]),
            attention_mask=self._tensor(
                [[1] * held + [0] * (width - len(row)) + [1] * (len(row) - held) for row in prompts]
            ),
            generation_config=GenerationConfig(do_sample=False, max_new_tokens=steps, pad_token_id=pad, **settings),
            logits_processor=pick,
            **({"past_key_values": cache} if cache else {}),
        )

    def _logits(self, ids: list[int]) -> Any:
        return self._model(input_ids=self._tensor([ids]), use_cache=False).logits[0, -1].float()

    def _tensor(self, rows: list[list[int]]) -> torch.Tensor:
        return torch.tensor(rows, device=self._model.device)
