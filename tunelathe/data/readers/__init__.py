"""Reads a file's rows with their line numbers, a piece at a time. Types are never guessed, and no byte is replaced."""

import contextlib
import re
from collections.abc import Iterator
from pathlib import PurePosixPath
from typing import IO, Literal

from tunelathe.data.readers.delimited import find_dialect, parse_records, read_lines
from tunelathe.data.readers.json_rows import SAVED_SUFFIX, read_json_rows, saved_rows
from tunelathe.data.readers.tables import Cells, find_table, table_rows
from tunelathe.data.readers.text import File, Row, decoded, text_rows
from tunelathe.errors import InputError

__all__ = ["File", "Format", "file_format", "open_records", "read_rows"]

Format = Literal["saved", "columnar", "workbook", "json", "text", "delimited"]

COLUMNAR_STARTS = (b"PAR1\x15", b"ARROW1\0", b"\xff\xff\xff\xff")
ZIP_START = b"PK\x03\x04"
_NOT_DATA = {
    b"\xd0\xcf\x11\xe0": "is an old .xls workbook, or one with a password. Save it as plain .xlsx or CSV",
    b"%PDF-": "is a PDF. Give its text as a .txt file",
    b"\x1f\x8b": "is compressed. End its name in .gz",
    b"version https://git-lfs": "is a Git LFS pointer, not the data. Run `git lfs pull`",
}
_WEB_PAGE = re.compile(r"\s*<(!doctype html|html)", re.I)
_JSON_START = re.compile(r'\s*(\[\s*)*\{\s*"')


def read_rows(stream: IO[bytes], file: File) -> Iterator[Row]:
    """Read a file's rows, whatever its format."""
    found = file_format(stream, file)
    if found == "saved":
        yield from saved_rows(stream)
    elif found == "columnar":
        from tunelathe.data.readers.columnar import columnar_rows

        yield from columnar_rows(stream, file)
    elif found in ("workbook", "delimited"):
        with open_records(stream, file, found) as records:
            yield from table_rows(find_table(records, file), file, has_separators=found == "delimited")
    else:
        with decoded(stream, file) as (text, head):
            yield from read_json_rows(text, head, file) if found == "json" else text_rows(text, file)


@contextlib.contextmanager
def open_records(stream: IO[bytes], file: File, kind: Format) -> Iterator[Iterator[Cells]]:
    """Every record of a workbook's sheet or of a delimited file, blank or not."""
    if kind == "workbook":
        from tunelathe.data.readers.workbook import open_sheet

        with open_sheet(stream, file) as (records, _):
            yield records
    else:
        with decoded(stream, file) as (text, head):
            yield parse_records(read_lines(text, file), find_dialect(head, file), file.name)


def file_format(stream: IO[bytes], file: File) -> Format:
    """The content decides the format, and the name only between tables and plain text."""
    suffix = PurePosixPath(file.name).suffix.lower()
    magic = stream.read(32)
    stream.seek(0)
    for start, problem in _NOT_DATA.items():
        if magic.startswith(start):
            raise InputError(f"{file.name} {problem}.")
    if suffix == SAVED_SUFFIX:
        return "saved"
    if magic.startswith(COLUMNAR_STARTS) or suffix in (".parquet", ".arrow"):
        return "columnar"
    if magic.startswith(ZIP_START):
        return "workbook"
    with decoded(stream, file) as (_, head):
        if suffix != ".txt" and _WEB_PAGE.match(head):
            raise InputError(f"{file.name} is a web page, not data. Use the address of the raw file.")
    if _JSON_START.match(head) or suffix in (".json", ".jsonl", ".ndjson"):
        if file.source.columns.positions:
            raise InputError(f"{file.name} is JSON, whose keys have no positions. Give its source `columns` by name.")
        return "json"
    return "text" if suffix in (".txt", ".md", ".text") and not _is_table(head, file) else "delimited"


def _is_table(head: str, file: File) -> bool:
    if any(position > 0 for position in file.source.columns.positions):
        return True
    first = head.partition("\n")[0]
    return any(file.names_columns(first.split(separator), 2) for separator in "\t,;|")
