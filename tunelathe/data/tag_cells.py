"""Reads a row's tags from one cell that lists them, or from a column for each."""

import ast
import re
from collections.abc import Mapping
from typing import Any

from tunelathe.data.example import RowError
from tunelathe.data.trained_answers import LONGEST_LABEL
from tunelathe.data.values import as_text, structure_or_text

_SEPARATOR = re.compile("[,;|\r\n\u3001\uff0c\uff1b]")
_BRACKETED = re.compile(r"\[(.*)]|\{(.*)}|\((.*)\)", re.S)
_QUOTED = re.compile(r"""'(?:[^'\\\n]|\\.)*+'|"(?:[^"\\\n]|\\.)*+\"""")
_QUOTED_ITEMS = re.compile(rf"\s*+(?:(?:{_QUOTED.pattern})[\s,]*+)++")
_BARE_ITEMS = re.compile(r"""[^\[\](){}"']*""")
_NUMBERS = re.compile(r"[\d\s,]*")
_FLAGS = {
    **dict.fromkeys(("1", "1.0", "true", "yes", "y", "x", "\u2713", "\u2714"), True),
    **dict.fromkeys(("0", "0.0", "false", "no", "n", ""), False),
}


def listed_tags(cell: Any, column: str) -> list[str]:
    """The tags of a list, or of a text that is one or has separators, in their order. Raises RowError."""
    what = f"a tag in '{column}'"
    items = _list_in(cell)
    if items is None:
        text = as_text(cell, what).strip()
        if text.startswith(("['", '["', "[{", "{")):
            raise RowError(f"'{column}' is no list of tags that can be read")
        items = _SEPARATOR.split(text)
    tags = [tag for tag in (as_text(item, what).strip() for item in items) if tag]
    if any(len(tag) > LONGEST_LABEL or "\n" in tag for tag in tags):
        raise RowError(f"{what} is not one line of up to {LONGEST_LABEL} characters")
    if len(set(tags)) < len(tags) and None not in map(flag_in, tags):
        raise RowError(f"'{column}' is a list of flags, which names no tags")
    return tags


def _list_in(cell: Any) -> list[Any] | None:
    """The items of a list, also as JSON, Python, NumPy or PostgreSQL writes one. None for any other cell."""
    if not isinstance(cell, str):
        return cell if isinstance(cell, list) else None
    brackets = _BRACKETED.fullmatch(cell.strip())
    if not brackets:
        return None
    decoded = structure_or_text(brackets[0])
    if isinstance(decoded, list):
        return decoded
    inner = "".join(brackets.groups(""))
    if _QUOTED_ITEMS.fullmatch(inner):
        try:  # one at a time, since Python would join the items of NumPy's ['a' 'b']
            return list(map(ast.literal_eval, _QUOTED.findall(inner)))
        except (SyntaxError, ValueError):
            return None
    if _NUMBERS.fullmatch(inner):
        return inner.replace(",", " ").split()
    return _SEPARATOR.split(inner) if _BARE_ITEMS.fullmatch(inner) else None


def flagged_tags(cells: Mapping[str, Any]) -> list[str]:
    """The names of the columns whose cells say yes. Raises RowError."""
    flags = {name: flag_in(cell) for name, cell in cells.items()}
    for name, flag in flags.items():
        if flag is None:
            raise RowError(f"the tag '{name}' is {str(cells[name])[:20]!r}, and must be 0 or 1")
    return [name.strip() for name, flag in flags.items() if flag]


def flag_in(cell: Any) -> bool | None:
    """What a cell of a tag's own column says. None if it is no flag."""
    try:
        return _FLAGS.get(as_text(cell, "").strip().lower())
    except RowError:
        return None
