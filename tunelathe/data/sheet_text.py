"""Keeps text as text in the files that spreadsheets open, and within what a worksheet holds."""

import re

from tunelathe.errors import InputError

SHEET_ROWS = 1_048_576
SHEET_COLUMNS = 16_384
CELL_CHARACTERS = 32_767

_FORMULA = re.compile(r"\s*[=+\-@]|[\t\r]")
_NUMBER = re.compile(r"[+-]?\d*\.?\d+")
# A name and its bracket. With a space between them it must follow an operator, as a remark in brackets does not.
_CALL = re.compile(r"(?<![\w.])[^\W\d][\w.]*+\(|[-=+@*/^&<>(,;{]\s*+[^\W\d][\w.]*+\s++\(")
_NOT_XML = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]|_(?=x[0-9A-Fa-f]{4}_)")


def guarded_reply(text: str) -> str:
    """A model's text for a CSV file, with a ' before whatever a spreadsheet would compute."""
    return f"'{text}" if _FORMULA.match(text) and not _NUMBER.fullmatch(text) else text


def guarded_cell(text: str, *, was_text: bool) -> str:
    """A user's cell for a CSV file. It gets a ' only if it could call something, so +44 20 and -3.5% stay.

    `was_text` says that it comes from a file in which an = began no formula, so that it must not begin one now.
    """
    if not _FORMULA.match(text):
        return text
    is_formula = text.lstrip().startswith("=")
    reaches_out = "'#" in text or "'!" in text or ("!" in text and (is_formula or "|" in text or "[" in text))
    return f"'{text}" if reaches_out or (is_formula and was_text) or _CALL.search(text) else text


def sheet_text(text: str, line: int) -> str:
    """Text for a worksheet's cell in that row, with the format's escapes for what XML cannot hold."""
    if len(text) > CELL_CHARACTERS:
        raise too_large(line)
    return _NOT_XML.sub(lambda found: f"_x{ord(found[0]):04X}_", text)


def too_large(line: int) -> InputError:
    return InputError(
        f"Row {line:,} does not fit in a worksheet, which holds {SHEET_ROWS:,} rows, {SHEET_COLUMNS:,} columns and "
        f"{CELL_CHARACTERS:,} characters in a cell. The replies are stored: give another suffix."
    )
