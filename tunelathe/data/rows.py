"""Reads the files of one source as a stream of rows, and of the examples that those make."""

import contextlib
import itertools
from collections.abc import Generator, Iterator
from pathlib import Path
from typing import Any

from tunelathe.data.example import Example, Rejection
from tunelathe.data.feedback import logged_rows
from tunelathe.data.log_files import is_feedback, is_log, is_requests
from tunelathe.data.readers import File, read_rows
from tunelathe.data.readers.json_rows import SAVED_SUFFIX
from tunelathe.data.shapes import Shaper
from tunelathe.errors import InputError
from tunelathe.recipe.data import Source

_MOST_UNUSABLE_IN_A_ROW = 100_000

SourceRows = Generator[tuple[str, int, Any], None, None]
"""Each row with its file's name and its line."""


def shaped_rows(
    paths: dict[str, Path], source: Source, shaper: Shaper, notices: list[str]
) -> Iterator[Example | Rejection]:
    """The source's examples, and the account of each row that makes none, up to its `max_samples`."""
    rows = (shaper.examples(row, name, line) for name, line, row in source_rows(paths, source, notices))
    unusable = 0
    for row in itertools.islice(itertools.chain.from_iterable(rows), source.max_samples):
        unusable = unusable + 1 if isinstance(row, Rejection) and not row.is_passed_over else 0
        if unusable > _MOST_UNUSABLE_IN_A_ROW:
            raise InputError(f"Over {_MOST_UNUSABLE_IN_A_ROW:,} rows in a row cannot be used, such as {row}.")
        yield row


def source_rows(paths: dict[str, Path], source: Source, notices: list[str], *, is_carried: bool = False) -> SourceRows:
    """The rows of all a source's files. Those of a request log come first."""
    logged = {name: path for name, path in paths.items() if is_feedback(name) or (source.teacher and is_requests(name))}
    yield from logged_rows(logged, source, notices)
    for name, path in paths.items():
        if name in logged:
            continue
        if is_requests(name):
            raise InputError(f"{name} holds replies that nobody has approved. Name the log's folder instead.")
        shown = name.removesuffix(SAVED_SUFFIX)
        with path.open("rb") as stream:
            for line, row in read_rows(stream, File(name, source, notices, is_carried)):
                yield shown, line, row


def looking_at(paths: dict[str, Path], source: Source) -> contextlib.closing[SourceRows]:
    """The rows for a look that may end early. A request log's need none, since their shape is ours."""
    return contextlib.closing(source_rows({name: path for name, path in paths.items() if not is_log(name)}, source, []))
