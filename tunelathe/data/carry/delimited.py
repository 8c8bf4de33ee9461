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
from tunelathe.data.sheet_text import guarded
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

        def noted_lines() -> Iterator[str | None]:
            for line in read_lines(text, file):
                lines.append(line or "")
                yield line

        for cells, more in lines_with(parse_records(noted_lines(), dialect, file.name), layout, added):
            record = "".join(lines)
            lines.clear()
            body = record.rstrip("\r\n")
            is_renamed = layout.renamed and more is added.names
            output.write(_joined(cells, delimiter) if is_renamed else body)
            if more:
                padding = [""] * (1 + layout.width - len(cells))
                output.write(_joined(padding + [guarded(cell_text(cell), is_reply=True) for cell in more], delimiter))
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
