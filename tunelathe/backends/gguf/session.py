"""Generation through `llama-server`. Only its own route, not the OpenAI-style one, answers with token ids."""

import functools
import json
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tunelathe.backends.connection import Address, Hangup
from tunelathe.backends.server import ServerSession
from tunelathe.data.constraint import Constraint
from tunelathe.inference.evidence import token_evidence
from tunelathe.inference.sampling import GREEDY, Sampling, Token
from tunelathe.inference.session import Ending, NextTokens, OnText, OnToken, Reply
from tunelathe.process import Program

_LIKELIEST = 512
_LEAST_LOGPROB = -104.0  # below it, float32 has only 0
# The server parses even a plain completion as a chat message, and fails the request if that is not valid UTF-8.
_PARSE_NOTHING = '{"parsers": [{"type": "epsilon"}], "rules": {}, "root": 0}'
# The samplers that can pass over the likeliest token, turned off. A config.ini may have set other defaults.
_NEUTRAL_SAMPLERS = {
    "repeat_penalty": 1,
    "presence_penalty": 0,
    "frequency_penalty": 0,
    "dry_multiplier": 0,
    "xtc_probability": 0,
    "typical_p": 1,
    "mirostat": 0,
}
_SAMPLING_OPTIONS = """
    adaptive_decay adaptive_target cache_prompt dry_allowed_length dry_base dry_multiplier dry_penalty_last_n
    dry_sequence_breakers dynatemp_exponent dynatemp_range frequency_penalty ignore_eos
    logit_bias lora min_keep min_p mirostat mirostat_eta mirostat_tau n_cache_reuse n_discard n_indent n_keep
    presence_penalty repeat_last_n repeat_penalty samplers t_max_predict_ms top_n_sigma typical_p
    xtc_probability xtc_threshold
"""


class LlamaSession(ServerSession):
    fields = {"chat_parser": _PARSE_NOTHING} | _NEUTRAL_SAMPLERS
    timing_fields = {"cache_prompt": False}
    sampling_options = frozenset(_SAMPLING_OPTIONS.split())

    def __init__(
        self, address: Address, stop_ids: list[int], program: Program, key: str, *, shares_context: bool
    ) -> None:
        super().__init__(address, stop_ids, program, key)
        settings = self._call("/props")
        self.slots = settings["total_slots"]
        self.context_length = settings["default_generation_settings"]["n_ctx"]
        self.shared_tokens = self.context_length if shares_context else None
        self._control_text = functools.cache(lambda token: self.decode([token]))
        """The text of a control token, which the server leaves out and which may mark a part of the reply."""

    def next_tokens(self, prompt: list[int], answer: list[int]) -> NextTokens:
        """Predict with a request for each token. The server keeps the prompt, so each computes only one more."""
        rows = [self._likeliest(prompt + answer[:length]) for length in range(len(answer))]
        table = np.full((len(rows), 1 + max(max(row) for row in rows)), np.nan)
        for place, row in enumerate(rows):
            table[place, list(row)] = list(row.values())
        return NextTokens(np.nanargmax(table, -1).tolist(), table)

    def stream(
        self,
        prompt: list[int],
        max_new_tokens: int,
        on_text: OnText,
        sampling: Sampling = GREEDY,
        on_token: OnToken | None = None,
    ) -> Ending:
        request = self._request(prompt, max_new_tokens, stream=True, **_sampling_fields(sampling))
        stopped_at = None
        held = ""  # a control token's text, until it is known that the server does not take it for the end
        for event in self._events("/completion", request):
            if event["stop"]:
                continue  # to the stream's end, which follows
            if stopped_at and not sampling.extra.get("ignore_eos"):  # at a stop token that the file has no room for
                return Ending(stopped_at, stopped=True)
            if on_token:
                for token in _tokens_in(event, sampling.top_logprobs):
                    on_token(token)
            if set(event["tokens"]) & set(self._stop_ids):
                stopped_at = event["tokens_predicted"]
                if held:
                    on_text(held, stopped_at)
                held = ""
            else:
                on_text(held + event["content"], event["tokens_predicted"])
                held = "" if event["content"] else "".join(map(self._control_text, event["tokens"]))
        stopped = event["stop_type"] == "eos"
        if held and not stopped:
            on_text(held, event["tokens_predicted"])
        return Ending(event["tokens_predicted"], stopped)

    def encode(self, texts: list[str]) -> list[list[int]]:
        options = {"add_special": False, "parse_special": True}
        return [self._call("/tokenize", {"content": text} | options)["tokens"] for text in texts]

    def start_ids(self) -> list[int]:
        """The BOS that the server puts before text that no template wraps, if it does."""
        return list(self._call("/tokenize", {"content": "", "add_special": True})["tokens"][:1])

    def decode(self, ids: Sequence[int]) -> str:
        with Hangup():  # a request's own would keep a connection open for each token that it looks up
            return str(self._call("/detokenize", {"tokens": list(ids)})["content"])

    def _reply(self, prompt: list[int], max_new_tokens: int, constraint: Constraint | None) -> Reply:
        # Streamed, it leaves out tokens that end inside a character.
        answer = self._complete(prompt, max_new_tokens, **_sampling_fields(Sampling(constraint=constraint)))
        stopped = answer["stop_type"] == "eos"
        reply = self._without_stop(answer["tokens"][:-1] if stopped else answer["tokens"], stopped=stopped)
        told = _tokens_in(answer, 0)
        end = next((at + 1 for at, token in enumerate(told) if token.id in self._stop_ids), None)
        reply.evidence = token_evidence([token.logprob for token in told[:end]])
        return reply

    def _likeliest(self, prompt: list[int]) -> dict[int, float]:
        # The server gives no probabilities with a token that ends inside a character. So it is made to pick a stop
        # token, which changes nothing in them: they are taken before any bias.
        answer = self._complete(prompt, 1, n_probs=_LIKELIEST, logit_bias=[[self._stop_ids[0], 1e6]])
        entries = answer["completion_probabilities"][0]["top_logprobs"]
        return {entry["id"]: max(entry["logprob"], _LEAST_LOGPROB) for entry in entries}

    def _complete(self, prompt: list[int], max_new_tokens: int, **fields: Any) -> Any:
        return self._call("/completion", self._request(prompt, max_new_tokens, **fields))

    def _request(self, prompt: list[int], max_new_tokens: int, **fields: Any) -> dict[str, Any]:
        body = {"prompt": prompt, "n_predict": max_new_tokens, "temperature": 0, "return_tokens": True}
        return body | self.fields | fields


def _sampling_fields(sampling: Sampling) -> dict[str, Any]:
    fields = {"n_probs": max(1, sampling.top_logprobs), **sampling.extra}
    if sampling.temperature:  # the server's own defaults would narrow the choice further than was asked
        asked = {"temperature": sampling.temperature, "top_k": sampling.top_k, "top_p": sampling.top_p, "min_p": 0}
        fields = asked | {"seed": -1 if sampling.seed is None else sampling.seed} | fields
    if constraint := sampling.constraint:
        schema = constraint.json_schema
        fields |= {"json_schema": json.loads(schema)} if schema else {"grammar": constraint.grammar}
    return fields


def _tokens_in(answer: Mapping[str, Any], likeliest: int) -> list[Token]:
    """Those whose probabilities the server tells, which it does not of one that ends inside a character."""

    def told(entry: Mapping[str, Any]) -> tuple[int, float]:
        return entry["id"], max(entry["logprob"], _LEAST_LOGPROB)

    entries = answer.get("completion_probabilities") or ()
    return [Token(*told(entry), tuple(map(told, entry["top_logprobs"][:likeliest]))) for entry in entries]
