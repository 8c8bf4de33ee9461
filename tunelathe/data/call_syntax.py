"""Reads tool calls back from a reply, in a syntax that is learned from how a chat template writes marked calls.

The text between the marks is the syntax. Arguments are either one JSON object, or keys and values between tags,
brackets or commas. So a template that nobody has seen yet needs no code, as long as it is of one of those two kinds.
"""

import ast
import contextlib
import json
import os
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NoReturn

from tunelathe.data.example import RowError

Call = dict[str, Any]
"""{"name": ..., "arguments": {...}}"""
Write = Callable[..., str]
"""Gives the text of a reply that makes one call of NAME for each mapping of arguments."""

NAME, CALL_ID = "markname", "markcall"
_KEYS, _TEXT, _NUMBER = ("markkeya", "markkeyb"), "marktext", 7331
MARKED_ARGUMENTS = {_KEYS[0]: _TEXT}
_AWKWARD = "a\\b\"c'd\ne"
_NAME_PATTERN = r"""[^\s<>"'(){}\[\]][^\n<>"'(){}\[\]]*"""
_KEY_PATTERN = r"""[^\n<>"'(){}\[\],=]+?"""
_KINDS = {bool: "boolean", int: "integer", float: "number", list: "array", dict: "object", type(None): "null"}


def refuse_constant(constant: str) -> NoReturn:
    """A JSON decoder's `parse_constant` that takes neither NaN nor Infinity."""
    raise ValueError(f"it holds {constant}")


_JSON = json.JSONDecoder(strict=False, parse_constant=refuse_constant)


class CallSyntax(ABC):
    """Patterns for the text before the first call's arguments, between two calls', and after the last one's."""

    writes_types = True
    """False where the text "7" and the number 7 are written alike."""

    def __init__(self, firsts: list[str], nexts: list[str], lasts: list[str]) -> None:
        self.is_unmarked = not firsts[0].strip()
        """Whether nothing but their shape tells calls from other text."""
        self._marks = {re.split(rf"{NAME}|{CALL_ID}|\d|\s|(?<=>)", text.strip())[0] for text in firsts}
        # Without a mark of its own, a list of calls can only begin a reply.
        self._firsts = [re.compile(("" if t.replace(NAME, "").strip() else r"\A\s*") + _pattern(t)) for t in firsts]
        self._nexts = [re.compile(r"\s*" + _pattern(text)) for text in nexts]
        self._lasts = [re.compile(r"\s*" + _pattern(text)) for text in sorted(lasts, key=len, reverse=True)]

    def read(self, text: str, tools: Mapping[str, Any]) -> tuple[str, list[Call]]:
        """The text without its calls, and the calls. A malformed one stays text. `tools` has parameters by name."""
        content, calls, done, position = "", list[Call](), 0, 0
        while heads := list(filter(None, (first.search(text, position) for first in self._firsts))):
            head = min(heads, key=lambda found: found.start())
            try:
                found, position = self._calls(text, head, tools)
            except (ValueError, RecursionError):
                if (position := head.start() + 1) > len(text):
                    break
                continue
            content, calls, done = content + text[done : head.start()], calls + found, position
        return content + text[done:], calls

    def before_calls(self, text: str) -> str:
        """The start of an unfinished reply that cannot turn out to be part of a call. It is empty without a mark."""
        ends = [text.find(mark) for mark in self._marks if mark in text]
        ends += [len(text) - n for mark in self._marks for n in range(1, len(mark)) if text.endswith(mark[:n])]
        return text[: min(ends, default=None)]

    def _calls(self, text: str, head: re.Match[str] | None, tools: Mapping[str, Any]) -> tuple[list[Call], int]:
        calls, end = [], 0
        while head:
            call, end = self._call(text, head.end(), (head.groupdict().get("name") or "").strip(), tools)
            calls.append(call)
            head = _first_match(self._nexts, text, end)
        if not (last := _first_match(self._lasts, text, end)):
            raise ValueError("the calls do not end")
        return calls, last.end()

    @abstractmethod
    def _call(self, text: str, start: int, name: str, tools: Mapping[str, Any]) -> tuple[Call, int]:
        """One call, whose arguments begin at `start`, and where they end. Raises ValueError if it is malformed."""


class _JsonSyntax(CallSyntax):
    """A syntax whose arguments are a JSON object, after the name or inside an object that holds the name too."""

    def __init__(self, write: Write, after_text: str) -> None:
        arguments = MARKED_ARGUMENTS
        one = write(arguments)
        start, end, self._keys = next(_json_calls(one, arguments))
        firsts = [one[:start]] + [after_text[:at] for at, _, _ in _json_calls(after_text, arguments)]
        nexts = []
        with contextlib.suppress(RowError):  # some templates take one call at a time
            first, second = _json_calls(two := write(arguments, arguments), arguments)
            nexts.append(two[first[1] : second[0]])
        super().__init__(firsts, nexts, [one[end:]])

    def _call(self, text: str, start: int, name: str, tools: Mapping[str, Any]) -> tuple[Call, int]:
        arguments, end = _JSON.raw_decode(text, len(text) - len(text[start:].lstrip()))
        if self._keys and isinstance(arguments, dict):
            name, arguments = arguments.get(self._keys[0], ""), arguments.get(self._keys[1])
        arguments = _JSON.decode(arguments) if isinstance(arguments, str) else arguments
        if not (isinstance(name, str) and name and isinstance(arguments, dict)):
            raise ValueError("not a call")
        return {"name": name, "arguments": arguments}, end


class _PairSyntax(CallSyntax):
    """A syntax whose arguments are keys and values, as in `f(a=1)` or `<parameter=a>1</parameter>`."""

    def __init__(self, write: Write, after_text: str) -> None:
        one, two = _KEYS
        numbers = write({one: _NUMBER, two: _NUMBER})
        head, before_key, before_other, between, _, last = _cut(numbers, NAME, one, _NUMBER, two, _NUMBER)
        _, _, before_text, after_string, _, _ = _cut(write({one: _TEXT, two: _NUMBER}), NAME, one, _TEXT, two, _NUMBER)
        nexts = []
        with contextlib.suppress(RowError):
            for arguments in ({one: _NUMBER}, {}):
                first = write(arguments, {one: _NUMBER}).rpartition(one)[0].rpartition(NAME)[0] + NAME
                nexts.append(first.rpartition(str(_NUMBER))[2] if arguments else first[len(head + NAME) :])
        firsts = [head + NAME] + ([after_text.rpartition(NAME)[0] + NAME] if NAME in after_text else [])
        super().__init__(firsts, nexts, [last, write({})[len(head + NAME) :]])
        shared = len(os.path.commonprefix([between[::-1], after_string[::-1]]))  # noqa: RUF071 - not paths
        self._quote = after_string[: len(after_string) - shared]
        self._is_raw = _AWKWARD in write({one: _AWKWARD})
        self.writes_types = bool(self._quote) or before_text != before_other
        key = f"(?P<key>{_KEY_PATTERN})(?:(?P<text>{_pattern(before_text)})|{_pattern(before_other)})"
        self._first_key = re.compile(rf"\s*{_pattern(before_key)}\s*{key}")
        self._next_key = re.compile(rf"\s*{_pattern(between)}\s*{key}")
        endings = [self._next_key.pattern.removeprefix(r"\s*"), *map(_pattern, [*nexts[:1], last])]
        ending = re.sub(r"\(\?P<\w+>", "(?:", "|".join(endings))
        self._value_end = re.compile(f"(?={ending})")
        followed = rf"(?=\s*(?:{ending}))" if self._quote else f"(?={ending})"
        self._text_end = re.compile(re.escape(self._quote) + followed)

    def _call(self, text: str, start: int, name: str, tools: Mapping[str, Any]) -> tuple[Call, int]:
        arguments, schemas = {}, _mapping(_mapping(tools.get(name)).get("properties"))
        key = self._first_key.match(text, start)
        while key:
            if self._is_raw and key["text"] is not None:
                if not (end := self._text_end.search(text, key.end())):
                    raise ValueError("a value does not end")
                value, start = text[key.end() : end.start()], end.end()
                value = value if self.writes_types else _typed(value, schemas.get(key["key"]))
            else:
                value, start = self._literal(text, key.end() - (len(self._quote) if key["text"] is not None else 0))
            arguments[key["key"].strip()] = value
            key = self._next_key.match(text, start)
        return {"name": name, "arguments": arguments}, start

    def _literal(self, text: str, start: int) -> tuple[Any, int]:
        """The shortest whole value: what would end one may also stand inside it."""
        for end in self._value_end.finditer(text, start):
            with contextlib.suppress(ValueError):
                return read_literal(text[start : end.start()], self._quote), end.start()
        raise ValueError("a value does not end")


def learn_call_syntax(write: Write, after_text: str = "") -> CallSyntax | None:
    """Learn how a template writes tool calls. None if it writes none, or in a way that is not understood.

    `after_text` is how a call with MARKED_ARGUMENTS is written after an answer's text, if it can be.
    """
    with contextlib.suppress(RowError, ValueError):
        is_json = any(_json_calls(write(MARKED_ARGUMENTS), MARKED_ARGUMENTS))
        return (_JsonSyntax if is_json else _PairSyntax)(write, after_text)
    return None


def read_literal(text: str, quote: str = "") -> Any:
    """A value in JSON's or Python's spelling, or in Gemma's, whose keys are bare and whose strings lie in `quote`."""
    if len(quote) > 1:
        parts = text.split(quote)
        parts[1::2] = map(json.dumps, parts[1::2])
        bare = (re.sub(r"([{,])\s*([^{}\[\],:]+):", r'\1"\2":', part) for part in parts[::2])
        parts[::2] = (re.sub(r'(?<![\w"])None(?![\w"])', "null", part) for part in bare)
        text = "".join(parts)
    try:
        return _JSON.decode(text)
    except (ValueError, RecursionError):
        try:
            return json.loads(json.dumps(ast.literal_eval(text.strip()), allow_nan=False))
        except (SyntaxError, TypeError, MemoryError, RecursionError) as error:
            raise ValueError("not a value") from error


def _typed(text: str, schema: Any) -> Any:
    """Give a bare value its type: whatever it spells, unless its parameter takes text and not that."""
    options = [_mapping(schema), *map(_mapping, _mapping(schema).get("anyOf") or ())]
    kinds = str([option.get("type") for option in options])
    with contextlib.suppress(ValueError):
        value = read_literal(text)
        if not isinstance(value, str) and ("string" not in kinds or _KINDS[type(value)] in kinds):
            return value
    return text


def _mapping(value: Any) -> Mapping[str, Any]:
    return value if isinstance(value, Mapping) else {}


def _json_calls(text: str, arguments: dict[str, Any]) -> Iterator[tuple[int, int, tuple[str, str] | None]]:
    """Where each marked call's object lies, and its keys for the name and the arguments if it holds both."""
    end = 0
    for brace in re.finditer("{", text):
        with contextlib.suppress(ValueError):
            value, stop = _JSON.raw_decode(text, brace.start())
            names = [key for key, item in value.items() if item == NAME]
            holders = [key for key, item in value.items() if item == arguments or _spells(item, arguments)]
            if brace.start() >= end and (value == arguments or (names and holders)):
                yield brace.start(), (end := stop), (names[0], holders[0]) if names else None


def _spells(item: Any, value: Any) -> bool:
    return isinstance(item, str) and item.replace(" ", "") == json.dumps(value, separators=(",", ":"))


def _cut(text: str, *marks: object) -> list[str]:
    """The text around the marks. Some templates write the name twice, and the one nearest the arguments counts."""
    if not (found := re.fullmatch("(.*)" + "(.*?)".join(map(str, marks)) + "(.*)", text, re.DOTALL)):
        raise ValueError("the template does not write every mark")
    return list(found.groups())


def _pattern(written: str) -> str:
    """A pattern for a template's own text, which forgives white space inside it and takes any name, id or index."""
    core = written.strip()
    before, _, after = written.partition(core) if core else (written, "", "")
    pieces = re.split(rf"({NAME}|{CALL_ID}\d|\d+|\s+|(?<=>)(?=<))", core)
    last_name = max((at for at, piece in enumerate(pieces) if piece == NAME), default=None)

    def pattern(at: int, piece: str) -> str:
        if at % 2 == 0:
            return re.escape(piece)
        if piece == NAME:
            return f"(?P<name>{_NAME_PATTERN})" if at == last_name else _NAME_PATTERN
        return r"[\w.:-]*" if piece.strip() else r"\s*"

    edges = [f"(?:{re.escape(edge)})?" if edge else "" for edge in (before, after)]
    return edges[0] + "".join(pattern(at, piece) for at, piece in enumerate(pieces)) + edges[1]


def _first_match(patterns: list[re.Pattern[str]], text: str, position: int) -> re.Match[str] | None:
    return next(filter(None, (pattern.match(text, position) for pattern in patterns)), None)


def _python_calls(*calls: dict[str, Any]) -> str:
    return "\n".join(f"{NAME}({', '.join(f'{k}={json.dumps(v)}' for k, v in each.items())})" for each in calls)


PYTHON_CALLS = _PairSyntax(_python_calls, "")
"""`name(key=value)`, one on a line."""
