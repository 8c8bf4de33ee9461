"""Compares tool calls, and finds those that a data set spells in an answer's text instead of listing them."""

import contextlib
import json
import re
from collections.abc import Sequence
from typing import Any

from tunelathe.data.call_syntax import Call, read_literal
from tunelathe.metrics.fields import nfc

_DECODER = json.JSONDecoder()
_TAGGED = re.compile(r"<function=([^>\s]+)>(.*?)</function>", re.DOTALL)
_PARAMETER = re.compile(r"<parameter=([^>\s]+)>\n?(.*?)\n?</parameter>", re.DOTALL)
# The name stands before the arguments in Mistral's, DeepSeek's and gpt-oss's spellings.
_NAME_BEFORE = re.compile(
    r"(?:\[TOOL_CALLS]|<\uff5ctool\u2581sep\uff5c>|to=functions\.|<function=)([\w.-]+)[^{]{0,80}\Z", re.DOTALL
)


def calls_in_text(text: str) -> list[Call]:
    """Find tool calls that are spelt in an answer's text.

    Such calls are in the data's own syntax, which no template can tell, so the common ones are tried.
    """
    tagged = [(name, body) for name, body in _TAGGED.findall(text) if not body.lstrip().startswith("{")]
    if tagged:
        return [
            {"name": name, "arguments": {key: _spelt(value) for key, value in _PARAMETER.findall(body)}}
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


def same_calls(made: Sequence[Call], expected: Sequence[Call], *, untyped: bool = False) -> bool:
    """Whether two lists hold the same calls, in any order. With `untyped`, text equals the value that it spells."""
    left = list(made)
    for call in expected:
        if (match := next((at for at, each in enumerate(left) if _same_call(each, call, untyped)), None)) is None:
            return False
        del left[match]
    return not left


def _same_call(made: Call, wanted: Call, untyped: bool) -> bool:
    ours, theirs = made["arguments"], wanted["arguments"]
    if untyped and isinstance(ours, dict) and isinstance(theirs, dict):
        mixed = [key for key in ours if key in theirs and isinstance(ours[key], str) != isinstance(theirs[key], str)]
        ours, theirs = (side | {key: _spelt(side[key]) for key in mixed} for side in (ours, theirs))
    return bool(made["name"] == wanted["name"]) and _same(ours, theirs)


def _as_calls(value: dict[str, Any]) -> list[Call]:
    if isinstance(value.get("tool_calls"), list):
        return [call for each in value["tool_calls"] if isinstance(each, dict) for call in _as_calls(each)]
    if isinstance(value.get("function"), dict):
        value = value["function"]
    name, arguments = value.get("name", value.get("tool_name")), value.get("arguments", value.get("parameters"))
    return [{"name": name, "arguments": _spelt(arguments)}] if isinstance(name, str) and arguments is not None else []


def _spelt(value: Any) -> Any:
    with contextlib.suppress(ValueError):
        return read_literal(value) if isinstance(value, str) else value
    return value


def _same(made: Any, wanted: Any) -> bool:
    """Compare as == does, but true is not 1, and an accent may be composed or not."""
    if isinstance(made, dict) and isinstance(wanted, dict):
        return made.keys() == wanted.keys() and all(_same(made[key], wanted[key]) for key in wanted)
    if isinstance(made, list) and isinstance(wanted, list):
        return len(made) == len(wanted) and all(map(_same, made, wanted))
    if isinstance(made, str) and isinstance(wanted, str):
        return nfc(made) == nfc(wanted)
    return bool(made == wanted) and isinstance(made, bool) == isinstance(wanted, bool)
