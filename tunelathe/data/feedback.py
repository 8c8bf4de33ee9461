"""Reads the folder that `serve --log` writes as training rows: feedback, and for a teacher the requests too.

Each line of feedback holds its request. A conversation gives one row, however often it was asked.
"""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tunelathe.data.example import LoggedRow, RowError
from tunelathe.data.log_files import conversation_of, in_order, is_feedback, row_of
from tunelathe.data.log_survey import LogSurvey
from tunelathe.recipe.data import Source


def logged_rows(paths: dict[str, Path], source: Source, notices: list[str]) -> Iterator[tuple[str, int, Any]]:
    """The file, the line and the row of each conversation that feedback gave an answer, or that a teacher will.

    The source's `system`, if it has one, takes the place of each request's.
    """
    feedback = {name: path for name, path in paths.items() if is_feedback(name)}
    requests = {name: path for name, path in paths.items() if name not in feedback}
    survey = LogSurvey(in_order(requests), source)
    notices += survey.notices
    last_words = _last_words(feedback, source.system)
    seen = set(last_words)
    for line in in_order(requests):
        row = line.record if isinstance(line.record, RowError) else survey.row(line)
        if isinstance(row, LoggedRow):
            conversation = conversation_of(row)
            if conversation in seen:
                continue
            seen.add(conversation)
        if row is not None:
            yield line.name, line.number, row
    counting = set(last_words.values())
    for _, name, number, record in in_order(feedback):
        if isinstance(record, RowError):
            yield name, number, record
        elif (name, number) in counting and (record["answer"] or source.teacher) and survey.is_of_task(record):
            row = row_of(record["request"], source.system)
            row["messages"] += [record["answer"]] if record["answer"] else []
            row.only_teaches = True
            yield name, number, row


def _last_words(feedback: dict[str, Path], system: str | None) -> dict[bytes, tuple[str, int]]:
    """The file and line of the feedback that counts for each conversation: the last that gave an answer and stands."""
    by_id: dict[str, tuple[bool, str, str, int, bytes]] = {}
    for time, name, line, record in in_order(feedback):
        if not isinstance(record, RowError):
            entry = bool(record["answer"]), time, name, line, conversation_of(row_of(record["request"], system))
            if record["id"] not in by_id or by_id[record["id"]][1] <= time:
                by_id[record["id"]] = entry
    return {conversation: (name, line) for *_, name, line, conversation in sorted(by_id.values())}
