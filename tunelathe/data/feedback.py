"""Reads the folder that `serve --log` writes as training rows: the replies that were corrected or approved.

Each line of feedback holds its request too, so the files of requests are read only for a teacher to answer. Both
kinds only ever grow, so they are read as streams. A conversation gives one row, however often it was asked.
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


class _Entry(NamedTuple):
    """A line of the log. Entries sort by time, and no two have the same first three fields."""

    time: str
    name: str
    line: int
    record: Any


def logged_rows(paths: dict[str, Path], source: Source) -> Iterator[tuple[str, int, Any]]:
    """The file, the line and the row of each conversation that feedback gave an answer, or that a teacher will.

    The source's `system`, if it has one, takes the place of each request's.
    """
    feedback = {name: path for name, path in paths.items() if is_feedback(name)}
    last_words = _last_words(feedback, source.system)
    seen = set(last_words)
    for _, name, line, record in _in_order({name: path for name, path in paths.items() if name not in feedback}):
        if isinstance(record, RowError):
            yield name, line, record
            continue
        row = _row(record["request"], source.system)
        conversation = _digest(row)
        if conversation not in seen:
            seen.add(conversation)
            yield name, line, row
    counting = set(last_words.values())
    for _, name, line, record in _in_order(feedback):
        if isinstance(record, RowError):
            yield name, line, record
        elif (name, line) in counting and (record["answer"] or source.teacher):
            row = _row(record["request"], source.system)
            row["messages"] += [record["answer"]] if record["answer"] else []
            yield name, line, row


def _last_words(feedback: dict[str, Path], system: str | None) -> dict[bytes, tuple[str, int]]:
    """The file and line of the feedback that counts for each conversation: the last that gave an answer and stands."""
    by_id: dict[str, tuple[bool, str, str, int, bytes]] = {}
    for time, name, line, record in _in_order(feedback):
        if not isinstance(record, RowError):
            entry = bool(record["answer"]), time, name, line, _digest(_row(record["request"], system))
            if record["id"] not in by_id or by_id[record["id"]][1] <= time:
                by_id[record["id"]] = entry
    return {conversation: (name, line) for *_, name, line, conversation in sorted(by_id.values())}


def _in_order(paths: dict[str, Path]) -> Iterator[_Entry]:
    """Merge the files' entries by time."""
    return heapq.merge(*itertools.starmap(_entries_when_due, paths.items()))


def _entries_when_due(name: str, path: Path) -> Iterator[_Entry]:
    """A file's entries. It stays closed until its first has been taken, as there may be many files."""
    with contextlib.closing(_entries(name, path)) as entries:
        first = list(itertools.islice(entries, 1))
    yield from first
    yield from itertools.islice(_entries(name, path), 1, None)


def _entries(name: str, path: Path) -> Generator[_Entry, None, None]:
    """A file's entries. A line that is none has a RowError for its record, and the time of the line before."""
    has_feedback = is_feedback(name)
    time = ""
    with path.open("rb") as stream:
        for line, record in read_rows(stream, File(name, Source(source=name))):
            match record:
                case {"id": str(), "time": str(written), "request": {"messages": [dict(), *_]}} if (
                    "answer" in record or not has_feedback
                ):
                    time = written
                    yield _Entry(time, name, line, record)
                case {"request": {"prompt": _}} if not has_feedback:  # a text completion is no conversation
                    pass
                case _:
                    fault = RowError(f"not a line of {'feedback' if has_feedback else 'a request log'}")
                    yield _Entry(time, name, line, record if isinstance(record, RowError) else fault)


def _row(request: dict[str, Any], system: str | None) -> LoggedRow:
    """A request as a row with no answer."""
    turns = request["messages"]
    if system:
        turns = [{"role": "system", "content": system}, *itertools.dropwhile(_is_system, turns)]
    # Nobody has vouched for the conversation's earlier replies.
    turns = [
        turn | {"weight": 0} if isinstance(turn, dict) and turn.get("role") == "assistant" else turn for turn in turns
    ]
    given = {key: request[key] for key in ("tools", "chat_template_kwargs") if request.get(key)}
    return LoggedRow(messages=turns, **given)


def _is_system(turn: Any) -> bool:
    return isinstance(turn, dict) and turn.get("role") == "system"


def _digest(row: LoggedRow) -> bytes:
    return hashlib.sha256(json.dumps(row, sort_keys=True).encode()).digest()[:16]
