"""Tables as spreadsheets save them: finds the header, if there is one, and names each row's cells."""

import itertools
import statistics
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from tunelathe.data.column_names import unique_names
from tunelathe.data.example import RowError
from tunelathe.data.readers.text import File, Row
from tunelathe.errors import InputError

Cells = tuple[int, list[Any]]

HEADER_WITHIN = 30
"""Rows that are not blank."""


class Table(NamedTuple):
    header_line: int
    """0 where there is no header."""
    header: list[str]
    """Its cells, which are all empty where there is none."""
    rows: Iterator[Cells]
    """Those below it that are not blank."""


def find_table(records: Iterable[Cells], file: File) -> Table:
    """Find the header among a file's first records, and the rows that follow it."""
    filled = filled_rows(records)
    top = list(itertools.islice(filled, HEADER_WITHIN))
    top = top[1:] if top and str(top[0][1][0]).startswith("sep=") else top  # which is for Excel
    if not top:
        return Table(0, [], iter([]))
    if not _has_header(top, file):
        width = max([usual_width(top), *(position + 1 for position in file.source.columns.positions)])
        return Table(0, [""] * min(width, max(len(cells) for _, cells in top)), itertools.chain(top, filled))
    index, _ = find_header(top, file)
    line, cells = top[index]
    if index:
        file.notices.append(f"{file.name}: the header is on line {line}, and what is above it is not read as rows.")
    return Table(line, [str(cell) for cell in cells], itertools.chain(top[index + 1 :], filled))


def table_rows(table: Table, file: File, *, has_separators: bool) -> Iterator[Row]:
    """Each row by its columns' names. Where cells have separators, one too many shows that a text was cut in two."""
    width = filled_width(table.header) or len(table.header)  # up to the last column that has a name
    names = unique_names(table.header[:width])
    header = table.header[:width] if table.header_line and not file.is_carried else None
    short_rows = first_short = 0
    for line, cells in table.rows:
        if has_separators and len(cells) < width:
            short_rows += 1
            first_short = first_short or line
        if len(cells) > width and not _is_blank(cells[width:]):
            if has_separators and len(cells) > len(table.header) and not file.is_carried:
                yield line, RowError(f"{len(cells)} cells in a table of {width}; quote text that holds the separator")
            else:
                more = [""] * (filled_width(cells) - width)
                yield line, dict(zip(unique_names(table.header[:width] + more), cells, strict=False))
        elif header and str(cells[0]).lstrip("\ufeff") == header[0] and cells[1:width] == header[1:]:
            yield line, RowError("it repeats the header")
        else:
            yield line, dict(itertools.zip_longest(names, cells[:width], fillvalue=""))
    if short_rows:
        file.notices.append(
            f"{file.name}: {short_rows} rows have fewer cells than the header, first line {first_short}. "
            "The cells that they lack are read as empty."
        )


def filled_rows(records: Iterable[Cells]) -> Iterator[Cells]:
    return (record for record in records if not _is_blank(record[1]))


def filled_width(cells: list[Any]) -> int:
    """The number of cells, up to the last that is not blank."""
    return next((width for width in range(len(cells), 0, -1) if not _is_blank([cells[width - 1]])), 0)


def usual_width(top: list[Cells]) -> int:
    return min(statistics.multimode(len(cells) for _, cells in top))


def find_header(top: list[Cells], file: File) -> tuple[int, int]:
    """Find the header among the first rows, and count its known names. Only titles may stand above it."""
    widths = [sum(not _is_blank([cell]) for cell in cells) for _, cells in top]
    scores = [file.names_columns(cells) for _, cells in top]
    index = scores.index(max(scores))
    # With positions, a usual name is as likely to be a row's value, so more must speak for it.
    widest_title = 1 if file.source.columns.positions else max(1, widths[index] - 1)
    if scores[index] > 1 or (scores[index] and all(width <= widest_title for width in widths[:index])):
        return index, scores[index]
    return widths.index(statistics.mode(widths)) if widths[0] == 1 else 0, 0


def may_lack_header(file: File) -> bool:
    """Whether the source says that there is no header, or needs none since it gives only positions."""
    columns = file.source.columns
    if file.source.header is not None:
        return not file.source.header
    return bool(columns.positions) and not any(isinstance(name, str) for name in columns.names)


def _has_header(top: list[Cells], file: File) -> bool:
    if not may_lack_header(file) or file.source.header is False:
        return not may_lack_header(file)
    index, known = find_header(top, file)
    line, cells = top[index]
    numbers = [cell for cell in cells if cell != ""]
    is_numbered = len(numbers) > 1 and numbers == list(map(str, range(len(numbers))))  # as pandas names columns
    if known > 1 or is_numbered:
        return True
    if known:
        position = next(at for at, cell in enumerate(cells) if file.names_columns([cell]))
        if position == file.source.columns.prompt:
            return True
        is_a_value = any(below[position : position + 1] == [cells[position]] for _, below in top[index + 1 :])
        if not is_a_value:
            raise InputError(
                f"{file.name}, line {line} could be a header or a row. Give the source `header: true` or `false`."
            )
    file.notices.append(f"{file.name}: its columns are given by position, so line {top[0][0]} is read as a row.")
    return False


def _is_blank(cells: list[Any]) -> bool:
    return all(isinstance(cell, str) and not cell.strip(" \t\r\n\xa0\x1a") for cell in cells)
