"""xlsx workbooks. A cell becomes the text that it shows, and a date or a time its ISO spelling."""

import datetime
import decimal
import io
import itertools
import re
import warnings
import zipfile
from collections.abc import Iterator
from typing import IO, Any
from xml.etree import ElementTree

import openpyxl
from openpyxl.utils.cell import coordinate_to_tuple
from openpyxl.utils.escape import unescape

from tunelathe.data.example import RowError
from tunelathe.data.readers.tables import HEADER_WITHIN, Cells, filled_rows, find_header, table_rows
from tunelathe.data.readers.text import File, Row
from tunelathe.download.archives import Budget
from tunelathe.errors import InputError, suggestion

_MOST_ROWS = 2**20
_MOST_GROWTH = 200  # its shared texts are all held in memory
_FIXED = re.compile(r"(#,##)?(0+)(?:\.(0+))?(%?)")
_CHANGES_LOOKS = re.compile("[0#?]")


def workbook_rows(stream: IO[bytes], file: File) -> Iterator[Row]:
    try:
        budget = Budget(file.name, _MOST_GROWTH)
        budget.take_in(size := stream.seek(0, io.SEEK_END))
        with zipfile.ZipFile(stream) as parts:
            budget.expect(sum(part.file_size for part in parts.infolist()))
        with warnings.catch_warnings(action="ignore"):  # about styles and extensions, which hold no rows
            book = openpyxl.load_workbook(stream, read_only=True, data_only=True)
        yield from table_rows(_within_budget(_completed(_choose_sheet(book, file), file), size, file), file)
    except (zipfile.BadZipFile, KeyError, ValueError, SyntaxError, OSError) as error:
        raise InputError(
            f"{file.name} is not a sound xlsx workbook ({error}). Save it again; an archive's name must end in .zip."
        ) from None


def _within_budget(records: Iterator[Cells], size: int, file: File) -> Iterator[Cells]:
    """Pass rows on while their text stays within the limit. Many cells can share one long text."""
    budget = Budget(file.name)
    budget.take_in(size)
    for line, cells in records:
        budget.spend(sum(len(cell) for cell in cells if isinstance(cell, str)))
        yield line, cells


def _choose_sheet(book: Any, file: File) -> Any:
    sheets = {sheet.title: sheet for sheet in book.worksheets}
    if name := file.source.sheet:
        if name not in sheets:
            raise InputError(f"{file.name} has no sheet '{name}'. {suggestion(name, sheets)}")
        return sheets[name]
    visible = [name for name, sheet in sheets.items() if sheet.sheet_state == "visible"]
    tops = {name: list(itertools.islice(filled_rows(_records(sheets[name], {})), HEADER_WITHIN)) for name in visible}
    filled = [name for name, top in tops.items() if top]
    fitting = [name for name in filled if find_header(tops[name], file)[1]] or filled
    if len(fitting) > 1:
        raise InputError(f"{file.name} has rows on the sheets {', '.join(fitting)}. Name one with `sheet`.")
    if len(filled) > 1:
        file.notices.append(f"{file.name}: read the sheet '{fitting[0]}', and skipped the others.")
    return sheets[fitting[0]] if fitting else book.worksheets[0]


def _completed(sheet: Any, file: File) -> Iterator[Cells]:
    """Fill in what openpyxl's stream leaves out.

    A cell merged downwards counts in each of its rows, and a formula that was never computed spoils its row.
    """
    merged, uncomputed = _hidden_facts(sheet)
    formats: dict[str, str] = {}
    spanning: list[tuple[int, int, Any]] = []
    for line, cells in _records(sheet, formats):
        for column, coordinate in uncomputed.get(line, ()):
            cells[column - 1] = RowError(f"the formula in {coordinate} has no value; open the workbook and save it")
        spanning = [span for span in spanning if span[1] >= line]
        if any(cells):  # else the whole row is merged with the one above
            for column, _, value in spanning:
                cells += [""] * (column - len(cells))
                cells[column - 1] = value
        spanning += [(column, last, cells[column - 1]) for column, last in merged.get(line, ()) if column <= len(cells)]
        yield line, cells
    for style, coordinate in list(formats.items())[:3]:
        file.notices.append(
            f"{file.name}: numbers in the format {style}, first {coordinate}, are read without it. "
            "To keep how they look, save the sheet as CSV."
        )


def _hidden_facts(sheet: Any) -> tuple[dict[int, list[tuple[int, int]]], dict[int, list[tuple[int, str]]]]:
    """By row: the column and last row of merged cells, and formulas without a value. openpyxl's stream omits both."""
    merged: dict[int, list[tuple[int, int]]] = {}
    uncomputed: dict[int, list[tuple[int, str]]] = {}
    with sheet._get_source() as source:
        for _, element in ElementTree.iterparse(source):
            tag = element.tag.rpartition("}")[2]
            if tag == "mergeCell":
                corners = element.attrib["ref"].split(":")
                (first, column), (last, _) = map(coordinate_to_tuple, (corners[0], corners[-1]))
                merged.setdefault(first, []).append((column, last))
            elif tag == "c" and len(element) and element[0].tag.endswith("}f") and (at := element.get("r")):
                if element.get("t") != "str" and not element.findtext("{*}v"):
                    row, column = coordinate_to_tuple(at)
                    uncomputed.setdefault(row, []).append((column, at))
            elif tag == "row":
                element.clear()
    return merged, uncomputed


def _records(sheet: Any, formats: dict[str, str]) -> Iterator[Cells]:
    """Read a sheet's rows as text. `formats` gets those that were not applied, each with its first cell."""
    sheet.reset_dimensions()  # some programs declare a size that leaves rows out
    for line, cells in enumerate(sheet.iter_rows(), 1):
        if line > _MOST_ROWS:
            raise ValueError(f"a row is numbered beyond {_MOST_ROWS:,}, the last that a sheet can have")
        yield line, [_shown(cell, formats) for cell in cells]


def _shown(cell: Any, formats: dict[str, str]) -> str | RowError:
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
    style = cell.number_format.partition(";")[0] if value > 0 else cell.number_format
    if fixed := _FIXED.fullmatch(style):
        grouped, digits, decimals, percent = fixed.groups("")
        width = len(digits) + (len(decimals) + 1 if decimals else 0)
        with decimal.localcontext(rounding=decimal.ROUND_HALF_UP):
            number = decimal.Decimal(f"{value:.15g}") * (100 if percent else 1)
            return f"{number:0{width}{',' if grouped else ''}.{len(decimals)}f}{percent}"
    if _CHANGES_LOOKS.search(style):
        formats.setdefault(cell.number_format, cell.coordinate)
    return str(value) if isinstance(value, int) else f"{value:.15g}"
