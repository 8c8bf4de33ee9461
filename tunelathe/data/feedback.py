"""Reads the folder that `serve --log` writes as training rows: feedback, and for a teacher the requests too.

Each line of feedback holds its request. A conversation gives one row, however often it was asked.
"""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tunelathe.data.example import LoggedRow, PassedOverError, RowError
from tunelathe.data.log_files import conversation_of, in_order, is_feedback, row_of
from tunelathe.data.log_survey import LogSurvey
from tunelathe.recipe.data import Source


def logged_rows(paths: dict[str, Path], source: Source, notices: list[str]) -> Iterator[tuple[str, int, Any]]:
    """The file, the line and the row of each conversation that feedback gave an answer, or that a teacher will.

    The source's `system`, if it has one, takes the place of each request's.
    """
    feedback = {name: path for name, path in paths.items() if is_feedback(name)}
    requests = {name: path for name, path in paths.items() if name not in feedback}
    survey = LogSurvey(requests, source)
    notices += survey.notices
    last_words = _last_words(feedback, source.system, survey.traffic.changed if survey.traffic else None)
    seen = set()
    overruled: dict[bytes, tuple[str, LoggedRow]] = {}  # each with the id of the fallback's reply
    for line in in_order(requests):
        row = line.record if isinstance(line.record, RowError) else survey.row(line)
        if isinstance(row, LoggedRow):
            conversation = conversation_of(row)
            if conversation in last_words and row.traffic:
                overruled[conversation] = line.record["id"], row
            if conversation in seen or conversation in last_words:
                continue
            seen.add(conversation)
        if row is not None:
            yield line.name, line.number, row
    counting = set(last_words.values())
    for _, name, number, record in in_order(feedback):
        if isinstance(record, RowError):
            yield name, number, record
        elif (name, number) in counting and (record["answer"] or source.teacher) and survey.is_of_task(record):
            yield name, number, _feedback_row(record, source.system, overruled)


def _feedback_row(
    record: dict[str, Any], system: str | None, overruled: dict[bytes, tuple[str, LoggedRow]]
) -> LoggedRow | RowError:
    """One that was drawn at random stays in the sample, which would otherwise lose just the rows that go wrong."""
    row = row_of(record["request"], system)
    row.only_teaches = True
    reply_id, row = overruled.get(conversation_of(row), (None, row))
    if record["answer"]:
        row["messages"] += [record["answer"]]
    elif reply_id == record["id"] and row.answer:
        return PassedOverError("feedback says that the fallback's answer is bad")
    return row


def _last_words(feedback: dict[str, Path], system: str | None, changed: str | None) -> dict[bytes, tuple[str, int]]:
    """The file and line of the feedback that counts for each conversation: the last that gave an answer and stands.

    Once a fallback's answers have `changed`, only a correction stands from before.
    """
    by_id: dict[str, tuple[bool, str, str, int, bytes]] = {}
    for time, name, line, record in in_order(feedback):
        if isinstance(record, RowError) or (record["id"] in by_id and by_id[record["id"]][1] > time):
            continue
        by_id[record["id"]] = (
            bool(record["answer"]),
            time,
            name,
            line,
            conversation_of(row_of(record["request"], system)),
        )
        if time < (changed or "") and record.get("kind") != "corrected":
            del by_id[record["id"]]
    return {conversation: (name, line) for *_, name, line, conversation in sorted(by_id.values())}
