"""xlsx workbooks. A cell becomes the text that it shows, and a date its ISO spelling."""

import datetime
import itertools
import re
import warnings
import zipfile
from collections.abc import Iterator
from typing import IO, Any

import openpyxl
from openpyxl.utils.escape import unescape

from tunelathe.data.example import RowError
from tunelathe.data.readers.tables import HEADER_WITHIN, Cells, filled_rows, find_header, table_rows
from tunelathe.data.readers.text import File, Row
from tunelathe.download.archives import Budget
from tunelathe.errors import InputError, suggestion

_FIXED = re.compile(r"(#,##)?(0+)(?:\.(0+))?(%?)")


def workbook_rows(stream: IO[bytes], file: File) -> Iterator[Row]:
    try:
        with zipfile.ZipFile(stream) as parts:
            Budget(file.name).expect(sum(part.file_size for part in parts.infolist()))
        with warnings.catch_warnings(action="ignore"):  # about styles and extensions, which hold no rows
            book = openpyxl.load_workbook(stream, read_only=True, data_only=True)
        yield from table_rows(_records(_choose_sheet(book, file)), file)
    except (zipfile.BadZipFile, KeyError, ValueError, SyntaxError, OSError) as error:
        raise InputError(
            f"{file.name} is not a sound xlsx workbook ({error}). Save it again; an archive's name must end in .zip."
        ) from None


def _choose_sheet(book: Any, file: File) -> Any:
    sheets = {sheet.title: sheet for sheet in book.worksheets}
    if name := file.source.sheet:
        if name not in sheets:
            raise InputError(f"{file.name} has no sheet '{name}'. {suggestion(name, sheets)}")
        return sheets[name]
    visible = [name for name, sheet in sheets.items() if sheet.sheet_state == "visible"]
    tops = {name: list(itertools.islice(filled_rows(_records(sheets[name])), HEADER_WITHIN)) for name in visible}
    filled = [name for name, top in tops.items() if top]
    fitting = [name for name in filled if find_header(tops[name], file)[1]] or filled
    if len(fitting) > 1:
        raise InputError(f"{file.name} has rows on the sheets {', '.join(fitting)}. Name one with `sheet`.")
    if len(filled) > 1:
        file.notices.append(f"{file.name}: read the sheet '{fitting[0]}', and skipped the others.")
    return sheets[fitting[0]] if fitting else book.worksheets[0]


def _records(sheet: Any) -> Iterator[Cells]:
    sheet.reset_dimensions()  # some programs declare a size that leaves rows out
    for line, cells in enumerate(sheet.iter_rows(), 1):
        yield line, [_shown(cell) for cell in cells]


def _shown(cell: Any) -> str | RowError:
    value = cell.value
    if cell.data_type == "e":
        return RowError(f"the cell {cell.coordinate} holds the error {value}")
    if value is None or isinstance(value, str):
        return str(unescape(value or ""))
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, datetime.datetime) and value.time() == datetime.time():
        return value.date().isoformat()
    if not isinstance(value, int | float):
        return str(value)
    if fixed := _FIXED.fullmatch(cell.number_format):
        grouped, digits, decimals, percent = fixed.groups("")
        width = len(digits) + (len(decimals) + 1 if decimals else 0)
        return f"{value * (100 if percent else 1):0{width}{',' if grouped else ''}.{len(decimals)}f}{percent}"
    return str(value) if isinstance(value, int) else f"{value:.15g}"
