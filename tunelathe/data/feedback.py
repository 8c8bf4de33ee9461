"""Reads the folder that `serve --log` writes as training rows: the replies that were corrected or approved.

Each line of feedback holds its request too, so the files of requests are read only for a teacher to answer. Both
kinds only ever grow.
"""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tunelathe.data.example import RowError
from tunelathe.data.readers.text import File
from tunelathe.recipe.data import Source

REQUESTS, FEEDBACK = ".requests.jsonl", ".feedback.jsonl"
SEGMENT = r"\d{8}-\d{6}-[0-9a-f]{8}"
"""What a log file's name begins with: when it was begun, and a random part that keeps servers apart."""


def is_feedback(name: str) -> bool:
    return _is_logged(name, FEEDBACK)


def is_requests(name: str) -> bool:
    return _is_logged(name, REQUESTS)


def _is_logged(name: str, suffix: str) -> bool:
    return re.search(rf"(^|/){SEGMENT}{re.escape(suffix)}(\.\w+)?$", name) is not None


def logged_rows(paths: dict[str, Path], source: Source, notices: list[str]) -> Iterator[tuple[str, int, Any]]:
    """The file, the line and the row of each request whose last feedback gave it an answer, or that a teacher will."""
    from tunelathe.data.readers import read_rows

    last: dict[str, tuple[tuple[bool, str], str, int, Any]] = {}
    for name, path in paths.items():
        with path.open("rb") as stream:
            has_feedback = is_feedback(name)
            for line, record in read_rows(stream, File(name, source, notices)):
                match record:
                    case {"id": str(key), "time": str(time), "request": {"messages": [dict(), *_]}} if (
                        "answer" in record or not has_feedback
                    ):
                        if key not in last or last[key][0] <= (has_feedback, time):
                            last[key] = (has_feedback, time), name, line, record
                    case {"request": {"prompt": _}} if not has_feedback:  # a text completion is no conversation
                        pass
                    case _:
                        fault = RowError(f"not a line of {'feedback' if has_feedback else 'a request log'}")
                        yield name, line, record if isinstance(record, RowError) else fault
    for _, name, line, record in sorted(last.values(), key=lambda entry: entry[:3]):
        if record.get("answer") or source.teacher:
            yield name, line, _row(record["request"], record.get("answer"), source)


def _row(request: dict[str, Any], answer: Any, source: Source) -> dict[str, Any]:
    # A system prompt that the server filled in gives way to the source's, so that a recipe can change it.
    turns = request["messages"][bool(request.get("default_system") and source.system) :]
    # Nobody has vouched for the conversation's earlier replies.
    turns = [
        turn | {"weight": 0} if isinstance(turn, dict) and turn.get("role") == "assistant" else turn for turn in turns
    ]
    given = {key: request[key] for key in ("tools", "chat_template_kwargs") if request.get(key)}
    return {"messages": [*turns, answer] if answer else turns} | given
