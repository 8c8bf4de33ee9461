"""Writes rows in the format that a file's suffix names, as a stream. In a spreadsheet, text stays text."""

import csv
import itertools
import json
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from tunelathe.destinations import writing_output
from tunelathe.errors import InputError

Rows = Callable[[], Iterator[dict[str, Any]]]
"""Gives the rows again at each call, since a table's columns must be known before its first row is written."""

_FORMULA = re.compile(r"\s*[=+\-@]|[\t\r]")
_NUMBER = re.compile(r"[+-]?\d*\.?\d+")
_NOT_XML = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ufffe\uffff]")
_SHEET_ROWS, _CELL_CHARACTERS, _SHEET_DIGITS = 1_048_575, 32_767, 15
_ROWS_AT_ONCE = 1024


def check_writable(path: Path) -> None:
    if path.suffix.lower() not in _WRITERS:
        raise InputError(f"The suffix of {path.name} names no format. Use one of {', '.join(_WRITERS)}.")


def write_table(path: Path, rows: Rows) -> None:
    with writing_output(path, "predict") as partial:
        _WRITERS[path.suffix.lower()](partial, rows)


def _write_jsonl(path: Path, rows: Rows) -> None:
    with path.open("w", encoding="utf-8", newline="\n") as file:
        file.writelines(json.dumps(row, ensure_ascii=False) + "\n" for row in rows())


def _write_json(path: Path, rows: Rows) -> None:
    with path.open("w", encoding="utf-8", newline="\n") as file:
        file.writelines((",\n" if at else "[\n") + json.dumps(row, ensure_ascii=False) for at, row in enumerate(rows()))
        file.write("\n]\n")


def _write_delimited(path: Path, rows: Rows, dialect: str) -> None:
    def cell(value: Any) -> str:
        text = _text(value) or ""
        return f"'{text}" if isinstance(value, str) and _FORMULA.match(text) and not _NUMBER.fullmatch(text) else text

    names = list(_types(rows))
    is_ascii = all(json.dumps(row, ensure_ascii=False).isascii() for row in rows())
    # Excel reads UTF-8 only after a byte order mark, which some scripts trip on.
    with path.open("w", encoding="utf-8" if is_ascii else "utf-8-sig", newline="") as file:
        lines = itertools.chain([names], (map(row.get, names) for row in rows()))
        csv.writer(file, dialect).writerows(map(cell, line) for line in lines)


def _write_workbook(path: Path, rows: Rows) -> None:
    import openpyxl
    from openpyxl.cell import WriteOnlyCell

    def cell(value: Any) -> Any:
        if value is None or isinstance(value, float) or (isinstance(value, int) and abs(value) < 10**_SHEET_DIGITS):
            return value
        text = WriteOnlyCell(sheet, _NOT_XML.sub(lambda found: f"_x{ord(found[0]):04X}_", _text(value) or ""))
        text.data_type = "s"  # openpyxl takes text that starts with = for a formula
        return text

    for number, row in enumerate(rows(), 1):
        if number > _SHEET_ROWS or any(len(_text(value) or "") > _CELL_CHARACTERS for value in row.values()):
            raise InputError(
                f"Row {number:,} does not fit in a worksheet, which holds {_SHEET_ROWS:,} rows and "
                f"{_CELL_CHARACTERS:,} characters in a cell. The replies are stored: give another suffix."
            )
    book, names = openpyxl.Workbook(write_only=True), list(_types(rows))
    sheet = book.create_sheet()
    for line in itertools.chain([names], (map(row.get, names) for row in rows())):
        sheet.append([cell(value) for value in line])
    book.save(path)


def _write_parquet(path: Path, rows: Rows) -> None:
    import pyarrow as pa
    import pyarrow.parquet as pq

    kept: dict[tuple[type, ...], Any] = {(bool,): pa.bool_(), (int,): pa.int64(), (float,): pa.float64()}
    types = {name: kept.get(tuple(found)) for name, found in _types(rows).items()}
    schema, waiting = pa.schema({name: kind or pa.string() for name, kind in types.items()}), rows()
    with pq.ParquetWriter(path, schema) as file:
        while batch := list(itertools.islice(waiting, _ROWS_AT_ONCE)):
            cells = {n: [row.get(n) if kind else _text(row.get(n)) for row in batch] for n, kind in types.items()}
            file.write_table(pa.table(cells, schema))


def _types(rows: Rows) -> dict[str, set[type]]:
    """Every column, with the types of its values. A whole number that needs over 64 bits counts as text."""
    found: dict[str, set[type]] = {}
    for row in rows():
        for name, value in row.items():
            kind = str if isinstance(value, int) and abs(value) >= 2**63 else type(value)
            found.setdefault(name, set()).update(() if value is None else [kind])
    return found


def _text(value: Any) -> str | None:
    return value if value is None or isinstance(value, str) else json.dumps(value, ensure_ascii=False)


_WRITERS: dict[str, Callable[[Path, Rows], None]] = {
    ".jsonl": _write_jsonl,
    ".json": _write_json,
    ".csv": lambda path, rows: _write_delimited(path, rows, "excel"),
    ".tsv": lambda path, rows: _write_delimited(path, rows, "excel-tab"),
    ".xlsx": _write_workbook,
    ".parquet": _write_parquet,
}
