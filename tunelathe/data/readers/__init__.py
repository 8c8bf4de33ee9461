"""Reads a file's rows with their line numbers, a piece at a time. Types are never guessed, and no byte is replaced."""

import re
from collections.abc import Iterator
from pathlib import PurePosixPath
from typing import IO

from tunelathe.data.readers.json_rows import SAVED_SUFFIX, read_json_rows, saved_rows
from tunelathe.data.readers.tables import delimited_rows
from tunelathe.data.readers.text import File, Row, decoded, text_rows
from tunelathe.errors import InputError

__all__ = ["File", "read_rows"]

_NOT_DATA = {
    b"\xd0\xcf\x11\xe0": "is an old .xls workbook, or one with a password. Save it as plain .xlsx or CSV",
    b"%PDF-": "is a PDF. Give its text as a .txt file",
    b"\x1f\x8b": "is compressed. End its name in .gz",
    b"version https://git-lfs": "is a Git LFS pointer, not the data. Run `git lfs pull`",
}
_WEB_PAGE = re.compile(r"\s*<(!doctype html|html)", re.I)
_JSON_START = re.compile(r'\s*(\[\s*)*\{\s*"')


def read_rows(stream: IO[bytes], file: File) -> Iterator[Row]:
    """Read a file's rows. The content decides the format, and the name only between tables and plain text."""
    suffix = PurePosixPath(file.name).suffix.lower()
    magic = stream.read(32)
    stream.seek(0)
    for start, problem in _NOT_DATA.items():
        if magic.startswith(start):
            raise InputError(f"{file.name} {problem}.")
    if suffix == SAVED_SUFFIX:
        yield from saved_rows(stream)
    elif magic.startswith((b"PAR1\x15", b"ARROW1\0", b"\xff\xff\xff\xff")) or suffix in (".parquet", ".arrow"):
        from tunelathe.data.readers.columnar import columnar_rows

        yield from columnar_rows(stream, file, magic)
    elif magic.startswith(b"PK\x03\x04"):
        from tunelathe.data.readers.workbook import workbook_rows

        yield from workbook_rows(stream, file)
    else:
        with decoded(stream, file) as (text, head):
            if suffix != ".txt" and _WEB_PAGE.match(head):
                raise InputError(f"{file.name} is a web page, not data. Use the address of the raw file.")
            if _JSON_START.match(head) or suffix in (".json", ".jsonl", ".ndjson"):
                yield from read_json_rows(text, head, file)
            elif suffix in (".txt", ".md", ".text") and not _has_header(head, file):
                yield from text_rows(text, file)
            else:
                yield from delimited_rows(text, head, file)


def _has_header(head: str, file: File) -> bool:
    first = head.partition("\n")[0]
    return any(file.names_columns(first.split(separator), 2) for separator in "\t,;|")
