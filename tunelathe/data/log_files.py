"""The files that `serve --log` writes: their names, and their lines in order of time.

They only ever grow, so they are read as streams.
"""

import contextlib
import hashlib
import heapq
import itertools
import json
import re
from collections.abc import Generator, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from tunelathe.data.example import LoggedRow, RowError
from tunelathe.data.readers import File, read_rows
from tunelathe.recipe.data import Source

REQUESTS, FEEDBACK = ".requests.jsonl", ".feedback.jsonl"
AUDIT = ".audit"
"""The suffix of the files in which servers share the evidence of drift. They hold no text."""
SEGMENT = r"\d{8}-\d{6}-[0-9a-f]{8}"
"""What a log file's name begins with: when it was begun, and a random part that keeps servers apart."""


def is_feedback(name: str) -> bool:
    return _is_logged(name, FEEDBACK)


def is_requests(name: str) -> bool:
    return _is_logged(name, REQUESTS)


def is_log(name: str) -> bool:
    return is_feedback(name) or is_requests(name)


def _is_logged(name: str, suffix: str) -> bool:
    return re.search(rf"(^|/){SEGMENT}{re.escape(suffix)}(\.\w+)?$", name) is not None


class Line(NamedTuple):
    """A line of the log. Lines sort by time, and no two have the same first three fields."""

    time: str
    name: str
    number: int
    record: Any
    """A RowError for a line that is none of the log's."""


def in_order(paths: dict[str, Path]) -> Iterator[Line]:
    """Merge the files' lines by time."""
    return heapq.merge(*itertools.starmap(_lines_when_due, paths.items()))


def _lines_when_due(name: str, path: Path) -> Iterator[Line]:
    """A file's lines. It stays closed until its first has been taken, as there may be many files."""
    with contextlib.closing(_lines(name, path)) as lines:
        first = list(itertools.islice(lines, 1))
    yield from first
    yield from itertools.islice(_lines(name, path), 1, None)


def _lines(name: str, path: Path) -> Generator[Line, None, None]:
    """A file's chat requests and alarms. A faulty line has the time of the line before."""
    has_feedback = is_feedback(name)
    time = ""
    with path.open("rb") as stream:
        for number, record in read_rows(stream, File(name, Source(source=name))):
            match record if _has_its_types(record) else None:
                case {"id": str(), "time": str(written), "request": {"messages": [dict(), *_]}} if (
                    "answer" in record or not has_feedback
                ):
                    time = written
                    yield Line(time, name, number, record)
                case {"time": str(written), "model": str(), "alarm": dict()} | {
                    "time": str(written),
                    "request": {"unread": _},
                } if not has_feedback:
                    time = written
                    yield Line(time, name, number, record)
                case {"request": {"prompt": _}} if not has_feedback:  # a text completion is no conversation
                    pass
                case _:
                    fault = RowError(f"not a line of {'feedback' if has_feedback else 'a request log'}")
                    yield Line(time, name, number, record if isinstance(record, RowError) else fault)


def _has_its_types(record: Any) -> bool:
    """An edit may have left anything."""
    if not (isinstance(record, dict) and isinstance(record.get("request", {}), dict)):
        return False
    turns = record.get("request", {}).get("messages", [])
    objects = [record.get("fallback", {}), record.get("reply") or {}, record.get("usage") or {}]
    return isinstance(turns, list) and all(isinstance(each, dict) for each in [*objects, *turns])


def row_of(request: dict[str, Any], system: str | None) -> LoggedRow:
    """A request as a row with no answer."""
    turns = request["messages"]
    if system:
        turns = [{"role": "system", "content": system}, *itertools.dropwhile(_is_system, turns)]
    # Nobody has vouched for the conversation's earlier replies.
    turns = [turn | {"weight": 0} if turn.get("role") == "assistant" else turn for turn in turns]
    given = {key: request[key] for key in ("tools", "chat_template_kwargs") if request.get(key)}
    return LoggedRow(messages=turns, **given)


def _is_system(turn: dict[str, Any]) -> bool:
    return turn.get("role") == "system"


def conversation_of(row: LoggedRow) -> bytes:
    """A digest that tells one conversation from another."""
    return hashlib.sha256(json.dumps(row, sort_keys=True).encode()).digest()[:16]
