"""Finds the tool calls in a reply, whichever of the common ways its chat template writes them."""

import json
import re
from typing import Any

Call = dict[str, Any]

_DECODER = json.JSONDecoder()
_TAGGED = re.compile(r"<function=([^>\s]+)>(.*?)</function>", re.DOTALL)
_PARAMETER = re.compile(r"<parameter=([^>\s]+)>\n?(.*?)\n?</parameter>", re.DOTALL)
# The name stands before the arguments in Mistral's, DeepSeek's and gpt-oss's templates.
_NAME_BEFORE = re.compile(
    r"(?:\[TOOL_CALLS]|<\uff5ctool\u2581sep\uff5c>|to=functions\.|<function=)([\w.-]+)[^{]{0,80}\Z", re.DOTALL
)


def calls_in(text: str) -> list[Call]:
    """Each as {"name": ..., "arguments": {...}}."""
    text = text.rpartition("</think>")[2]
    tagged = [(name, body) for name, body in _TAGGED.findall(text) if not body.lstrip().startswith("{")]
    if tagged:
        return [
            {"name": name, "arguments": {key: _Untyped(value) for key, value in _PARAMETER.findall(body)}}
            for name, body in tagged
        ]
    calls, start, last_end = [], text.find("{"), 0
    while start >= 0:
        try:
            value, end = _DECODER.raw_decode(text, start)
        except (ValueError, RecursionError):
            end = start + 1
        else:
            named = _NAME_BEFORE.search(text, last_end, start)
            calls += [{"name": named[1], "arguments": value}] if named else _as_calls(value)
            last_end = end
        start = text.find("{", end)
    return calls


def same_calls(made: list[Call], expected: list[Call]) -> bool:
    left = list(made)
    for call in expected:
        wanted = {"name": call["name"], "arguments": call["arguments"]}
        if (match := next((index for index, each in enumerate(left) if _same(each, wanted)), None)) is None:
            return False
        del left[match]
    return not left


class _Untyped(str):
    """A value written without quotes, which may stand for text or for any JSON."""


def _as_calls(value: dict[str, Any]) -> list[Call]:
    if isinstance(value.get("tool_calls"), list):
        return [call for each in value["tool_calls"] if isinstance(each, dict) for call in _as_calls(each)]
    if isinstance(value.get("function"), dict):
        value = value["function"]
    name, arguments = value.get("name", value.get("tool_name")), value.get("arguments", value.get("parameters"))
    if not isinstance(name, str) or arguments is None:
        return []
    return [{"name": name, "arguments": _parsed(arguments) if isinstance(arguments, str) else arguments}]


def _parsed(text: str) -> Any:
    try:
        return json.loads({"True": "true", "False": "false", "None": "null"}.get(text, text))
    except (ValueError, RecursionError):
        return text


def _same(made: Any, wanted: Any) -> bool:
    """As ==, but true is not 1."""
    if isinstance(made, _Untyped) and not isinstance(wanted, str):
        made = _parsed(str(made))
    if isinstance(made, dict) and isinstance(wanted, dict):
        return made.keys() == wanted.keys() and all(_same(made[key], wanted[key]) for key in wanted)
    if isinstance(made, list) and isinstance(wanted, list):
        return len(made) == len(wanted) and all(map(_same, made, wanted))
    return bool(made == wanted) and isinstance(made, bool) == isinstance(wanted, bool)
