"""Writes a new JSON file, CSV file or workbook of rows, as a stream. In a spreadsheet, text stays text."""

import csv
import datetime
import io
import math
import zipfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from tunelathe.data.sheet_text import cell_xml, guarded, new_part
from tunelathe.data.values import JsonNumber, carried_json, shown_json
from tunelathe.errors import InputError

DELIMITERS = {".csv": ",", ".tsv": "\t"}
GRID_SUFFIXES = (*DELIMITERS, ".xlsx")
_SUFFIXES = (".jsonl", ".json", *GRID_SUFFIXES, ".parquet")
_SHEET_DIGITS = 15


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
