"""Chat messages as OpenAI's API carries them: the turns that are sent, and the reply in each of its spellings."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tunelathe.data.call_syntax import Call
from tunelathe.data.values import is_too_deep
from tunelathe.models.template import REASONING_KEYS

_TEXT_PARTS = ("text", "output_text")
_REASONING_PARTS = ("thinking", "reasoning", "reasoning_text", "redacted_thinking")
_TAG = r"(?:\w+:)?(?:think|thinking|thought|reasoning)"
_OPENING = re.compile(rf"<{_TAG}>|\[THINK\]|<\|channel\|>analysis(?:<\|message\|>)?")
_FINAL_CHANNEL = r"(?:<\|end\|>\s*)?(?:<\|start\|>assistant)?<\|channel\|>final.{0,40}?<\|message\|>"
_CLOSING = rf"</{_TAG}>|\[/THINK\]|{_FINAL_CHANNEL}"
# A tag that is quoted, or that a sentence leads up to or goes on from, is only spoken of.
_USED_CLOSING = re.compile(
    rf"(?!(?<=[`'\"*])(?:{_CLOSING})[`'\"*])(?!(?<=[\w,:] )(?:{_CLOSING})(?! *\n))(?:{_CLOSING})(?![.,;)](?!\d))"
)
_MOST_BLOCKS = 4


class UnusableMessage(Exception):
    """A reply that can be neither scored nor learned. The message says what the endpoint did."""


@dataclass
class Completion:
    """A reply that the model ended, or that reached the request's limit."""

    content: str
    reasoning: str
    calls: list[Call]
    is_cut: bool
    has_reasoned: bool
    model: str = ""
    """What the server says that the model is."""

    @property
    def is_empty(self) -> bool:
        return not (self.content.strip() or self.calls)

    def as_stored(self) -> dict[str, Any]:
        """The API's `choice`, with the model that gave it."""
        message: dict[str, Any] = {"content": self.content}
        if self.reasoning:
            message["reasoning_content"] = self.reasoning
        if self.calls:
            message["tool_calls"] = [{"function": call} for call in self.calls]
        return {"message": message, "finish_reason": "length" if self.is_cut else "stop", "model": self.model}


def read_message(message: dict[str, Any], *, is_cut: bool) -> Completion:
    """Part a reply's text, reasoning and calls."""
    content = message.get("content")
    refusal = message.get("refusal") or _text_of(content, ("refusal",))
    if refusal:
        raise UnusableMessage(f"refused: {refusal!r:.300}.")
    text = content if isinstance(content, str) else _text_of(content, _TEXT_PARTS)
    thought, answer = "", text
    for _ in range(_MOST_BLOCKS):
        block, answer = _apart_from_reasoning(answer)
        thought += block
    thoughts = [*(message.get(key) for key in REASONING_KEYS), _text_of(content, _REASONING_PARTS), thought]
    reasoning = next((each.strip() for each in thoughts if each and isinstance(each, str)), "")
    calls = [] if is_cut else _calls_of(message)
    try:
        json.dumps([answer, reasoning, calls], ensure_ascii=False, allow_nan=False).encode()
    except ValueError:
        raise UnusableMessage("gave a reply that holds half a character, or a NaN.") from None
    return Completion(answer, reasoning, calls, is_cut, has_reasoned=bool(reasoning) or answer != text)


def _apart_from_reasoning(text: str) -> tuple[str, str]:
    """The reasoning at a text's start, and the rest. A server's template may have written the opening tag itself."""
    opening = _OPENING.match(text, len(text) - len(text.lstrip()))
    closing = _USED_CLOSING.search(text)
    if opening:
        closing = closing or re.search(_CLOSING, text)
        if closing is None:
            return text[opening.end() :], ""
    elif closing is None or _is_inside_answer(text[: closing.start()]):
        return "", text
    thought = _OPENING.sub("", text[: closing.start()], count=1)
    return thought, text[closing.end() :].lstrip("\n").removesuffix("<|return|>").removesuffix("<|end|>")


def _is_inside_answer(before: str) -> bool:
    """Whether a closing tag ends an element that the answer itself opened, or stands in its code."""
    return bool(_OPENING.search(before) or before.count("```") % 2)


def texts_of(parts: Any) -> tuple[str, str]:
    """The reasoning and the text in a content that is a list of parts."""
    return _text_of(parts, _REASONING_PARTS), _text_of(parts, _TEXT_PARTS)


def _text_of(parts: Any, kinds: Sequence[str]) -> str:
    """The text in those parts of a message's content that are of the given kinds."""
    texts = []
    for part in parts if isinstance(parts, list) else [parts] if isinstance(parts, dict) else []:
        part = part if isinstance(part, dict) else {"text": part}
        kind = "thinking" if part.get("thought") else part.get("type", "text")
        if kind in kinds:
            value = part.get("text") or part.get(kind) or ""
            texts.append(value if isinstance(value, str) else _text_of(value, _TEXT_PARTS))
    return "".join(texts)


def _calls_of(message: dict[str, Any]) -> list[Call]:
    listed = message.get("tool_calls") or ([message["function_call"]] if message.get("function_call") else [])
    try:
        calls = [_call_of(each.get("function", each)) for each in listed]
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        raise UnusableMessage("made a tool call that cannot be read.") from None
    if is_too_deep(calls):
        raise UnusableMessage("made a tool call that is nested too deeply.")
    return calls


def _call_of(function: dict[str, Any]) -> Call:
    arguments = function.get("arguments") or {}
    if isinstance(arguments, str):
        arguments = json.loads(arguments)
    if not (isinstance(function["name"], str) and isinstance(arguments, dict)):
        raise TypeError("a call has a name, and its arguments are an object")
    return {"name": function["name"], "arguments": arguments}


def wire_messages(messages: Sequence[Mapping[str, Any]]) -> list[dict[str, Any]]:
    """Turns as the API takes them: with arguments as text, and an id that ties each result to its call."""
    wire = []
    ids = _CallIds()
    for turn in messages:
        message = {key: turn[key] for key in ("role", "content", "name") if key in turn}
        if calls := turn.get("tool_calls"):
            functions = [call["function"] | {"arguments": json.dumps(call["function"]["arguments"])} for call in calls]
            message["tool_calls"] = [
                {"id": name, "type": "function", "function": each}
                for name, each in zip(ids.of_calls(calls), functions, strict=True)
            ]
        elif turn["role"] == "tool" and (name := ids.of_result(turn.get("tool_call_id"))):
            message["tool_call_id"] = name
        wire.append(message)
    return wire


class _CallIds:
    """The ids that one conversation's calls are sent with. Mistral's API takes only nine letters and digits."""

    def __init__(self) -> None:
        self._own_ids: dict[str, str | None] = {}
        """The id that the row gave each call, by the one that is sent."""
        self._unanswered: list[str] = []

    def of_calls(self, calls: Sequence[Mapping[str, Any]]) -> list[str]:
        named = {f"call{number:05}": call.get("id") for number, call in enumerate(calls, len(self._own_ids))}
        self._own_ids |= named
        self._unanswered = list(named)
        return list(named)

    def of_result(self, own_id: str | None) -> str | None:
        """The id of the call that a result names, or else of the first that has no result yet."""
        known = [*self._unanswered, *reversed(self._own_ids)]
        named = [name for name in known if own_id and self._own_ids[name] == own_id]
        chosen = next(iter(named or self._unanswered), own_id)
        self._unanswered = [name for name in self._unanswered if name != chosen]
        return chosen
