"""Tables as spreadsheets save them: finds the separator and the header, and keeps every cell as text."""

import csv
import io
import itertools
import re
from collections.abc import Iterable, Iterator
from typing import Any

from tunelathe.data.columns import column_key
from tunelathe.data.example import RowError
from tunelathe.data.readers.text import HEAD_CHARACTERS, LINE_END, File, Row, limited_lines
from tunelathe.data.values import MOST_CHARACTERS, TOO_LONG
from tunelathe.errors import InputError

Cells = tuple[int, list[Any]]

HEADER_WITHIN = 30
"""Rows that are not blank."""


def delimited_rows(text: io.TextIOWrapper, head: str, file: File) -> Iterator[Row]:
    csv.field_size_limit(max(csv.field_size_limit(), MOST_CHARACTERS))
    dialect = _dialect(head, file)
    text.reconfigure(newline="")
    ends = set(LINE_END.findall(text.read(HEAD_CHARACTERS).removesuffix("\r")))
    text.seek(0)
    lines = limited_lines(text, file.name)
    if len(ends) == 1 and (end := ends.pop()) != "\n":  # the whole file was converted, the breaks in its cells too
        lines = (line and line.replace(end, "\n") for line in lines)
    return table_rows(_noting_short_rows(_records(lines, dialect, file.name), file), file)


def _noting_short_rows(records: Iterable[Cells], file: File) -> Iterator[Cells]:
    filled = filled_rows(records)
    top = list(itertools.islice(filled, HEADER_WITHIN))
    header_line, header = top[find_header(top, file)[0]] if top else (0, [])
    width, short = max((at for at, name in enumerate(header, 1) if name.strip()), default=0), []
    for line, cells in itertools.chain(top, filled):
        if len(cells) < width and line > header_line:
            short.append(line)
        yield line, cells
    if short:
        file.notices.append(
            f"{file.name}: {len(short)} rows have fewer cells than the header, first line {short[0]}. The rest were "
            "read as empty; if a line break cut a row in two, put its cell in quotes."
        )


def table_rows(records: Iterable[Cells], file: File) -> Iterator[Row]:
    filled = filled_rows(records)
    top = list(itertools.islice(filled, HEADER_WITHIN))
    if not top:
        return
    index, _ = find_header(top, file)
    header_line, cells = top[index]
    header = [str(cell) for cell in cells]
    while not header[-1].strip():
        header.pop()
    keys = [column_key(name) for name in header]
    if twice := next((key for key in keys if keys.count(key) > 1 and file.names_columns([key])), None):
        raise InputError(f"{file.name}, line {header_line} has two columns called '{twice}'. Rename one.")
    if any(not str(cells[0]).startswith("sep=") for _, cells in top[:index]):
        file.notices.append(f"{file.name}: the header is on line {header_line}, and what is above it was skipped.")
    width = len(header)
    for line, cells in itertools.chain(top[index + 1 :], filled):
        if len(cells) > width and not _is_blank(cells[width:]):
            yield line, RowError(f"{len(cells)} cells under a header of {width}; quote text that holds the separator")
        elif str(cells[0]).lstrip("\ufeff") == header[0] and cells[1:width] == header[1:]:
            yield line, RowError("it repeats the header")
        else:
            yield line, dict(itertools.zip_longest(header, cells[:width], fillvalue=""))


def filled_rows(records: Iterable[Cells]) -> Iterator[Cells]:
    return (record for record in records if not _is_blank(record[1]))


def find_header(top: list[Cells], file: File) -> tuple[int, int]:
    """Find the header among the first rows, and count its known names. Only titles may stand above it."""
    widths = [sum(not _is_blank([cell]) for cell in cells) for _, cells in top]
    scores = [file.names_columns(cells) for _, cells in top]
    index = scores.index(max(scores))
    if scores[index] > 1 or (scores[index] and all(width <= 1 for width in widths[:index])):
        return index, scores[index]
    return widths.index(max(widths, key=widths.count)) if widths[0] == 1 else 0, 0


def _is_blank(cells: list[Any]) -> bool:
    return all(isinstance(cell, str) and not cell.strip(" \t\r\n\xa0\x1a") for cell in cells)


def _dialect(head: str, file: File) -> dict[str, Any]:
    def top(delimiter: str) -> list[Cells]:
        records = enumerate(csv.reader(io.StringIO(head), delimiter=delimiter, skipinitialspace=True))
        return list(itertools.islice(filled_rows(records), HEADER_WITHIN))

    def fit(delimiter: str) -> tuple[int, int]:
        rows = top(delimiter)
        index, known = find_header(rows, file) if rows else (0, -1)
        return known, len(rows[index][1]) if rows else 0

    declared = re.match(r'"?sep=(.)"?\n', head)
    delimiter = declared[1] if declared else max("\t,;|" if file.name.lower().endswith(".tsv") else ",;\t|", key=fit)
    if delimiter == "\t" and _quotes_are_text(head, file.name):
        return {"delimiter": delimiter, "quoting": csv.QUOTE_NONE}
    # "prompt, response" shows that a space follows each separator, and is no part of the next cell.
    header = next((line for line in head.split("\n")[:HEADER_WITHIN] if file.names_columns(line.split(delimiter))), "")
    spaced = delimiter in header and header.count(delimiter) == header.count(f"{delimiter} ")
    return {"delimiter": delimiter, "skipinitialspace": spaced and f" {delimiter}" not in header}


def _quotes_are_text(head: str, name: str) -> bool:
    """Whether a TSV file has no quoting, which shows when each line is a whole row and the quotes say otherwise."""
    is_cut = len(head) == HEAD_CHARACTERS
    lines = [line for line in head.split("\n")[: -1 if is_cut else None] if line]
    lines = list(itertools.dropwhile(lambda line: "\t" not in line, lines))
    tabs = {line.count("\t") for line in lines}
    widths: list[int] = []
    try:
        widths.extend(map(len, csv.reader(lines, delimiter="\t", strict=True)))
    except csv.Error as error:
        if not (is_cut and "end of data" in str(error) and len(tabs) > 1):
            return len(tabs - {0}) == 1
    if len(tabs) != 1 or len(widths) == len(lines):
        return False
    if len(set(widths)) == 1:
        raise InputError(
            f"{name} has quotes that may be text, or may hold a cell of several lines. Save it as CSV or JSONL."
        )
    return True


def _records(lines: Iterable[str | None], dialect: dict[str, Any], name: str) -> Iterator[Cells]:
    start = 1

    def checked() -> Iterator[str]:
        for line in lines:
            if line is None:
                raise InputError(f"{name}, line {start} is {TOO_LONG}. Split it.")
            yield line

    reader = csv.reader(checked(), strict=True, **dialect)
    try:
        for cells in reader:
            yield start, cells
            start = reader.line_num + 1
    except csv.Error as error:
        problem = TOO_LONG if "limit" in str(error) else f"not valid CSV ({error})"
        raise InputError(
            f'{name}, line {start} is {problem}. Check its quotes: one inside a quoted cell is written as "".'
        ) from None
