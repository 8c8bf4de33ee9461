"""Finds where a worksheet's rows, cells and ranges lie among the bytes of its XML, a piece at a time."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import IO
from xml.parsers import expat

from openpyxl.utils.cell import coordinate_to_tuple

_BYTES_AT_ONCE = 2**16
_RANGES = ("dimension", "autoFilter", "mergeCell")
_REFERENCE = re.compile(rb"""\sref\s*=\s*["']([^"']*)""")


@dataclass
class SheetCell:
    column: int
    """From 1."""
    start: int
    style: str | None
    is_filled: bool = False


@dataclass
class SheetRow:
    line: int
    prefix: str
    """Of its elements' names, such as `x:`."""
    cells: list[SheetCell] = field(default_factory=list)
    end: int = 0
    """Where its last cell ends."""

    def start_of(self, column: int) -> int:
        """Where that column's cell starts, or would."""
        return next((cell.start for cell in self.cells if cell.column >= column), self.end)


@dataclass
class SheetRange:
    """The `ref` of an element, such as A1:D9."""

    element: str
    reference: str
    start: int
    end: int


def scan_sheet(xml: IO[bytes]) -> Iterator[SheetRow | SheetRange]:
    """A sheet's rows and ranges, in the order of its bytes."""
    scanner = _Scanner()
    while piece := xml.read(_BYTES_AT_ONCE):
        yield from scanner.feed(piece)
    yield from scanner.feed(b"")


class _Scanner:
    def __init__(self) -> None:
        self._parser = expat.ParserCreate()
        self._parser.StartElementHandler = self._start
        self._parser.EndElementHandler = self._end
        self._found: list[SheetRow | SheetRange] = []
        self._open: list[str] = []
        self._row = SheetRow(0, "")

    def feed(self, piece: bytes) -> list[SheetRow | SheetRange]:
        self._found = []
        self._parser.Parse(piece, not piece)
        return self._found

    def _start(self, name: str, attributes: dict[str, str]) -> None:
        element = name.rpartition(":")[2]
        parent = self._open[-1] if self._open else ""
        position = self._parser.CurrentByteIndex
        row = self._row
        self._open.append(element)
        if parent == "sheetData":
            self._row = SheetRow(int(float(attributes.get("r", row.line + 1))), name.removesuffix(element))
        elif parent == "row" and element == "c":
            following = row.cells[-1].column + 1 if row.cells else 1
            column = coordinate_to_tuple(attributes["r"])[1] if "r" in attributes else following
            row.cells.append(SheetCell(column, position, attributes.get("s")))
        elif parent == "row":  # an extension, which follows the cells
            row.end = row.end or position
        elif parent == "c" and row.cells:
            row.cells[-1].is_filled = True
        elif element in _RANGES and parent in ("worksheet", "mergeCells") and "ref" in attributes:
            found = _REFERENCE.search(self._parser.GetInputContext() or b"")
            if found:
                start, end = found.span(1)
                self._found.append(SheetRange(element, attributes["ref"], position + start, position + end))

    def _end(self, name: str) -> None:
        self._open.pop()
        if self._open[-1:] == ["sheetData"]:
            self._row.end = self._row.end or self._parser.CurrentByteIndex
            self._found.append(self._row)
