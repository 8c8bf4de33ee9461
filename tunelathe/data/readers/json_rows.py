"""JSON in any layout: a row on each line, an array of any size, or objects printed one after another."""

import io
import json
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, Any

from tunelathe.data.example import PassedOverError, RowError
from tunelathe.data.readers.text import File, Row, limited_lines
from tunelathe.data.values import DECODER, MOST_CHARACTERS, MOST_NESTING, TOO_DEEP, TOO_LONG, dump_json, is_too_deep
from tunelathe.errors import InputError

SAVED_SUFFIX = ".tunelathe-rows"
"""Of a file of rows that were taken from elsewhere, with the lines that they had there."""
FORGOTTEN_ROW = "it holds a text that was forgotten"
"""The reason that such a file gives in place of a row that must not be stored."""
UNREADABLE = "unreadable"
"""The column in which a line that is not JSON is carried."""

CHUNK_CHARACTERS = 2**20
_NOT_A_GAP = re.compile(r"[^\s,\ufeff\x1a]")
_LIST_OF_ROWS = re.compile(r'"(data|rows|records|examples|items|train)"\s*:\s*(?=\[\s*\{)')
_TURN_LIST = re.compile(r'\s*\[\s*(?=\{\s*"(role|from|content|value)")')
_OPEN_LINE = re.compile(r"\s*\{[ \t]*\n|\s*\{[^\n]*[\[{,][ \t]*\n[ \t]+[^{\s]")


def read_json_rows(text: io.TextIOWrapper, head: str, file: File) -> Iterator[Row]:
    listed = _LIST_OF_ROWS.search(head)
    if listed and _only_describes(head[: listed.start()] + '"": 0}', file) and not _has_second_value(head):
        return _Scanner(text, file).rows(skip=listed.end())
    if _OPEN_LINE.match(head) or (head.lstrip().startswith("[") and not _starts_with_turns(head)):
        return _Scanner(text, file).rows()
    return _line_rows(text, file)


def _only_describes(text: str, file: File) -> bool:
    """Whether the keys beside a list of rows, as one JSON object, hold neither columns nor other rows."""
    try:
        members = json.loads(text)
    except (ValueError, RecursionError):
        return False
    has_rows = any(isinstance(value, list) and value and isinstance(value[0], dict) for value in members.values())
    return not (has_rows or file.names_columns(members))


def _has_second_value(head: str) -> bool:
    try:
        return head.startswith("{", _skip(head, DECODER.raw_decode(head, _skip(head, 0))[1]))
    except (json.JSONDecodeError, RecursionError):
        return False


def _starts_with_turns(head: str) -> bool:
    """Whether each line is a bare conversation, rather than an array of rows that have a `role` column."""
    if not (start := _TURN_LIST.match(head)):
        return False
    try:
        keys = set(DECODER.raw_decode(head, start.end())[0])
    except (json.JSONDecodeError, RecursionError):
        return True
    return bool(keys & {"role", "from"} and keys & {"content", "value", "text"})


def _line_rows(text: io.TextIOWrapper, file: File) -> Iterator[Row]:
    """Read one row from each line. A broken line costs only itself."""
    decode = file.decoder.raw_decode
    for number, line in enumerate(limited_lines(text, file.name), 1):
        if line is None:
            yield number, RowError(TOO_LONG)
            continue
        position, rows = 0 if line[0] == "{" else _skip(line, 0), []
        try:
            while position < len(line):  # files joined without a final line end have two rows on a line
                row, end = decode(line, position)
                rows.append(_within_limits(row, line, position, end))
                position = len(line) if line[end:] == "\n" else _skip(line, end)
        except json.JSONDecodeError as error:
            rows = [RowError(f"not valid JSON ({error.msg.removesuffix(' at')} at column {error.pos + 1})")]
        except RecursionError:
            rows = [RowError(TOO_DEEP)]
        for row in rows:
            yield number, {UNREADABLE: line.rstrip("\n")} if file.is_carried and isinstance(row, RowError) else row


def _skip(text: str, position: int) -> int:
    found = _NOT_A_GAP.search(text, position)
    return found.start() if found else len(text)


def _within_limits(row: Any, text: str, start: int, end: int) -> Any:
    if end - start > MOST_CHARACTERS:
        return RowError(TOO_LONG)
    if text.count("{", start, end) + text.count("[", start, end) > MOST_NESTING and is_too_deep(row):
        return RowError(TOO_DEEP)
    return row


class _Scanner:
    """Reads JSON values from a window of the text. A fault stops it, since nothing says where the next row starts."""

    def __init__(self, text: io.TextIOWrapper, file: File) -> None:
        self._text = text
        self._file = file
        self._window = ""
        self._position = 0
        self._line = 1

    def rows(self, skip: int = 0) -> Iterator[Row]:
        opening = self._text.read(skip)
        self._line += opening.count("\n")
        in_array = False
        while character := self._peek():
            if character != ("]" if in_array else "["):
                yield self._line, self._value()
                continue
            in_array = not in_array
            self._position += 1
            if opening and not in_array:
                self._extend()
                closing = self._window[self._position :].rstrip()
                if not _only_describes('{"": 0' + closing, self._file):
                    raise self._fault("has more beside the list of rows, or is cut short. Keep only the list")
                self._file.wrapper = opening, closing
                return
        if in_array:
            raise self._fault("ends before its JSON does. The file is cut short: save or download it again")

    def _advance(self, position: int) -> None:
        self._line += self._window.count("\n", self._position, position)
        self._position = position

    def _extend(self) -> bool:
        rest = self._window[self._position :]
        if more := self._text.read(max(CHUNK_CHARACTERS, len(rest))):
            self._window, self._position = rest + more, 0
        return bool(more)

    def _peek(self) -> str:
        while True:
            self._advance(_skip(self._window, self._position))
            if self._position < len(self._window) or not self._extend():
                return self._window[self._position : self._position + 1]

    def _value(self) -> Any:
        while True:
            try:
                row, end = self._file.decoder.raw_decode(self._window, self._position)
            except RecursionError:
                raise self._fault(f"is {TOO_DEEP}. Repair it") from None
            except json.JSONDecodeError as error:
                may_go_on = error.msg.startswith("Unterminated") or len(self._window) - error.pos < 16
                if may_go_on and len(self._window) - self._position > MOST_CHARACTERS:
                    raise self._fault(f"starts a row {TOO_LONG}. Split it") from None
                if may_go_on and self._extend():
                    continue
                self._advance(error.pos)
                raise self._fault(f"is not valid JSON ({error.msg.removesuffix(' at')}). Repair it") from None
            if not isinstance(row, dict) and len(self._window) - end < 16 and self._extend():
                continue  # the window may have cut a number in two
            row = _within_limits(row, self._window, self._position, end)
            self._advance(end)
            return row

    def _fault(self, problem: str) -> InputError:
        return InputError(f"{self._file.name}, line {self._line} {problem}.")


def save_rows(rows: Iterable[Row], path: Path) -> int:
    count = 0
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w", encoding="utf-8", newline="\n") as file:
        for line, row in rows:
            try:
                if isinstance(row, RowError):
                    raise row
                if is_too_deep(row):
                    raise RowError(TOO_DEEP)
                if len(text := dump_json(row)) > MOST_CHARACTERS:
                    raise RowError(TOO_LONG)
                file.write(f"[{line}, {text}, null]\n")
            except RowError as error:
                file.write(json.dumps([line, None, str(error)]) + "\n")
            count += 1
    return count


def saved_rows(stream: IO[bytes]) -> Iterator[Row]:
    for saved in stream:
        line, row, fault = DECODER.decode(saved.decode())
        yield int(line), row if fault is None else (PassedOverError if fault == FORGOTTEN_ROW else RowError)(fault)
