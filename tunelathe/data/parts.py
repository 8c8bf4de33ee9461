"""Reads a turn's content that is a list of parts, as OpenAI, Anthropic, Gemini, Bedrock and Axolotl write them."""

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, NoReturn

from tunelathe.data.example import RowError
from tunelathe.data.masks import speaks_of_training
from tunelathe.data.values import as_text, dump_json, plain_json, refuse_repeated, structure

Note = Callable[[str], None]
"""Is told of each key that has no effect."""

_LOSS_KEYS = ("loss", "lossmask", "steplossmask", "lossscale", "lossweight")
_TRAINED_KEYS = ("weight", *_LOSS_KEYS, "train", "training", "trainable")
_MASKED_KEYS = ("masked", "mask")

_KINDS = {
    **dict.fromkeys(("text", "inputtext", "outputtext", "json"), "text"),
    **dict.fromkeys(("thinking", "reasoning", "reasoningcontent"), "reasoning"),
    **dict.fromkeys(("tooluse", "toolcall", "functioncall"), "call"),
    **dict.fromkeys(("toolresult", "functionresponse"), "result"),
}
_MEDIA = re.compile("image|audio|video|file|document|inlinedata")
_CALL_IDS = ("id", "tooluseid", "toolcallid", "callid")
_ARGUMENTS = ("arguments", "parameters", "args", "input")


@dataclass
class Content:
    text: str = ""
    untrained: list[list[int]] = field(default_factory=list)
    """Spans of the text, as [start, end)."""
    reasoning: str = ""
    calls: list[dict[str, Any]] = field(default_factory=list)
    results: list[dict[str, Any]] = field(default_factory=list)
    """Tool turns, which Anthropic, Gemini and Bedrock put inside the user's."""


class Fields(dict[str, Any]):
    """An object's values that are not null, by keys without case or underscores. It knows which were never taken."""

    def __init__(self, value: dict[str, Any]) -> None:
        refuse_repeated(value)
        super().__init__({plain_key(key): item for key, item in value.items() if item is not None})
        self._unread = {plain_key(key): str(key) for key, item in value.items() if item is not None}

    def take(self, *keys: str) -> Any:
        """The value of the first of these keys that it has."""
        key = next((key for key in keys if key in self), "")
        self._unread.pop(key, None)
        return self.get(key)

    def note_rest(self, note: Note, *harmless: str) -> None:
        for key, spelt in self._unread.items():
            if key not in harmless and self[key] not in ("", [], {}):
                note(spelt)
                for inner in filter(speaks_of_training, self[key] if isinstance(self[key], dict) else ()):
                    note(f"{spelt}.{inner}")

    def is_trained(self) -> bool | None:
        """Whether it is trained, in OpenAI's, ms-swift's, Axolotl's, torchtune's, Tinker's or slime's keys."""
        keys = {key: spelt for key, spelt in self._unread.items() if key in (*_TRAINED_KEYS, *_MASKED_KEYS)}
        said = [_flag(self.take(key), spelt) != (key in _MASKED_KEYS) for key, spelt in keys.items()]
        return all(said) if said else None


def plain_key(key: Any) -> str:
    return str(key).strip().lower().replace("_", "")


def _flag(value: Any, what: str) -> bool:
    spelt = str(value).lower()
    if spelt not in ("0", "1", "0.0", "1.0", "true", "false"):
        raise RowError(f"a turn's {what} is {spelt:.20}, and must be 0 or 1")
    return spelt in ("1", "1.0", "true")


def read_content(value: Any, what: str, note: Note, *, are_parts: bool = False) -> Content:
    """Read a turn's content. Text parts are joined, and an object is the JSON that it was written as."""
    if isinstance(value, dict) and "parts" in value and value.keys() <= {"role", "parts", "content_type"}:
        value, are_parts = value["parts"], True
    parts = [value] if are_parts and not isinstance(value, list) else value
    if not isinstance(parts, list):
        return Content(dump_json(value) if isinstance(value, dict) else as_text(value, what))
    content = Content()
    for part in parts:
        if are_parts and isinstance(part, str):
            part = {"text": part}
        if not isinstance(part, dict):
            raise RowError(f"{what} is a list, not text")
        _add_part(content, fields := Fields(part), what, note)
        # Without types, a list of objects may as well be an answer, such as entities with a `text` and a `label`.
        fields.note_rest(note if are_parts or "type" in fields else lambda key: _refuse_list(what, f"the key '{key}'"))
    return content


def read_call(call: Any, note: Note) -> dict[str, Any]:
    """Read a tool call into OpenAI's spelling, with its arguments decoded."""
    if not isinstance(call, dict):
        raise RowError("a tool call has no name")
    outer = call if isinstance(call, Fields) else Fields(call)
    function = Fields(outer.take("function")) if isinstance(outer.get("function"), dict) else outer
    if not (name := function.take("name")):
        raise RowError("a tool call has no name")
    arguments = plain_json(structure(function.take(*_ARGUMENTS) or {}, "the text of a tool call's arguments"))
    if not isinstance(arguments, dict):
        raise RowError("a tool call's arguments are not a JSON object")
    identifier = {"id": as_text(given, "a tool call's id")} if (given := outer.take(*_CALL_IDS)) else {}
    for fields in (outer, function):
        fields.note_rest(note, "type", "index")
    name = as_text(name, "a tool call's name")
    return identifier | {"type": "function", "function": {"name": name, "arguments": arguments}}


def untrained_spans(details: Any, length: int) -> list[list[int]]:
    """The spans of a text that Axolotl's `train_detail` does not list. Its `end_offset` is inclusive."""
    trained = bytearray(length)
    try:
        for detail in structure(details, "train_detail"):
            start, end = int(detail["begin_offset"]), min(int(detail["end_offset"]) + 1, length)
            if not 0 <= start <= end:
                raise ValueError(start)
            trained[start:end] = bytes([_flag(detail["train"], "train")]) * (end - start)
    except (LookupError, TypeError, ValueError):
        raise RowError(
            "train_detail is not a list of `begin_offset`, `end_offset` and `train` within the text"
        ) from None
    return [list(run.span()) for run in re.finditer(b"\0+", trained)]


def _add_part(content: Content, part: Fields, what: str, note: Note) -> None:
    named = part.take("type")
    key = plain_key(named or next((key for key in part if key in _KINDS or _MEDIA.search(key)), ""))
    if (kind := _KINDS.get(key)) is None:
        if _MEDIA.search(key):
            raise RowError(f"{what} holds a part of type '{named or key}', and only text can be trained on")
        _refuse_list(what, f"an item of type '{named}'" if named else "an object")
    is_wrapped = kind != "text" and isinstance(part.get(key), dict)
    inner = Fields(part.take(key)) if is_wrapped else part
    if kind == "call":
        content.calls.append(read_call(inner, note))
    elif kind == "result":
        content.results.append(_result(inner, note))
    elif kind == "reasoning" or part.take("thought"):
        text = inner.take("text", "content", "reasoningtext", key)
        content.reasoning += _text(text.get("text") if isinstance(text, dict) else text, what, note)
    else:
        start = len(content.text)
        content.text += _text(part.take("text", "content", "value", "json"), what, note)
        if part.is_trained() is False:
            content.untrained.append([start, len(content.text)])
    if is_wrapped:
        inner.note_rest(note)


def _result(part: Fields, note: Note) -> dict[str, Any]:
    named: Iterable[tuple[str, Any]] = (("name", part.take("name")), ("tool_call_id", part.take(*_CALL_IDS)))
    turn = {"role": "tool", "content": _text(part.take("content", "response", "output"), "a tool's result", note)}
    return turn | {key: as_text(value, key) for key, value in named if value}


def _text(value: Any, what: str, note: Note) -> str:
    return read_content(value, what, note).text


def _refuse_list(what: str, holding: str) -> NoReturn:
    raise RowError(f"{what} is a list with {holding}, not text; write it as a string")
