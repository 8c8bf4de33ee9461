"""The fallback's reply to a chat request, put together from its stream or taken whole."""

from typing import Any

from pydantic import BaseModel

from tunelathe.inference.endpoint.message import Completion
from tunelathe.inference.endpoint.outcome import AskAgain, RowFault, of_choice
from tunelathe.serve.bodies import Json
from tunelathe.serve.outcome import Choice, Outcome

_TEXTS = ("content", "reasoning_content", "reasoning", "refusal")


class _Function(BaseModel):
    name: str | None = None
    arguments: str | None = None


class _Call(BaseModel):
    index: int | None = None
    id: str | None = None
    function: _Function = _Function()


class _Usage(BaseModel):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None


class _Choice(BaseModel):
    index: int = 0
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
        self._calls: dict[int, Json] = {}

    def add(self, document: Json) -> None:
        """Take a chunk or a whole completion. Raises ValueError for anything else."""
        read = _Document.model_validate(document)
        self.model = read.model or self.model
        self._usage = read.usage or self._usage
        for choice in read.choices or ():
            if choice.index == 0:
                self._add_delta(choice.delta or choice.message or {})
                self._finish_reason = choice.finish_reason or self._finish_reason
                self.has_ended |= bool(choice.finish_reason) or (choice.delta is None and choice.message is not None)

    def _add_delta(self, delta: Json) -> None:
        for key in _TEXTS:
            text: Any = delta.get(key)
            if isinstance(text, str):
                self.message[key] = str(self.message.get(key) or "") + text
            elif text:  # parts
                self.message[key] = text
        for place, call in enumerate(map(_Call.model_validate, delta.get("tool_calls") or ()), len(self._calls)):
            new = {"id": "", "type": "function", "function": {"name": "", "arguments": ""}}
            known = self._calls.setdefault(place if call.index is None else call.index, new)
            known["id"] = call.id or known["id"]
            known["function"]["name"] = call.function.name or known["function"]["name"]
            known["function"]["arguments"] += call.function.arguments or ""
            self.message["tool_calls"] = list(self._calls.values())

    @property
    def finish_reason(self) -> str | None:
        """In our own words. None for a reply that broke off."""
        read = of_choice({"message": self.message, "finish_reason": self._finish_reason}, {})
        read = (read.unconfirmed if isinstance(read, AskAgain) else read) if self.has_ended else None  # type: ignore[assignment]
        if isinstance(read, Completion):
            return "length" if read.is_cut else "tool_calls" if read.calls else "stop"
        return "unusable" if isinstance(read, RowFault) else None

    @property
    def texts(self) -> tuple[str, str]:
        """Its reasoning and its text so far."""
        reasoning, content = (self.message.get(key) for key in ("reasoning_content", "content"))
        return str(reasoning or ""), content if isinstance(content, str) else ""

    def outcome(self, confidence: float | None) -> Outcome:
        reasoning, content = self.texts
        message = self.message | {"reasoning_content": reasoning, "content": content or self.message.get("refusal")}
        tokens = self._usage.completion_tokens or 0
        choice = Choice(message, self.finish_reason or "length", tokens, confidence=confidence, deferred=True)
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
