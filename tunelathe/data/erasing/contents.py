"""Reads all the text that a data file holds, whatever its format, without making rows of it."""

import codecs
import contextlib
import io
import itertools
import json
import re
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO

from tunelathe.data.erasing.texts import MOST_CHARACTERS, as_searched
from tunelathe.data.readers import COLUMNAR_STARTS, ZIP_START, File
from tunelathe.data.readers.text import MARKED_ENCODINGS
from tunelathe.download.archives import Budget, inner_name, is_archive, unpack
from tunelathe.errors import InputError
from tunelathe.files import files_under, link_or_copy
from tunelathe.recipe.data import Source
from tunelathe.store.scratch import scratch_folder

_PIECE_CHARACTERS = 2**20
_OVERLAP = 2 * MOST_CHARACTERS
_LEGACY_ENCODINGS = (
    *(f"cp{page}" for page in (874, 932, 949, 950, *range(1250, 1259))),
    *("gb18030", "euc_jp", "iso8859_2", "koi8_r", "mac_roman"),
)
"""Windows' code pages, in one of which Excel saves a CSV, and the others that are still met."""
_XML_TAG = re.compile(r"<[^>]*>")


def contents(path: Path, name: str, encodings: Sequence[str | None] = ()) -> Iterator[str]:
    """A file's text in pieces, which overlap so that no text is cut in two.

    `encodings` are those that it may have, among which None stands for one that nobody has named.
    """
    return itertools.chain.from_iterable(readings(path, name, encodings))


def readings(path: Path, name: str, encodings: Sequence[str | None]) -> Iterator[Iterator[str]]:
    """Those pieces, apart for each encoding and each file of an archive. Finish one reading before the next."""
    if is_archive(name):
        yield from _unpacked(path, name, encodings)
        return
    with path.open("rb") as stream:
        start = stream.read(8)
        if start.startswith(COLUMNAR_STARTS):
            yield _cells(stream, name)
        elif start.startswith(ZIP_START):
            yield _workbook(stream, name)
        else:
            for encoding in _possible_encodings(stream, json.detect_encoding(start), encodings):
                yield _decoded(stream, encoding)


def is_workbook(path: Path) -> bool:
    with path.open("rb") as stream:
        return stream.read(len(ZIP_START)) == ZIP_START


def _possible_encodings(stream: IO[bytes], detected: str, named: Sequence[str | None]) -> list[str]:
    """A run that refuses a file for its encoding has stored it already, and no recipe says what that is."""
    if detected in MARKED_ENCODINGS:
        return [detected]
    guessed = _LEGACY_ENCODINGS if None in named and not _is_utf_8(stream) else ()
    return list(dict.fromkeys([detected, *filter(None, named), *guessed]))


def _is_utf_8(stream: IO[bytes]) -> bool:
    stream.seek(0)
    decoder = codecs.getincrementaldecoder("utf-8")()
    try:
        while piece := stream.read(_PIECE_CHARACTERS):
            decoder.decode(piece)
    except UnicodeError:
        return False
    return True


def _decoded(stream: IO[bytes], encoding: str) -> Iterator[str]:
    stream.seek(0)
    text = io.TextIOWrapper(stream, encoding, errors="replace")
    try:
        before = ""
        with contextlib.suppress(UnicodeError):  # UTF-16 refuses a file that is none
            while piece := text.read(_PIECE_CHARACTERS):
                yield before + piece
                before = piece[-_OVERLAP:]
    finally:
        text.detach()


def _cells(stream: IO[bytes], name: str) -> Iterator[str]:
    from tunelathe.data.readers.columnar import columnar_rows

    rows = []
    for _, row in columnar_rows(stream, File(name, Source(source=name))):
        rows.append(row)
        if len(rows) == 1000:
            yield as_searched(rows)
            rows = []
    yield as_searched(rows)


def _workbook(stream: IO[bytes], name: str) -> Iterator[str]:
    """Every sheet, comment and property. A cell's text may be split over several tags."""
    try:
        with zipfile.ZipFile(stream) as workbook:
            for member in workbook.namelist():
                with workbook.open(member) as part:
                    for piece in _decoded(part, "utf-8"):
                        yield _XML_TAG.sub(" ", piece)
    except (zipfile.BadZipFile, zlib.error, EOFError) as error:
        raise InputError(f"{name} is not a sound xlsx workbook ({error}). Save it again.") from None


def _unpacked(path: Path, name: str, encodings: Sequence[str | None]) -> Iterator[Iterator[str]]:
    with scratch_folder() as scratch:
        archive = scratch / Path(name).name
        link_or_copy(path, archive)
        unpack(archive, scratch / "inside" / inner_name(archive.name), Budget(name))
        for inner, file in files_under(scratch / "inside").items():
            yield from readings(file, inner, encodings)
