"""Reads a file's rows with their line numbers. Types are never guessed: text stays as it was written."""

import codecs
import csv
import io
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tunelathe.data.example import RowError
from tunelathe.errors import InputError

SUFFIXES = (".jsonl", ".json", ".csv", ".tsv")

Row = tuple[int, Any | RowError]

_DECODER = json.JSONDecoder(parse_int=str, parse_float=str, parse_constant=str)
_BETWEEN_ITEMS = re.compile(r"[\s,]*")


def read_rows(path: Path, name: str) -> Iterator[Row]:
    text = _decode(path.read_bytes(), name)
    if path.suffix.lower() in (".csv", ".tsv"):
        return _table_rows(text, name)
    if text.lstrip().startswith("["):
        return _array_rows(text, name)
    return _json_lines(text)


def _decode(content: bytes, name: str) -> str:
    encoding = "utf-16" if content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig"
    try:
        return content.decode(encoding)
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise InputError(f"{name}, line {line} is not UTF-8 text. Save the file as UTF-8.") from None


def _json_lines(text: str) -> Iterator[Row]:
    for number, line in enumerate(text.split("\n"), 1):
        if line.strip():
            try:
                yield number, _DECODER.decode(line)
            except (ValueError, RecursionError) as error:
                yield number, RowError(f"not valid JSON ({getattr(error, 'msg', 'nested too deeply')})")


def _array_rows(text: str, name: str) -> Iterator[Row]:
    position, line, counted = text.index("[") + 1, 1, 0
    while True:
        gap = _BETWEEN_ITEMS.match(text, position)
        assert gap is not None
        position = gap.end()
        line, counted = line + text.count("\n", counted, position), position
        if text.startswith("]", position):
            if text[position + 1 :].strip():
                raise InputError(f"{name}, line {line}: more follows the JSON array. Write one object for each row.")
            return
        try:
            row, position = _DECODER.raw_decode(text, position)
        except json.JSONDecodeError as error:
            raise InputError(f"{name}, line {error.lineno} is not valid JSON ({error.msg}). Repair it.") from None
        yield line, row


def _table_rows(text: str, name: str) -> Iterator[Row]:
    delimiter = max(",;\t", key=text.lstrip().partition("\n")[0].count)
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, strict=True)
    header: list[str] = []
    line = 1
    try:
        for cells in reader:
            if any(cells) and not header:
                header = cells
            elif any(cells):
                mismatch = RowError(f"{len(cells)} cells under a header of {len(header)}")
                yield line, dict(zip(header, cells, strict=True)) if len(cells) == len(header) else mismatch
            line = reader.line_num + 1
    except csv.Error as error:
        raise InputError(f"{name}, line {line} is not valid CSV ({error}). Check its quotes.") from None
