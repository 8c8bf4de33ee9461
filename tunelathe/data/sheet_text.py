"""Keeps text as text in the files that spreadsheets open, and writes a worksheet's cells within what it holds."""

import contextlib
import re
import shutil
import tempfile
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO
from xml.sax.saxutils import escape, quoteattr

from tunelathe.errors import InputError

SHEET_ROWS = 1_048_576
SHEET_COLUMNS = 16_384
CELL_CHARACTERS = 32_767

_CELL = r"\b[A-Za-z]{1,3}\$?\d+\b"
_RUNS = re.compile(
    r"'[#!]|[|\]][^|\]]*!\S"  # a link to a program or another file
    r"|(?<![\w.])[^\W\d][\w.]*+\((?!([^\W\d]| )+\))"  # a call, unless its bracket holds only words, as in item(s)
    # With a space before its bracket, a call follows an operator, and takes a text, a cell, a call or nothing.
    rf"""|[-=+@*/^&<>(,;{{]\s*+[^\W\d][\w.]*+\s++\((\)|[^()]*?(["(]|{_CELL}|\b[A-Z]+:[A-Z]+\b))"""
)
_TERMS = re.compile(rf"""([-+@*/^&<>=%().,:$\s\d]|{_CELL}|"[^"]*")++""")
_COMPUTES = re.compile(rf"""[\d%)"]\s*+[-+*/^&<>=]|{_CELL}""")
_NOT_XML = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]|_(?=x[0-9A-Fa-f]{4}_)")


def guarded(text: str, *, is_reply: bool = False, was_text: bool = True) -> str:
    """Text for a CSV file, with a ' before it if a spreadsheet would run it. A bullet or a mention runs nothing.

    A reply gets one before mere arithmetic too. A user's cell does not, so that +1-555-0100 stays.
    Without `was_text` it is a CSV file's own cell, where a formula that calls nothing stays too.
    """
    bare = text.lstrip()
    if not bare.startswith(("=", "+", "-", "@")):
        return text
    is_arithmetic = is_reply and _TERMS.fullmatch(bare) and _COMPUTES.search(bare)
    becomes_formula = was_text and bare.startswith("=")
    return f"'{text}" if is_arithmetic or becomes_formula or _RUNS.search(bare) else text


def cell_xml(value: str | float | None, line: int, column: int, style: str | None = None, prefix: str = "") -> bytes:
    """A worksheet's cell, whose text is never a formula. `prefix` is that of the sheet's elements, such as `x:`."""
    from openpyxl.utils.cell import get_column_letter

    if value is None:
        return b""
    if line > SHEET_ROWS or column > SHEET_COLUMNS or len(str(value)) > CELL_CHARACTERS:
        raise too_large(line)
    x = prefix
    if isinstance(value, str):
        text = escape(_NOT_XML.sub(lambda found: f"_x{ord(found[0]):04X}_", value), {"\r": "&#13;"})
        rest = f' t="inlineStr"><{x}is><{x}t xml:space="preserve">{text}</{x}t></{x}is>'
    else:
        rest = f' t="b"><{x}v>{value:d}</{x}v>' if isinstance(value, bool) else f"><{x}v>{value!r}</{x}v>"
    styled = f" s={quoteattr(style)}" if style else ""
    return f'<{x}c r="{get_column_letter(column)}{line}"{styled}{rest}</{x}c>'.encode("ascii", "xmlcharrefreplace")


@contextlib.contextmanager
def new_part(book: zipfile.ZipFile, like: zipfile.ZipInfo, folder: Path) -> Iterator[IO[bytes]]:
    """A part to write. It waits in a file that has no name, so that a kill leaves no rows behind."""
    with tempfile.TemporaryFile(dir=folder) as content:
        yield content
        part = zipfile.ZipInfo(like.filename, like.date_time)
        part.compress_type = zipfile.ZIP_DEFLATED
        part.file_size = content.tell()  # which decides whether it needs ZIP64
        content.seek(0)
        with book.open(part, "w") as stored:
            shutil.copyfileobj(content, stored)


def too_large(line: int) -> InputError:
    return InputError(
        f"Row {line:,} does not fit in a worksheet, which holds {SHEET_ROWS:,} rows, {SHEET_COLUMNS:,} columns and "
        f"{CELL_CHARACTERS:,} characters in a cell. The replies are stored: give another suffix."
    )
