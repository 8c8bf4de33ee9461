"""Generation through `trtllm-serve`, which rejects unknown fields and gives no probabilities by token id."""

from collections.abc import Callable, Iterator
from typing import Any

from tunelathe.backends.server import ServerSession
from tunelathe.backends.tensorrt_llm import request_options
from tunelathe.data.constraint import Constraint
from tunelathe.errors import InputError
from tunelathe.inference.sampling import GREEDY, Sampling
from tunelathe.inference.session import Ending, NextTokens, OnText, OnToken, Reply
from tunelathe.process import Program
from tunelathe.recipe.engines import TensorRtLlm

_SAMPLING_OPTIONS = "frequency_penalty min_p min_tokens presence_penalty repetition_penalty"


class TensorRtSession(ServerSession):
    timing_fields = {"detokenize": False}
    has_probabilities = False
    sampling_options = frozenset(_SAMPLING_OPTIONS.split())

    def __init__(
        self,
        url: str,
        stop_ids: list[int],
        server: Program,
        engine: TensorRtLlm,
        version: str,
        encode: Callable[[list[str]], Any],
    ) -> None:
        super().__init__(url, stop_ids, server)
        assert engine.max_seq_len is not None
        self.context_length, self.slots = engine.max_seq_len, engine.max_batch_size
        self._runtime = engine.runtime
        self._version = version
        self._encode = encode

    def refusals(self, sampling: Sampling) -> dict[str, str]:
        return request_options.refusals(sampling, self._runtime, self._version)

    def next_tokens(self, prompt: list[int], answer: list[int]) -> NextTokens:
        prompts = (prompt + answer[:length] for length in range(len(answer)))
        return NextTokens([self._tokens(each, 1, ignore_eos=True)[0][0] for each in prompts])

    def encode(self, texts: list[str]) -> list[list[int]]:
        """Tokenize in the server's own environment, since it has no route for this."""
        ids: list[list[int]] = self._encode(texts)
        return ids

    def stream(
        self,
        prompt: list[int],
        max_new_tokens: int,
        on_text: OnText,
        sampling: Sampling = GREEDY,
        on_token: OnToken | None = None,
    ) -> Ending:
        # Special tokens mark a reply's parts.
        fields: dict[str, Any] = {"skip_special_tokens": False, "spaces_between_special_tokens": False}
        if sampling.temperature:
            fields |= {name: getattr(sampling, name) for name in ("temperature", "top_p", "top_k", "seed")}
        fields |= {**sampling.extra} | request_options.format_of(sampling.constraint)
        tokens, ending = 0, None
        for chunk in self._chunks(prompt, max_new_tokens, stop_token_ids=self._stop_ids, **fields):
            tokens = (chunk.get("usage") or {}).get("completion_tokens") or tokens + len(chunk["choices"])
            for choice in chunk["choices"]:
                on_text(choice.get("text") or "", tokens)
                ending = choice.get("finish_reason") or ending
        return Ending(tokens, ending == "stop")

    def _reply(self, prompt: list[int], max_new_tokens: int, constraint: Constraint | None) -> Reply:
        fields = request_options.format_of(constraint)
        tokens, ending = self._tokens(prompt, max_new_tokens, stop_token_ids=self._stop_ids, **fields)
        return self._without_stop(tokens, stopped=ending == "stop")

    def _tokens(self, prompt: list[int], max_tokens: int, **fields: Any) -> tuple[list[int], str | None]:
        tokens: list[int] = []
        ending = None
        for chunk in self._chunks(prompt, max_tokens, detokenize=False, **fields):
            for choice in chunk["choices"]:
                tokens += choice.get("token_ids") or []
                ending = choice.get("finish_reason") or ending
        return tokens, ending

    def _chunks(self, prompt: list[int], max_tokens: int, **fields: Any) -> Iterator[dict[str, Any]]:
        if len(prompt) >= self.context_length:
            raise InputError(f"A prompt of {len(prompt)} tokens fills the engine's max_seq_len. Raise that.")
        return super()._chunks(prompt, min(max_tokens, self.context_length - len(prompt)), **fields)
