"""Finds where a worksheet's rows, cells and ranges lie among the bytes of its XML, a piece at a time."""

import itertools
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
    parser = expat.ParserCreate()
    found: list[SheetRow | SheetRange] = []
    parents = [""]
    row = SheetRow(0, "")

    def start(name: str, attributes: dict[str, str]) -> None:
        nonlocal row
        element = name.rpartition(":")[2]
        parent = parents[-1]
        position = parser.CurrentByteIndex
        parents.append(element)
        if parent == "sheetData":
            row = SheetRow(int(float(attributes.get("r", row.line + 1))), name.removesuffix(element))
        elif parent == "row" and element == "c":
            following = row.cells[-1].column + 1 if row.cells else 1
            column = coordinate_to_tuple(attributes["r"])[1] if "r" in attributes else following
            row.cells.append(SheetCell(column, position, attributes.get("s")))
        elif parent == "row":  # an extension, which follows the cells
            row.end = row.end or position
        elif parent == "c" and row.cells:
            row.cells[-1].is_filled = True
        elif element in _RANGES and parent in ("worksheet", "mergeCells") and "ref" in attributes:
            written = _REFERENCE.search(parser.GetInputContext() or b"")
            if written:
                found.append(SheetRange(element, attributes["ref"], *(position + at for at in written.span(1))))

    def end(name: str) -> None:
        parents.pop()
        if parents[-1] == "sheetData":
            row.end = row.end or parser.CurrentByteIndex
            found.append(row)

    parser.StartElementHandler = start
    parser.EndElementHandler = end
    for piece in itertools.chain(iter(lambda: xml.read(_BYTES_AT_ONCE), b""), [b""]):
        parser.Parse(piece, not piece)
        yield from found
        found.clear()
