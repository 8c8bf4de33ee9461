"""xlsx workbooks. A cell becomes the text that it shows, and a date or a time its ISO spelling."""

import datetime
import io
import itertools
import warnings
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, Any
from xml.etree import ElementTree

import openpyxl
from openpyxl.utils.cell import coordinate_to_tuple
from openpyxl.utils.escape import unescape

from tunelathe.data.example import RowError
from tunelathe.data.readers.number_formats import shown_number
from tunelathe.data.readers.tables import HEADER_WITHIN, Cells, filled_rows, find_header
from tunelathe.data.readers.text import File
from tunelathe.download.archives import Budget
from tunelathe.errors import InputError, suggestion

_MOST_ROWS = 2**20
_MOST_GROWTH = 200  # its shared texts are all held in memory


class TypedCell(str):
    """The text of a carried cell that holds a number or a truth value."""

    typed: Any


@contextmanager
def open_sheet(stream: IO[bytes], file: File) -> Iterator[tuple[Iterator[Cells], str]]:
    """Every record of the sheet that is read, and the name of that sheet's part in the archive."""
    try:
        size = stream.seek(0, io.SEEK_END)
        with zipfile.ZipFile(stream) as parts:
            Budget(file.name, size, _MOST_GROWTH).expect(sum(part.file_size for part in parts.infolist()))
        with warnings.catch_warnings(action="ignore"):  # about styles and extensions, which hold no rows
            book = openpyxl.load_workbook(stream, read_only=True, data_only=True)
        sheet = _choose_sheet(book, file)
        yield _completed(sheet, file, Budget(file.name, size)), sheet._worksheet_path
    except (zipfile.BadZipFile, KeyError, ValueError, SyntaxError, OSError) as error:
        if isinstance(error, OSError) and error.errno:
            raise  # the disk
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
    tops = {name: list(itertools.islice(filled_rows(_records(sheets[name], file)), HEADER_WITHIN)) for name in visible}
    filled = [name for name, top in tops.items() if top]
    fitting = [name for name in filled if find_header(tops[name], file)[1]] or filled
    if len(fitting) > 1:
        raise InputError(f"{file.name} has rows on the sheets {', '.join(fitting)}. Name one with `sheet`.")
    if len(filled) > 1:
        file.notices.append(f"{file.name}: read the sheet '{fitting[0]}', and skipped the others.")
    return sheets[fitting[0]] if fitting else book.worksheets[0]


def _completed(sheet: Any, file: File, budget: Budget) -> Iterator[Cells]:
    """Fill in what openpyxl's stream leaves out.

    A cell merged downwards counts in each of its rows, and a formula that was never computed spoils its row.
    """
    merged, uncomputed = _hidden_facts(sheet)
    spanning: list[tuple[int, int, Any]] = []
    for line, cells in _records(sheet, file):
        for column, coordinate, formula in uncomputed.get(line, ()):
            fault = RowError(f"the formula in {coordinate} has no value; open the workbook and save it")
            cells[column - 1] = f"={formula}" if file.is_carried else fault
        spanning = [span for span in spanning if span[1] >= line]
        if any(cells):  # else the whole row is merged with the one above
            for column, _, value in spanning:
                cells += [""] * (column - len(cells))
                cells[column - 1] = value
        spanning += [(column, last, cells[column - 1]) for column, last in merged.get(line, ()) if column <= len(cells)]
        budget.spend(sum(len(cell) for cell in cells if isinstance(cell, str)))  # many cells can share one long text
        yield line, cells


def _hidden_facts(sheet: Any) -> tuple[dict[int, list[tuple[int, int]]], dict[int, list[tuple[int, str, str]]]]:
    """By row: the column and last row of merged cells, and formulas without a value. openpyxl's stream omits both."""
    merged: dict[int, list[tuple[int, int]]] = {}
    uncomputed: dict[int, list[tuple[int, str, str]]] = {}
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
                    uncomputed.setdefault(row, []).append((column, at, element[0].text or ""))
            elif tag == "row":
                element.clear()
    return merged, uncomputed


def _records(sheet: Any, file: File) -> Iterator[Cells]:
    """Read a sheet's rows as text."""
    read = _carried if file.is_carried else _shown
    sheet.reset_dimensions()  # some programs declare a size that leaves rows out
    for line, cells in enumerate(sheet.iter_rows(), 1):
        if line > _MOST_ROWS:
            raise ValueError(f"a row is numbered beyond {_MOST_ROWS:,}, the last that a sheet can have")
        yield line, [read(cell) for cell in cells]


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
    shown = shown_number(value, cell.number_format)
    if shown is None:
        return RowError(f"the number format of {cell.coordinate} cannot be read as shown; save the sheet as CSV")
    return shown


def _carried(cell: Any) -> str:
    """A cell for a file that has no number formats. A number is never rounded, and a code keeps its leading zeros."""
    value = cell.value
    shown = _shown(cell)
    if not isinstance(value, int | float):
        return str(value) if isinstance(shown, RowError) else shown
    is_padded = "00" in cell.number_format.partition(".")[0]
    if is_padded and isinstance(shown, str) and shown.isdecimal() and int(shown) == value:
        return shown
    text = TypedCell(shown if isinstance(value, bool) else repr(value))
    text.typed = value
    return text
