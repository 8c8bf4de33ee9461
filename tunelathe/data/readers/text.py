"""What all readers share, how bytes become text, and plain text files."""

import io
import json
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import IO, Any

from tunelathe.data.column_names import column_key
from tunelathe.data.columns import KNOWN_COLUMNS
from tunelathe.data.example import RowError
from tunelathe.data.values import CARRYING_DECODER, DECODER, MOST_CHARACTERS, TOO_LONG
from tunelathe.errors import InputError
from tunelathe.recipe.data import Source

Row = tuple[int, Any]
"""The line where it starts, and its value or a RowError. Where a format has no lines, rows count from 1."""

HEAD_CHARACTERS = 2**18
_MOST_BLANK_LINES = 2_000_000  # a spreadsheet may be saved with a million
_BLANK = " \t\r\n,;|"
MARKED_ENCODINGS = ("utf-8-sig", "utf-16", "utf-32")
LINE_END = re.compile(r"\r\n|\r|\n")


@dataclass
class File:
    name: str
    source: Source
    notices: list[str] = field(default_factory=list)
    is_carried: bool = False
    """Whether its cells are to be written out again. The same rows come, but with every cell as the file has it."""
    wrapper: tuple[str, str] = ("", "")
    """The JSON before and after its list of rows. It is known once they have all been read."""

    @property
    def decoder(self) -> json.JSONDecoder:
        return CARRYING_DECODER if self.is_carried else DECODER

    def names_columns(self, cells: Iterable[Any], at_least: int = 1) -> int:
        """How many of `cells` are names of columns that could be read, or 0 when too few are."""
        known = KNOWN_COLUMNS | {column_key(name) for name in self.source.columns.names if isinstance(name, str)}
        count = len(known & {column_key(cell) for cell in cells if isinstance(cell, str)})
        return count if count >= at_least else 0


@contextmanager
def decoded(stream: IO[bytes], file: File) -> Iterator[tuple[io.TextIOWrapper, str]]:
    """The text, decoded strictly, and how it begins. A byte order mark outranks the source's `encoding`."""
    stream.seek(0)
    encoding: str = json.detect_encoding(stream.read(4))
    if file.source.encoding and encoding not in MARKED_ENCODINGS:
        encoding = file.source.encoding
    stream.seek(0)
    text = io.TextIOWrapper(stream, encoding)
    try:
        head = text.read(HEAD_CHARACTERS)
        if head.count("\0") * 10 > len(head):
            raise InputError(f"{file.name} is not text, nor any format that can be read. Check the file.")
        text.seek(0)
        yield text, head
    except UnicodeError as error:
        line = _line_of(error, stream) if isinstance(error, UnicodeDecodeError) else 1
        raise InputError(
            f"{file.name}, line {line} is not {encoding.removesuffix('-sig').upper()} "
            "text. Save the file as UTF-8, or name its encoding in the source, as in `encoding: cp1252`."
        ) from None
    finally:
        if not stream.closed:
            text.detach()


def _line_of(error: UnicodeDecodeError, stream: IO[bytes]) -> int:
    """The line of the byte at fault. The error holds only the bytes that were read last."""
    before = stream.tell() - len(error.object) + error.start
    stream.seek(0)
    sizes = (min(HEAD_CHARACTERS, before - start) for start in range(0, before, HEAD_CHARACTERS))
    return 1 + sum(stream.read(size).count(b"\n") for size in sizes)


def limited_lines(text: io.TextIOWrapper, name: str) -> Iterator[str | None]:
    """Read a text's lines. None stands for a line past the limit, which is never held whole."""
    blank = 0
    while line := text.readline(MOST_CHARACTERS + 1):
        blank = blank + 1 if line[0] in _BLANK and not line.strip(_BLANK) else 0
        if blank > _MOST_BLANK_LINES:
            raise InputError(f"{name} has over {_MOST_BLANK_LINES:,} blank lines in a row. Check the file.")
        if len(line) <= MOST_CHARACTERS or line.endswith("\n"):
            yield line
            continue
        yield None
        while line and not line.endswith("\n"):
            line = text.readline(MOST_CHARACTERS)


def text_rows(text: io.TextIOWrapper, file: File) -> Iterator[Row]:
    by = file.source.sample_by
    lines: list[str] = []
    start = size = 0

    def row() -> Row:
        content = "".join(lines)
        if size > MOST_CHARACTERS:
            return start, RowError(TOO_LONG)
        return start, {"text": content if by == "document" else content.removesuffix("\n")}

    for number, line in enumerate(limited_lines(text, file.name), 1):
        is_blank = line is not None and line.isspace()
        if not is_blank or by == "document":
            start = start or number
            size += MOST_CHARACTERS + 1 if line is None else len(line)
            if line and size <= MOST_CHARACTERS:
                lines.append(line)
        if start and (by == "line" or (by == "paragraph" and is_blank)):
            yield row()
            lines, start, size = [], 0, 0
    if start:
        yield row()
