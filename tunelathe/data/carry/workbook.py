"""Copies a workbook with cells added to one sheet.

Only the added cells are written. All else is copied as bytes, since loading a workbook and saving it again holds it
in memory, and loses its charts and what its formulas have computed.
"""

import shutil
import zipfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, Any
from xml.dom import minidom

from openpyxl.packaging.relationship import get_dependents
from openpyxl.utils.cell import get_column_letter, range_boundaries
from openpyxl.worksheet.cell_range import CellRange

from tunelathe.data.carry.added import Added, Layout, added_cells
from tunelathe.data.carry.sheet_xml import SheetRange, SheetRow, scan_sheet
from tunelathe.data.readers.text import File
from tunelathe.data.readers.workbook import open_sheet
from tunelathe.data.writers import SHEET_COLUMNS, cell_text, cell_xml, new_part, too_large

_BYTES_AT_ONCE = 2**20

Edit = tuple[int, int, bytes]
"""The start and end of some bytes, and the XML that takes their place."""


def copy_workbook(stream: IO[bytes], file: File, layout: Layout, added: Added, target: Path) -> None:
    with open_sheet(stream, file) as (_, sheet):
        pass
    with zipfile.ZipFile(stream) as book, zipfile.ZipFile(target, "w") as copy:
        with book.open(sheet) as xml:
            editor = _Editor(scan_sheet(xml), layout, added)
        tables = _table_parts(book, sheet)
        for part in book.infolist():
            with book.open(part) as old, new_part(copy, part, target.parent) as new:
                if part.filename == sheet:
                    with book.open(part) as xml:
                        _splice(old, editor.edits(scan_sheet(xml)), new)
                elif part.filename in tables:
                    new.write(editor.widened_table(old.read()))
                else:
                    shutil.copyfileobj(old, new)


class _Editor:
    """Decides what changes in a sheet. The added columns follow the last that holds anything, from the header down."""

    def __init__(self, sheet: Iterable[SheetRow | SheetRange], layout: Layout, added: Added) -> None:
        self._layout = layout
        self._added = added
        self._width = self._last_line = 0
        for found in sheet:
            if isinstance(found, SheetRow):
                self._last_line = max(self._last_line, found.line)
                filled = [cell.column for cell in found.cells if cell.is_filled and found.line >= layout.header_line]
                self._width = max([self._width, *filled])
            elif found.element == "mergeCell":
                merged = CellRange(found.reference)
                self._width = max(self._width, merged.max_col if merged.max_row >= layout.header_line else 0)
        self._last_column = self._width + len(added.names)
        if self._last_column > SHEET_COLUMNS:
            raise too_large(layout.header_line or 1)

    def edits(self, sheet: Iterable[SheetRow | SheetRange]) -> Iterator[Edit]:
        waiting = added_cells(self._layout, self._added)
        due = next(waiting, None)
        for found in sheet:
            if isinstance(found, SheetRange):
                yield found.start, found.end, self._range(found).encode()
            elif due and found.line == due[0]:
                yield from self._row_edits(found, due[1])
                due = next(waiting, None)
        assert due is None

    def widened_table(self, xml: bytes) -> bytes:
        """A table's part, with the added columns if they adjoin it, so that sorting it keeps each reply in its row."""
        document = minidom.parseString(xml)
        table = document.getElementsByTagNameNS("*", "table")[0]
        columns = table.getElementsByTagNameNS("*", "tableColumn")
        cells = CellRange(table.getAttribute("ref"))
        if cells.min_row != self._layout.header_line or table.getAttribute("headerRowCount") == "0":
            return xml
        for position, column in enumerate(columns, cells.min_col - 1):
            column.setAttribute("name", self._layout.renamed.get(position, column.getAttribute("name")))
        taken = {column.getAttribute("name").casefold() for column in columns}
        is_own = table.getAttribute("tableType") in ("", "worksheet")  # and not filled by a query
        if cells.max_col == self._width and is_own and taken.isdisjoint(self._added.names):
            for element in (table, *table.getElementsByTagNameNS("*", "autoFilter")):
                element.setAttribute("ref", self._widened(element.getAttribute("ref")))
            (listing,) = table.getElementsByTagNameNS("*", "tableColumns")
            listing.setAttribute("count", str(len(columns) + len(self._added.names)))
            last_id = max(int(column.getAttribute("id")) for column in columns)
            for number, name in enumerate(self._added.names, last_id + 1):
                column = listing.appendChild(document.createElement(columns[0].tagName))
                column.setAttribute("id", str(number))
                column.setAttribute("name", name)
        return document.toxml("utf-8")

    def _range(self, found: SheetRange) -> str:
        if found.element == "dimension":  # some readers stop where it does
            last_column = max(self._last_column, range_boundaries(found.reference)[2] or 0)
            return f"A1:{get_column_letter(last_column)}{self._last_line}"
        return self._widened(found.reference) if found.element == "autoFilter" else found.reference

    def _widened(self, reference: str) -> str:
        """A range that ends at the table's last column, with the added ones. It may be of whole columns, as A:D is."""
        left, top, right, bottom = range_boundaries(reference)
        if not left or right != self._width or top not in (None, self._layout.header_line):
            return reference
        return f"{get_column_letter(left)}{top or ''}:{get_column_letter(self._last_column)}{bottom or ''}"

    def _row_edits(self, row: SheetRow, values: list[Any]) -> Iterator[Edit]:
        style = None
        if row.line == self._layout.header_line:
            for cell in row.cells:
                style = cell.style if cell.is_filled else style
                if cell.column - 1 in self._layout.renamed:
                    name = self._layout.renamed[cell.column - 1]
                    renamed = cell_xml(name, row.line, cell.column, cell.style, row.prefix)
                    yield cell.start, row.start_of(cell.column + 1), renamed
        held = (cell_text(value) if isinstance(value, dict | list) else value for value in values)
        cells = (cell_xml(value, row.line, at, style, row.prefix) for at, value in enumerate(held, self._width + 1))
        # Cells that are there already hold nothing but a style.
        yield row.start_of(self._width + 1), row.start_of(self._last_column + 1), b"".join(cells)


def _splice(old: IO[bytes], edits: Iterable[Edit], new: IO[bytes]) -> None:
    position = 0
    for start, end, xml in edits:
        for offset in range(position, start, _BYTES_AT_ONCE):
            new.write(old.read(min(_BYTES_AT_ONCE, start - offset)))
        old.read(end - start)
        new.write(xml)
        position = end
    shutil.copyfileobj(old, new)


def _table_parts(book: zipfile.ZipFile, sheet: str) -> set[str]:
    folder, _, name = sheet.rpartition("/")
    links = f"{folder}/_rels/{name}.rels"
    found = get_dependents(book, links) if links in book.namelist() else []
    return {link.target for link in found if link.Type.endswith("/table")}
