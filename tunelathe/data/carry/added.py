"""The columns that are added to a table, and where in it they go."""

import itertools
from array import array
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from tunelathe.data.readers.tables import Cells, filled_width, find_table
from tunelathe.data.readers.text import File


@dataclass(frozen=True)
class Added:
    names: list[str]
    rows: Callable[[], Iterator[dict[str, Any]]]
    """Gives the added cells of each row that was read, in order. A row may lack some."""
    count: int
    """Of those rows."""
    absent: Collection[str] = ()
    """Columns that could have been added. An earlier output's would seem to describe the new cells."""

    def renames(self, columns: Collection[str]) -> dict[str, str]:
        """The new name of each of these columns that is in the way: its own, after `earlier_`."""
        in_the_way = [name for name in self.names if name in columns]
        stale = [name for name in self.absent if name in columns] if in_the_way else []
        renamed = {}
        for name in in_the_way + stale:
            renamed[name] = f"earlier_{name}"
            while renamed[name] in columns:
                renamed[name] = f"earlier_{renamed[name]}"
        return renamed

    def cells(self) -> Iterator[list[Any]]:
        return ([row.get(name) for name in self.names] for row in self.rows())


@dataclass(frozen=True)
class Layout:
    header_line: int
    """0 where there is no header."""
    renamed: dict[int, str]
    """The header's cells that are in the way, by position, with their new text."""
    row_lines: "array[int]"
    """Where each row that gets added cells starts."""
    has_more_rows: bool
    width: int
    """The most cells in the header or in one of those rows."""
    filled_width: int
    """The same, without blank cells at their ends."""


def read_layout(records: Iterable[Cells], file: File, added: Added) -> Layout:
    table = find_table(records, file)
    names = added.renames(table.header)
    renamed = {position: names[name] for position, name in enumerate(table.header) if name in names}
    row_lines = array("L")
    width = len(table.header)
    filled = filled_width(table.header)
    for line, cells in itertools.islice(table.rows, added.count):
        row_lines.append(line)
        width = max(width, len(cells))
        filled = max(filled, filled_width(cells))
    return Layout(table.header_line, renamed, row_lines, next(table.rows, None) is not None, width, filled)


def added_cells(layout: Layout, added: Added) -> Iterator[Cells]:
    """The added cells by line: their names for the header, then each row's."""
    if layout.header_line:
        yield layout.header_line, added.names
    yield from zip(layout.row_lines, added.cells(), strict=True)


def lines_with(records: Iterable[Cells], layout: Layout, added: Added) -> Iterator[tuple[list[Any], list[Any]]]:
    """Each record's cells, and those added to it, which are none for a title or a blank row."""
    waiting = added_cells(layout, added)
    due = next(waiting, None)
    for line, cells in records:
        if due is None and layout.has_more_rows:  # which `max_samples` leaves out
            return
        if due is None or line != due[0]:
            yield cells, []
            continue
        if line == layout.header_line:
            cells = [layout.renamed.get(position, cell) for position, cell in enumerate(cells)]
        yield cells, due[1]
        due = next(waiting, None)
