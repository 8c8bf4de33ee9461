"""How columns are named, and how a name, a position or a path finds a row's cell."""

import functools
import itertools
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

from tunelathe.data.values import structure_or_text
from tunelathe.recipe.data import Column

_INDEX = re.compile(r"-?[0-9]{1,9}")
_MISSING = object()


class MadeUpName(str):
    """The name of a column whose own is empty, or repeats that of an earlier one."""

    written: str


def column_key(name: Any) -> str:
    """A column's name as it is compared: as its file has it, without case, spacing or stray quotes."""
    return _key(name.written if isinstance(name, MadeUpName) else str(name))


@functools.lru_cache(maxsize=1024)
def _key(written: str) -> str:
    return re.sub(r"[\s_-]+", "_", written.strip("\ufeff\u200b\"' \t\r\n\xa0").casefold())


def unique_names(header: list[str]) -> list[str]:
    """A name for each column. The second `Labels` is `Labels_2`, and one with no name at position 3 is `column_3`."""
    taken = set(header)
    counts: Counter[str] = Counter()
    names = list(header)
    for position, written in enumerate(header):
        counts[written] += 1
        if counts[written] > 1 or not written.strip():
            name = f"{written}_{counts[written]}" if written.strip() else f"column_{position}"
            while name in taken:
                name += "_"
            taken.add(name)
            names[position] = made_up = MadeUpName(name)
            made_up.written = written
    return names


def matches(row: dict[str, Any], wanted: Column) -> list[str]:
    """The row's columns that a name or a position could mean."""
    if isinstance(wanted, int):
        return list(row)[wanted : wanted + 1]
    if wanted in row:
        return [name for name in row if wanted in (name, getattr(name, "written", None))]
    return [name for name in row if column_key(name) == column_key(wanted)]


def is_path(name: Column) -> bool:
    return isinstance(name, str) and ("." in name or "[" in name)


def with_paths(row: dict[str, Any], paths: Iterable[str]) -> dict[str, Any]:
    """The row, and a column for each path that leads to a value. A column that has the path as its name comes first."""
    found = {}
    for path in paths:
        if not matches(row, path):
            found[path] = _follow(row, re.sub(r"\[(-?\d+)]", r".\1", path).split("."))
    return row | {path: value for path, value in found.items() if value is not _MISSING}


def _follow(value: Any, steps: list[str]) -> Any:
    """The value at the end of a path, which may lead through JSON text."""
    if not steps:
        return value
    value = structure_or_text(value)
    if isinstance(value, list) and _INDEX.fullmatch(steps[0]) and -len(value) <= int(steps[0]) < len(value):
        return _follow(value[int(steps[0])], steps[1:])
    if isinstance(value, dict):
        for length in range(1, len(steps) + 1):  # a key may itself hold dots
            names = matches(value, ".".join(steps[:length]))
            if len(names) == 1:
                return _follow(value[names[0]], steps[length:])
    return _MISSING


def nested_paths(value: Any, path: str = "") -> Iterator[str]:
    """The path of each text inside a row's objects and lists. A list is represented by its first item."""
    if isinstance(value, dict):
        for key, item in value.items():
            yield from nested_paths(item, f"{path}.{key}" if path else str(key))
    elif isinstance(value, list) and value:
        yield from nested_paths(value[0], f"{path}.0")
    elif type(value) is str and "." in path:
        yield path


def nested_cells(row: dict[str, Any], names: Iterable[str], path: str = "") -> Iterator[tuple[str, str, Any]]:
    """The path, the key and the value of each of these cells. An object, even as JSON text, gives its own instead."""
    for name in names:
        value = row[name]
        if type(value) is str and value.startswith('{"') and not path:
            value = structure_or_text(value)
        if isinstance(value, dict):
            yield from nested_cells(value, value, f"{path}{name}.")
        else:
            yield f"{path}{name}", name, value


def listed(names: Iterable[Any]) -> str:
    """The first names, for a message."""
    return ", ".join(repr(str(name)[:60]) for name in itertools.islice(names, 12)) or "(none)"
