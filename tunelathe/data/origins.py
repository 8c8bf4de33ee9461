"""Where each scored row came from, so that a mistake leads back to its row."""

from collections.abc import Mapping
from typing import Any

from tunelathe.data.column_names import column_key

ORIGINS = "origins.jsonl"
"""Has a line for each case. It is apart from them, so that renaming a file generates nothing."""
_ID_NAMES = ("id", "uuid", "uid")


def origin_of(file: str, line: int, columns: Mapping[str, Any]) -> dict[str, Any]:
    """A row's `file` and `line`, and its `id` if a column such as id or ticket_id has one."""
    plain = {column_key(name): value for name, value in columns.items() if type(value) in (str, int) and value != ""}
    names = [name for name in _ID_NAMES if name in plain] + [name for name in plain if name.endswith("_id")]
    return {"file": file, "line": line, "id": plain[names[0]] if names else None}


def place_of(origin: Mapping[str, Any]) -> str:
    return f"{origin['file']}, line {origin['line']}"
