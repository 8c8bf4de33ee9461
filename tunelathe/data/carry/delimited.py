"""Copies a CSV or TSV file with cells added to its lines. Its separator, quotes and line ends stay."""

import csv
import io
import re
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import IO

from tunelathe.data.carry.added import Added, Layout, lines_with
from tunelathe.data.readers.delimited import find_dialect, parse_records, read_lines
from tunelathe.data.readers.text import File, decoded
from tunelathe.data.writers import DELIMITERS, cell_text, guarded

_NEEDS_QUOTES = re.compile('[\t\r\n"]')


def copy_delimited(stream: IO[bytes], file: File, layout: Layout, added: Added, target: Path, suffix: str) -> bool:
    """Copy it, if the output is of its kind and the added cells can be written in its way. Returns whether it was."""
    with decoded(stream, file) as (text, head):
        dialect = find_dialect(head, file)
        delimiter = dialect["delimiter"]
        is_same_kind = suffix == PurePosixPath(file.name).suffix.lower() or delimiter == DELIMITERS[suffix]
        lacks_quotes = dialect.get("quoting") == csv.QUOTE_NONE and any(map(_NEEDS_QUOTES.search, _added_texts(added)))
        if lacks_quotes or not is_same_kind:
            return False
        # Excel needs a byte order mark, unless the file already does without one.
        stops_being_ascii = all(map(str.isascii, text)) and not all(map(str.isascii, _added_texts(added)))
        encoding = "utf-8-sig" if stops_being_ascii or text.encoding != "utf-8" else "utf-8"
    lines: list[str] = []  # of the record that was read last

    def noted(line: str | None) -> str | None:
        lines.append(line or "")
        return line

    with (
        decoded(stream, file) as (text, _),
        target.open("w", encoding=encoding, errors="backslashreplace", newline="") as output,
    ):
        records = parse_records(map(noted, read_lines(text, file)), dialect, file.name)
        for cells, more in lines_with(records, layout, added):
            record = "".join(lines)
            lines.clear()
            body = record.rstrip("\r\n")
            is_renamed = layout.renamed and more is added.names
            safe = [guarded(cell, was_text=False) for cell in cells]
            output.write(_joined(safe, delimiter) if is_renamed or safe != cells else body)
            if more:
                padding = [""] * (1 + layout.width - len(cells))
                output.write(_joined(padding + [guarded(cell_text(cell), is_reply=True) for cell in more], delimiter))
            output.write(record[len(body) :])
    return True


def _joined(cells: list[str], delimiter: str) -> str:
    line = io.StringIO()
    csv.writer(line, delimiter=delimiter).writerow(cells)
    return line.getvalue().removesuffix("\r\n")


def _added_texts(added: Added) -> Iterator[str]:
    return (cell_text(cell) for cells in added.cells() for cell in cells)
