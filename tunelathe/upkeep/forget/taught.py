"""Finds what teachers answered to the rows that hold a text."""

import itertools
import json
from collections.abc import Iterator
from typing import Any

from tunelathe.data.erasing.sources import rows_holding
from tunelathe.data.erasing.texts import as_searched
from tunelathe.data.fetch import source_at
from tunelathe.data.readers import File
from tunelathe.errors import DamagedStoreError, InputError, TransientError
from tunelathe.pipeline.records import RunRecord
from tunelathe.recipe.model import Recipe
from tunelathe.store.store import Store
from tunelathe.upkeep.forget.search import ROWS, Search
from tunelathe.work.step import DATA_FILES, FETCH_DATA


def answers_only_to_them(store: Store, search: Search) -> set[str]:
    """The answers that no other row got."""
    readers = {
        (folder, trace.record.digest(DATA_FILES)): trace.record
        for trace in search.traces
        if trace.erased and FETCH_DATA in trace.record.done
        for folder in trace.named(ROWS)
    }
    found: set[str] = set()
    for (folder, _), record in readers.items():
        if not any(_taught_rows(search, folder)):
            continue
        holding = {as_searched(row) for _, row in search.rows_holding(folder)}
        # A teacher's row lacks its source's other columns, such as `email`, so it is known by its question there.
        source_rows = list(map(as_searched, _source_rows(store, search, record)))
        theirs: set[str] = set()
        others: set[str] = set()
        for row in _taught_rows(search, folder):
            *_, question, answer = row["messages"]
            is_theirs = as_searched(row) in holding or _comes_from(question["content"], source_rows)
            (theirs if is_theirs else others).add(answer["content"])
        found |= theirs - others
    return found - {""}


def answer_in(stored: bytes) -> str | None:
    """The text of an endpoint's or a local teacher's stored answer."""
    try:
        value = json.loads(stored)
    except ValueError:
        return None
    answer = value[1] if isinstance(value, list) else value.get("answer", {})
    content = (answer.get("message") or answer.get("parts") or {}).get("content")
    return content.strip() if isinstance(content, str) else None


def _comes_from(question: str, source_rows: list[str]) -> bool:
    """Whether one of the rows has all its lines. It may have been joined from several columns."""
    lines = [as_searched(line.strip())[1:-1] for line in question.splitlines()]
    return any(all(line in row for line in lines) for row in source_rows)


def _taught_rows(search: Search, folder: str) -> Iterator[dict[str, Any]]:
    """There are none unless a teacher's step wrote the folder."""
    rows = (json.loads(line) for _, lines in search.lines_of(folder) for line in lines)
    return itertools.takewhile(lambda row: "labelled_by" in row, rows)


def _source_rows(store: Store, search: Search, record: RunRecord) -> Iterator[Any]:
    """The rows that hold a text, in those of a run's sources that have a teacher and can be read."""
    folder = record.digest(DATA_FILES)
    data = Recipe.model_validate(record.recipe).data
    for name in search.occurrences(folder):
        is_taught = name.count("/") > 1 and source_at(data, name).teacher
        if not is_taught:
            continue
        try:
            path = store.blobs.verified(store.blobs.listing(folder)[name]["sha256"], name)
            yield from rows_holding(search.texts, path, File(name, source_at(data, name)))
        except (DamagedStoreError, InputError) as error:
            if isinstance(error, TransientError):
                raise
