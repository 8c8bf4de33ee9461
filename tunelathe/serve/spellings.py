"""Spells an outcome as a chat completion or a text completion, whole or in a stream's chunks."""

import itertools
import time
from abc import ABC, abstractmethod
from typing import ClassVar

from tunelathe.serve.bodies import Json, event_line
from tunelathe.serve.outcome import Choice, Outcome
from tunelathe.serve.request_log import Entry


class Spelling(ABC):
    """How one route writes its reply. It remembers what a stream has had."""

    id_prefix: ClassVar[str]

    def __init__(self, entry: Entry, model: str, marks: Json) -> None:
        """`marks` are further keys of the reply."""
        self.model = model
        self._request: Json = entry.known["request"]
        self._marks = marks
        self._entry = entry
        self._created = int(time.time())
        self._sent: dict[int, dict[str, str]] = {}

    @abstractmethod
    def whole(self, outcome: Outcome) -> Json: ...

    @abstractmethod
    def growth(self, index: int, reasoning: str, content: str) -> bytes:
        """The events for a choice that is written this far. There may be none."""

    @abstractmethod
    def ending(self, outcome: Outcome) -> bytes:
        """The rest of the stream, which is all of it if it was held back."""

    def _last_growth(self, index: int, choice: Choice) -> bytes:
        return self.growth(index, choice.message.get("reasoning_content", ""), choice.message["content"] or "")

    def _unsent(self, index: int, reasoning: str, content: str) -> dict[str, str]:
        """What is new in each part. Text beside tool calls ends up without the white space that it began with."""
        known = self._sent.setdefault(index, {"reasoning_content": "", "content": ""})
        delta = {}
        for name, text in zip(known, (reasoning, content), strict=True):
            sent = known[name] if text.startswith(known[name]) else known[name].lstrip()
            if text.startswith(sent) and len(text) > len(sent):
                delta[name] = text[len(sent) :]
                known[name] = text
        return delta


class _ChoiceSpelling(Spelling):
    """What chat and text completions share: a list of choices, in a whole reply and in each chunk."""

    def _document(self, kind: str, choices: list[Json]) -> Json:
        head = {"id": self._entry.id, "created": self._created, "model": self.model, "object": kind}
        return head | {"choices": choices} | self._marks

    def _closed(self, chunks: list[Json], outcome: Outcome, last_keys: Json) -> bytes:
        if self._request.get("stream_options", {}).get("include_usage"):
            chunks = [*chunks, chunks[-1] | {"choices": [], "usage": outcome.usage}]
        return b"".join(map(event_line, [*chunks[:-1], chunks[-1] | last_keys])) + b"data: [DONE]\n\n"


class ChatSpelling(_ChoiceSpelling):
    id_prefix = "chatcmpl"

    def whole(self, outcome: Outcome) -> Json:
        choices = [self._said(at, {"message": choice.message}, choice) for at, choice in enumerate(outcome.choices)]
        return self._document("chat.completion", choices) | {"usage": outcome.usage} | outcome.decision

    def growth(self, index: int, reasoning: str, content: str) -> bytes:
        opening = {} if index in self._sent else {"role": "assistant", "content": ""}
        deltas = [opening, self._unsent(index, reasoning, content)]
        return b"".join(event_line(self._chunk(index, delta)) for delta in deltas if delta)

    def ending(self, outcome: Outcome) -> bytes:
        rest = b""
        chunks = []
        for index, choice in enumerate(outcome.choices):
            rest += self._last_growth(index, choice)
            if calls := choice.message.get("tool_calls"):
                chunks.append(self._chunk(index, {"tool_calls": [call | {"index": n} for n, call in enumerate(calls)]}))
            chunks.append(self._chunk(index, {}, choice))
        return rest + self._closed(chunks, outcome, outcome.decision)

    def _chunk(self, index: int, delta: Json, finished: Choice | None = None) -> Json:
        return self._document("chat.completion.chunk", [self._said(index, {"delta": delta}, finished)])

    def _said(self, index: int, said: Json, finished: Choice | None) -> Json:
        logprobs = None if finished is None or finished.logprobs is None else {"content": finished.logprobs}
        return {"index": index, **said, "logprobs": logprobs, "finish_reason": finished and finished.finish_reason}


class TextSpelling(_ChoiceSpelling):
    id_prefix = "cmpl"

    def whole(self, outcome: Outcome) -> Json:
        choices = [self._said(at, choice.message["content"], choice) for at, choice in enumerate(outcome.choices)]
        return self._document("text_completion", choices) | {"usage": outcome.usage}

    def growth(self, index: int, reasoning: str, content: str) -> bytes:
        text = self._unsent(index, reasoning, content).get("content")
        return event_line(self._chunk(index, text)) if text else b""

    def ending(self, outcome: Outcome) -> bytes:
        rest = b"".join(itertools.starmap(self._last_growth, enumerate(outcome.choices)))
        chunks = [self._chunk(index, "", choice) for index, choice in enumerate(outcome.choices)]
        return rest + self._closed(chunks, outcome, {})

    def _chunk(self, index: int, text: str, finished: Choice | None = None) -> Json:
        return self._document("text_completion", [self._said(index, text, finished)])

    def _said(self, index: int, text: str, finished: Choice | None) -> Json:
        logprobs = None if finished is None or finished.logprobs is None else _as_columns(finished.logprobs)
        return {
            "index": index,
            "text": text,
            "logprobs": logprobs,
            "finish_reason": finished and finished.finish_reason,
        }


def _as_columns(entries: list[Json]) -> Json:
    """Probabilities in /v1/completions' spelling, where the token that was picked is always among the likeliest."""
    tokens = [entry["token"] for entry in entries]
    return {
        "tokens": tokens,
        "token_logprobs": [entry["logprob"] for entry in entries],
        "top_logprobs": [
            {each["token"]: each["logprob"] for each in [*entry["top_logprobs"], entry]} for entry in entries
        ],
        "text_offset": list(itertools.accumulate(map(len, tokens), initial=0))[:-1],
    }
