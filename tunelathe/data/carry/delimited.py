"""Copies a CSV or TSV file with cells added to its lines. Its separator, quotes and line ends stay."""

import csv
import io
import re
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import IO

from tunelathe.data.carry.added import Added, Layout, lines_with
from tunelathe.data.readers.delimited import find_dialect, parse_records, read_lines
from tunelathe.data.readers.tables import Cells
from tunelathe.data.readers.text import File, decoded
from tunelathe.data.sheet_text import guarded_cell, guarded_reply
from tunelathe.data.writers import DELIMITERS, cell_text

_NEEDS_QUOTES = re.compile('[\t\r\n"]')


def can_copy_delimited(stream: IO[bytes], file: File, added: Added, suffix: str) -> bool:
    """Whether the output is of the input's kind, and its added cells can be written in the input's way."""
    with decoded(stream, file) as (_, head):
        dialect = find_dialect(head, file)
    if dialect.get("quoting") == csv.QUOTE_NONE and any(map(_NEEDS_QUOTES.search, _added_texts(added))):
        return False
    is_same_suffix = suffix == PurePosixPath(file.name).suffix.lower()
    return suffix in DELIMITERS and (is_same_suffix or dialect["delimiter"] == DELIMITERS[suffix])


def copy_delimited(stream: IO[bytes], file: File, layout: Layout, added: Added, target: Path) -> None:
    encoding = _encoding(stream, file, added)
    with (
        decoded(stream, file) as (text, head),
        target.open("w", encoding=encoding, errors="backslashreplace", newline="") as output,
    ):
        dialect = find_dialect(head, file)
        delimiter = dialect["delimiter"]
        lines: list[str] = []  # of the record that was read last
        as_read: list[str] = []

        def noted_lines() -> Iterator[str | None]:
            for line in read_lines(text, file):
                lines.append(line or "")
                yield line

        def noted_records() -> Iterator[Cells]:
            for line, cells in parse_records(noted_lines(), dialect, file.name):
                as_read[:] = cells
                yield line, cells
                lines.clear()

        for cells, more in lines_with(noted_records(), layout, added):
            record = "".join(lines)
            body = record.rstrip("\r\n")
            guarded = [guarded_cell(cell, was_text=False) for cell in cells]
            output.write(body if guarded == as_read else _joined(guarded, delimiter))
            if more:
                padding = [""] * (1 + layout.width - len(cells))
                output.write(_joined(padding + [guarded_reply(cell_text(cell)) for cell in more], delimiter))
            output.write(record[len(body) :])


def _joined(cells: list[str], delimiter: str) -> str:
    line = io.StringIO()
    csv.writer(line, delimiter=delimiter).writerow(cells)
    return line.getvalue().removesuffix("\r\n")


def _encoding(stream: IO[bytes], file: File, added: Added) -> str:
    """UTF-8, with the byte order mark that Excel needs unless the file already does without."""
    with decoded(stream, file) as (text, _):
        if text.encoding != "utf-8":
            return "utf-8-sig"
        was_ascii = all(line.isascii() for line in text)
    return "utf-8-sig" if was_ascii and not all(map(str.isascii, _added_texts(added))) else "utf-8"


def _added_texts(added: Added) -> Iterator[str]:
    return (cell_text(cell) for cells in added.cells() for cell in cells)
