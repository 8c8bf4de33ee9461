"""Writes new JSON files, CSV files and worksheets as streams. In what a spreadsheet opens, text stays text."""

import contextlib
import csv
import datetime
import io
import math
import re
import shutil
import tempfile
import zipfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any, NamedTuple
from xml.sax.saxutils import escape, quoteattr

from tunelathe.data.values import JsonNumber, carried_json, shown_json
from tunelathe.errors import InputError

DELIMITERS = {".csv": ",", ".tsv": "\t"}
GRID_SUFFIXES = (*DELIMITERS, ".xlsx")
_SUFFIXES = (".jsonl", ".json", *GRID_SUFFIXES, ".parquet")
_SHEET_DIGITS = 15
SHEET_ROWS = 1_048_576
SHEET_COLUMNS = 16_384
CELL_CHARACTERS = 32_767

_CELL = r"\b[A-Za-z]{1,3}\$?\d+\b"
_RUNS = re.compile(
    r"'[#!]|[|\]][^|\]]*!\S"  # a link to a program or another file
    r"|(?<![\w.])[^\W\d][\w.]*+\((?!([^\W\d]| )+\))"  # a call, unless its bracket holds only words, as in item(s)
    # With a space before its bracket, a call follows an operator, and takes a text, a cell, a call or nothing.
    rf"""|[-=+@*/^&<>(,;{{]\s*+[^\W\d][\w.]*+\s++\((\)|[^()]*?(["(]|{_CELL}|\b[A-Z]+:[A-Z]+\b))"""
)
_TERMS = re.compile(rf"""([-+@*/^&<>=%().,:$\s\d]|{_CELL}|"[^"]*")++""")
_COMPUTES = re.compile(rf"""[\d%)"]\s*+[-+*/^&<>=]|{_CELL}""")
_NOT_XML = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]|_(?=x[0-9A-Fa-f]{4}_)")


class Line(NamedTuple):
    """One row of a grid."""

    carried: list[Any]
    added: list[Any]


# Each gives its rows again at every call, since a file's columns and encoding are settled before it is written.
Rows = Callable[[], Iterator[dict[str, Any]]]
Lines = Callable[[], Iterator[Line]]


def check_suffix(path: Path) -> None:
    if path.suffix.lower() not in _SUFFIXES:
        raise InputError(f"The suffix of {path.name} names no format. Use one of {', '.join(_SUFFIXES)}.")


def write_grid(path: Path, suffix: str, lines: Lines, *, was_text: bool = True) -> None:
    """Write rows whose cells go by position. `was_text` is false for a CSV file's cells."""
    if suffix == ".xlsx":
        return _write_workbook(path, lines)
    is_ascii = all(cell_text(cell).isascii() for line in lines() for cell in (*line.carried, *line.added))
    # Excel reads UTF-8 only after a byte order mark, which some scripts trip on.
    with path.open("w", encoding="utf-8" if is_ascii else "utf-8-sig", errors="backslashreplace", newline="") as file:
        writer = csv.writer(file, delimiter=DELIMITERS[suffix])
        for carried, added in lines():
            cells = [guarded(text, was_text=was_text) for text in map(cell_text, carried)]
            writer.writerow(cells + [guarded(cell_text(cell), is_reply=True) for cell in added])
    return None


def cell_text(value: Any) -> str:
    """A cell as text. A list or an object becomes its JSON."""
    if isinstance(value, str):
        return value
    shown = value if isinstance(value, dict | list) else shown_json(value)
    return "" if shown is None else shown if isinstance(shown, str) else carried_json(shown)


def write_json_rows(path: Path, rows: Rows, wrapper: tuple[str, str] | None) -> None:
    """Write a row on each line, or a list of them between the two texts of `wrapper`."""
    # Half of a surrogate pair is written as the escape that it was read from.
    with path.open("w", encoding="utf-8", errors="backslashreplace", newline="\n") as file:
        if wrapper:
            file.write(wrapper[0])
            file.writelines((",\n" if at else "[\n") + carried_json(row) for at, row in enumerate(rows()))
            file.write(f"\n]{wrapper[1]}\n")
        else:
            file.writelines(carried_json(row) + "\n" for row in rows())


def _write_workbook(path: Path, lines: Lines) -> None:
    """openpyxl makes all but the sheet, whose rows it would keep in a named file in the temporary folder."""
    import openpyxl

    book = openpyxl.Workbook()
    book.worksheets[0].append([datetime.date.max, datetime.datetime.max])  # which makes the styles 1 and 2
    book.save(frame := io.BytesIO())
    with zipfile.ZipFile(frame) as parts, zipfile.ZipFile(path, "w") as written:
        for part in parts.infolist():
            with new_part(written, part, path.parent) as new:
                new.writelines(_sheet_xml(lines) if part.filename.endswith("/sheet1.xml") else [parts.read(part)])


def _sheet_xml(lines: Lines) -> Iterator[bytes]:
    yield b'<worksheet xmlns="http://schemas.openxmlformats.org/spreadsheetml/2006/main"><sheetData>'
    for line, (carried, added) in enumerate(lines(), 1):
        cells = (_sheet_cell(value, line, column) for column, value in enumerate((*carried, *added), 1))
        yield b'<row r="%d">%b</row>' % (line, b"".join(cells))
    yield b"</sheetData></worksheet>"


def _sheet_cell(value: Any, line: int, column: int) -> bytes:
    """A number or a date that a worksheet holds exactly, or else text."""
    from openpyxl.utils.datetime import to_excel

    typed = shown_json(value) if isinstance(value, JsonNumber) else getattr(value, "typed", value)
    if isinstance(typed, datetime.date) and typed.year >= 1900 and not getattr(typed, "tzinfo", None):
        days = to_excel(typed)  # type: ignore[no-untyped-call]
        return cell_xml(days, line, column, "2" if isinstance(typed, datetime.datetime) else "1")
    is_whole = isinstance(typed, int) and abs(typed) < 10**_SHEET_DIGITS
    is_exact = is_whole or (isinstance(typed, float) and math.isfinite(typed))
    return cell_xml(typed if is_exact else cell_text(value) or None, line, column)


def guarded(text: str, *, is_reply: bool = False, was_text: bool = True) -> str:
    """Text for a CSV file, with a ' before it if a spreadsheet would run it. A bullet or a mention runs nothing.

    A reply gets one before mere arithmetic too. A user's cell does not, so that +1-555-0100 stays.
    Without `was_text` it is a CSV file's own cell, where a formula that calls nothing stays too.
    """
    bare = text.lstrip()
    if not bare.startswith(("=", "+", "-", "@")):
        return text
    is_arithmetic = is_reply and _TERMS.fullmatch(bare) and _COMPUTES.search(bare)
    becomes_formula = was_text and bare.startswith("=")
    return f"'{text}" if is_arithmetic or becomes_formula or _RUNS.search(bare) else text


def cell_xml(value: str | float | None, line: int, column: int, style: str | None = None, prefix: str = "") -> bytes:
    """A worksheet's cell, whose text is never a formula. `prefix` is that of the sheet's elements, such as `x:`."""
    from openpyxl.utils.cell import get_column_letter

    if value is None:
        return b""
    if line > SHEET_ROWS or column > SHEET_COLUMNS or len(str(value)) > CELL_CHARACTERS:
        raise too_large(line)
    x = prefix
    if isinstance(value, str):
        text = escape(_NOT_XML.sub(lambda found: f"_x{ord(found[0]):04X}_", value), {"\r": "&#13;"})
        rest = f' t="inlineStr"><{x}is><{x}t xml:space="preserve">{text}</{x}t></{x}is>'
    else:
        rest = f' t="b"><{x}v>{value:d}</{x}v>' if isinstance(value, bool) else f"><{x}v>{value!r}</{x}v>"
    styled = f" s={quoteattr(style)}" if style else ""
    return f'<{x}c r="{get_column_letter(column)}{line}"{styled}{rest}</{x}c>'.encode("ascii", "xmlcharrefreplace")


@contextlib.contextmanager
def new_part(book: zipfile.ZipFile, like: zipfile.ZipInfo, folder: Path) -> Iterator[IO[bytes]]:
    """A part to write. It waits in a file that has no name, so that a kill leaves no rows behind."""
    with tempfile.TemporaryFile(dir=folder) as content:
        yield content
        part = zipfile.ZipInfo(like.filename, like.date_time)
        part.compress_type = zipfile.ZIP_DEFLATED
        part.file_size = content.tell()  # which decides whether it needs ZIP64
        content.seek(0)
        with book.open(part, "w") as stored:
            shutil.copyfileobj(content, stored)


def too_large(line: int) -> InputError:
    return InputError(
        f"Row {line:,} does not fit in a worksheet, which holds {SHEET_ROWS:,} rows, {SHEET_COLUMNS:,} columns and "
        f"{CELL_CHARACTERS:,} characters in a cell. The replies are stored: give another suffix."
    )
