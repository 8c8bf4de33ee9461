"""CSV and TSV: finds the separator and the quoting, and keeps every cell as text."""

import csv
import io
import itertools
import re
from collections.abc import Iterable, Iterator
from typing import Any

from tunelathe.data.readers.tables import HEADER_WITHIN, Cells, filled_rows, find_header, may_lack_header, usual_width
from tunelathe.data.readers.text import HEAD_CHARACTERS, LINE_END, File, limited_lines
from tunelathe.data.values import MOST_CHARACTERS, TOO_LONG
from tunelathe.errors import InputError

_LEAST_SHARE_SPLIT = 0.6


def read_lines(text: io.TextIOWrapper, file: File) -> Iterator[str | None]:
    """The lines with their ends, as the csv module takes them."""
    text.reconfigure(newline="")
    ends = set(LINE_END.findall(text.read(HEAD_CHARACTERS).removesuffix("\r")))
    text.seek(0)
    lines = limited_lines(text, file.name)
    if len(ends) != 1 or ends == {"\n"} or file.is_carried:
        return lines
    end = ends.pop()  # the whole file was converted, the breaks in its cells too
    return (line and line.replace(end, "\n") for line in lines)


def find_dialect(head: str, file: File) -> dict[str, Any]:
    """The csv module's options for a file that begins so."""
    csv.field_size_limit(max(csv.field_size_limit(), MOST_CHARACTERS))
    delimiter = _delimiter(head, file)
    if delimiter == "\t" and _quotes_are_text(head, file.name):
        return {"delimiter": delimiter, "quoting": csv.QUOTE_NONE}
    # "prompt, response" shows that a space follows each separator, and is no part of the next cell.
    lines = head.split("\n")[:HEADER_WITHIN]
    header = next((line for line in lines if file.names_columns(line.split(delimiter))), "")
    shown = "\n".join(lines) if may_lack_header(file) and not header else header
    spaced = delimiter in shown and shown.count(delimiter) == shown.count(f"{delimiter} ")
    return {"delimiter": delimiter, "skipinitialspace": spaced and f" {delimiter}" not in shown}


def _delimiter(head: str, file: File) -> str:
    def top(delimiter: str) -> list[Cells]:
        records = enumerate(csv.reader(io.StringIO(head), delimiter=delimiter, skipinitialspace=True))
        return list(itertools.islice(filled_rows(records), HEADER_WITHIN))

    def fit(delimiter: str) -> tuple[int, int]:
        """How many known names it shows, and then how well it splits the header, or the rows where there is none."""
        rows = top(delimiter)
        if not rows:
            return -1, 0
        index, known = find_header(rows, file)
        if not may_lack_header(file):
            return known, len(rows[index][1])
        width = usual_width(rows)
        alike = sum(len(cells) == width for _, cells in rows)
        return known, alike if width > 1 and alike >= _LEAST_SHARE_SPLIT * len(rows) else 0

    declared = re.match(r'"?sep=(.)"?\n', head)
    if declared:
        return declared[1]
    if not may_lack_header(file):
        return max("\t,;|" if file.name.lower().endswith(".tsv") else ",;\t|", key=fit)
    # Of separators that split every row alike, the comma is the likeliest to be a part of the text.
    best = max("\t;|,", key=fit)
    return best if fit(best)[1] or not file.name.lower().endswith(".csv") else ","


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


def parse_records(lines: Iterable[str | None], dialect: dict[str, Any], name: str) -> Iterator[Cells]:
    """Every record, blank or not, with the line that it starts on."""
    start = 1

    def checked(line: str | None) -> str:
        if line is None:
            raise InputError(f"{name}, line {start} is {TOO_LONG}. Split it.")
        return line

    reader = csv.reader(map(checked, lines), strict=True, **dialect)
    try:
        for cells in reader:
            yield start, cells
            start = reader.line_num + 1
    except csv.Error as error:
        problem = TOO_LONG if "limit" in str(error) else f"not valid CSV ({error})"
        raise InputError(
            f'{name}, line {start} is {problem}. Check its quotes: one inside a quoted cell is written as "".'
        ) from None
