"""The fallback's reply to a chat request, put together from its stream or taken whole."""

import json
from typing import Any

from pydantic import BaseModel

from tunelathe.inference.endpoint.message import Completion, texts_of
from tunelathe.inference.endpoint.outcome import AskAgain, of_choice
from tunelathe.serve.bodies import Json
from tunelathe.serve.outcome import Choice, Outcome

_BROKEN_OFF = ("error", "abort")


class _Function(BaseModel):
    name: str | None = None
    arguments: str | Json | None = None


class _Call(BaseModel):
    index: int | None = None
    id: str | None = None
    function: _Function | None = None


class _Usage(BaseModel):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None


class _Choice(BaseModel):
    index: int | None = None
    message: Json | None = None
    delta: Json | None = None
    finish_reason: str | None = None


class _Document(BaseModel):
    model: str | None = None
    choices: list[_Choice] | None = None
    usage: _Usage | None = None


class Relayed:
    """It follows the first choice, which is the one that is logged."""

    def __init__(self, model: str) -> None:
        self.model = model
        self.message: Json = {"role": "assistant", "content": None}
        self.has_ended = False
        self._finish_reason: str | None = None
        self._usage = _Usage()
        self._calls: dict[int | None, Json] = {}
        """The last call that had each index."""

    def add(self, document: Json) -> None:
        """Take a chunk or a whole completion. Raises ValueError for anything else."""
        read = _Document.model_validate(document)
        self.model = read.model or self.model
        self._usage = read.usage or self._usage
        for choice in read.choices or ():
            if not choice.index:
                self._add_delta(choice.delta or choice.message or {})
                self._finish_reason = choice.finish_reason or self._finish_reason
                self.has_ended |= bool(choice.finish_reason) or (choice.delta is None and choice.message is not None)

    def _add_delta(self, delta: Json) -> None:
        content: Any = delta.get("content")
        thought, text = ("", content) if isinstance(content, str | None) else texts_of(content)
        reasoning = delta.get("reasoning_content") or delta.get("reasoning") or thought or None
        for key, more in (("content", text), ("reasoning_content", reasoning), ("refusal", delta.get("refusal"))):
            if isinstance(more, str):
                self.message[key] = (self.message.get(key) or "") + more
        for call in delta.get("tool_calls") or ():
            self._add_call(_Call.model_validate(call))

    def _add_call(self, call: _Call) -> None:
        """Some servers give all calls one index, or none, so another id or a second name begins a call too."""
        function = call.function or _Function()
        known = self._calls.get(call.index)
        if known is None or (call.id != known["id"] if call.id else function.name and known["function"]["arguments"]):
            known = {"id": call.id or "", "type": "function", "function": {"name": "", "arguments": ""}}
            self._calls[call.index] = known
            self.message.setdefault("tool_calls", []).append(known)
        arguments = function.arguments
        known["function"]["name"] = function.name or known["function"]["name"]
        known["function"]["arguments"] += json.dumps(arguments) if isinstance(arguments, dict) else arguments or ""

    @property
    def has_broken_off(self) -> bool:
        return not self.has_ended or self._finish_reason in _BROKEN_OFF

    @property
    def finish_reason(self) -> str:
        """In our own words, of a reply that has ended. One that was withheld or cannot be read is `unusable`."""
        outcome = of_choice({"message": self.message, "finish_reason": self._finish_reason}, {})
        read = outcome.unconfirmed if isinstance(outcome, AskAgain) else outcome
        if isinstance(read, Completion):
            return "length" if read.is_cut else "tool_calls" if read.calls else "stop"
        return "content_filter" if self._finish_reason == "content_filter" else "unusable"

    @property
    def texts(self) -> tuple[str, str]:
        """Its reasoning and its text so far."""
        return self.message.get("reasoning_content", ""), self.message["content"] or ""

    def outcome(self, confidence: float | None) -> Outcome:
        message = self.message | {"content": self.message["content"] or self.message.get("refusal")}
        tokens = self._usage.completion_tokens or 0
        choice = Choice(message, self.finish_reason, tokens, confidence=confidence, deferred=True)
        return Outcome([choice], self._usage.prompt_tokens or 0)

    @property
    def record(self) -> Json:
        usage = self.outcome(None).usage if self._usage.prompt_tokens else None
        return {"reply": self.message, "finish_reason": self.finish_reason, "usage": usage}


def as_chunk(document: Json) -> Json:
    """A chunk as it is, or a whole completion as one chunk, for a server that does not stream."""
    choices = document.get("choices") or []
    if not any(choice.get("message") and "delta" not in choice for choice in choices):
        return document
    return document | {"object": "chat.completion.chunk", "choices": list(map(_as_delta, choices))}


def _as_delta(choice: Json) -> Json:
    delta = dict(choice.get("message") or {})
    if delta.get("tool_calls"):
        delta["tool_calls"] = [call | {"index": number} for number, call in enumerate(delta["tool_calls"])]
    return {key: value for key, value in choice.items() if key != "message"} | {"delta": delta}
