"""Generation through `llama-server`. Only its own route, not the OpenAI-style one, answers with token ids."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from tunelathe.engines.server import ServerSession
from tunelathe.engines.session import NextTokens, Reply
from tunelathe.files import read_json
from tunelathe.models.folder import GENERATION_CONFIG
from tunelathe.models.template import ChatTemplate

_LIKELIEST = 512
# The server parses even a plain completion as a chat message, and fails the request if that is not valid UTF-8.
_PARSE_NOTHING = '{"parsers": [{"type": "epsilon"}], "rules": {}, "root": 0}'


class LlamaSession(ServerSession):
    fields = {"chat_parser": _PARSE_NOTHING}
    timing_fields = {"cache_prompt": False}

    def next_tokens(self, prompt: list[int], answer: list[int]) -> NextTokens:
        """Predict with a request for each token. The server keeps the prompt, so each computes only one more."""
        rows = [self._likeliest(prompt + answer[:length]) for length in range(len(answer))]
        table = np.full((len(rows), 1 + max(max(row) for row in rows)), np.nan)
        for place, row in enumerate(rows):
            table[place, list(row)] = list(row.values())
        return NextTokens(np.nanargmax(table, -1).tolist(), table)

    def stream(self, prompt: list[int], max_new_tokens: int, on_text: Callable[[str], None]) -> None:
        for event in self._events("/completion", self._request(prompt, max_new_tokens, stream=True)):
            if event["content"] and not set(event["tokens"]) & set(self._stop_ids):
                on_text(event["content"])

    def encode(self, texts: list[str]) -> list[list[int]]:
        options = {"add_special": False, "parse_special": True}
        return [self._post("/tokenize", {"content": text} | options)["tokens"] for text in texts]

    def decode(self, ids: Sequence[int]) -> str:
        return str(self._post("/detokenize", {"tokens": list(ids)})["content"])

    def _reply(self, prompt: list[int], max_new_tokens: int) -> Reply:
        answer = self._complete(prompt, max_new_tokens)  # streamed, it leaves out tokens that end inside a character
        stopped = answer["stop_type"] == "eos"
        return self._without_stop(answer["tokens"][:-1] if stopped else answer["tokens"], stopped=stopped)

    def _likeliest(self, prompt: list[int]) -> dict[int, float]:
        # The server gives no probabilities with a token that ends inside a character. So it is made to pick a stop
        # token, which changes nothing in them: they are taken before any bias.
        answer = self._complete(prompt, 1, n_probs=_LIKELIEST, logit_bias=[[self._stop_ids[0], 1e6]])
        entries = answer["completion_probabilities"][0]["top_logprobs"]
        return {entry["id"]: max(entry["logprob"], -104.0) for entry in entries}  # below that, float32 has only 0

    def _complete(self, prompt: list[int], max_new_tokens: int, **fields: Any) -> Any:
        return self._post("/completion", self._request(prompt, max_new_tokens, **fields))

    def _request(self, prompt: list[int], max_new_tokens: int, **fields: Any) -> dict[str, Any]:
        body = {"prompt": prompt, "n_predict": max_new_tokens, "temperature": 0, "return_tokens": True}
        return body | self.fields | fields


class ServerTokenizer:
    """Tokenizes through the server, for an imported file whose only tokenizer is the one inside it."""

    def __init__(self, session: LlamaSession, folder: Path) -> None:
        settings = read_json(folder / "tokenizer_config.json")
        self.template = ChatTemplate(settings.pop("chat_template"), settings)
        self.response_template: dict[str, Any] | None = None
        self.stops = [session.decode([number]) for number in read_json(folder / GENERATION_CONFIG)["eos_token_id"]]
        self._session = session

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        return self._session.encode(list(texts))

    def decode(self, ids: Sequence[int]) -> str:
        return self._session.decode(ids)
