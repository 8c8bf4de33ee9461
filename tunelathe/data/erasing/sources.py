"""Takes the rows that hold forgotten texts out of a source's file, before the store gets a copy of it."""

import itertools
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tunelathe.data.erasing.contents import contents
from tunelathe.data.erasing.logs import holding
from tunelathe.data.erasing.texts import Texts, as_searched, recognised
from tunelathe.data.example import RowError
from tunelathe.data.log_files import is_log
from tunelathe.data.readers import File, read_rows
from tunelathe.data.readers.json_rows import FORGOTTEN_ROW, SAVED_SUFFIX, save_rows
from tunelathe.data.readers.text import Row
from tunelathe.errors import InputError
from tunelathe.files import files_under
from tunelathe.privacy import handling_rows
from tunelathe.recipe.data import Source
from tunelathe.work.base import Context, Fingerprint
from tunelathe.work.kinds import PinnedSource

_READING = {"encoding", "sheet", "header", "sample_by", "columns"}
_A_ROW_A_LINE = (".csv", ".tsv", ".jsonl")
_ROWS_AT_ONCE = 2000


def reading_of(source: Source) -> dict[str, Any]:
    """The keys of a source that decide which rows a file gives."""
    return source.model_dump(mode="json", include=_READING, exclude_defaults=True)


def forgotten_in(fingerprints: list[Fingerprint], path: Path, name: str, source: Source) -> Texts | None:
    """The forgotten texts that a source's file holds, if it holds any."""
    texts = recognised(fingerprints, contents(path, name, [source.encoding]))
    # A fingerprint also fits the middle of a word, which does not count.
    return texts if texts and any(map(texts.are_in, contents(path, name, [source.encoding]))) else None


def leave_out_forgotten(fingerprints: list[Fingerprint], folder: Path, pin: PinnedSource, context: Context) -> None:
    """Replace each of a fetched source's files that holds a forgotten text."""
    source = Source(source=pin.source, **pin.reading or {})
    for name, path in files_under(folder).items():
        with handling_rows(), tempfile.TemporaryDirectory(dir=context.scratch) as scratch:
            texts = forgotten_in(fingerprints, path, name, source)
            if not texts:
                continue
            if pin.reading is None:
                raise InputError(f"{name} holds a text that was forgotten after the run began. Start a new run.")
            copy, lines = copy_without(texts, path, File(name, source, context.notices), Path(scratch))
            path.unlink()
            copy.rename(folder / copy.relative_to(scratch))
        if lines:
            context.notices.append(
                f"{len(lines):,} rows of {name.removesuffix(SAVED_SUFFIX)} hold a text that was forgotten, and are "
                f"left out. The first is on line {lines[0]}. Remove them from that file too."
            )


def rows_holding(texts: Texts, path: Path, file: File) -> Iterator[Any]:
    """Those of a file's rows that hold a text, with all their columns."""
    with path.open("rb") as stream:
        rows = (row for _, row in read_rows(stream, file))
        while some := list(itertools.islice(rows, _ROWS_AT_ONCE)):
            yield from (some[place] for place in texts.places(list(map(as_searched, some))))


def copy_without(texts: Texts, path: Path, file: File, folder: Path) -> tuple[Path, list[int]]:
    """Copy a file into `folder`, without the rows that hold a text. Gives the copy and the lines of those rows.

    Any format becomes saved rows, which keep their lines and have a reason in place of each row that is left out.
    """
    if is_log(file.name):
        return _log_without(texts, path, folder / file.name)
    target = folder / (file.name.removesuffix(SAVED_SUFFIX) + SAVED_SUFFIX)
    left_out = []

    def kept(rows: Iterator[Row]) -> Iterator[Row]:
        while some := list(itertools.islice(rows, _ROWS_AT_ONCE)):
            for place in texts.places([as_searched(row) for _, row in some]):
                line, _ = some[place]
                left_out.append(line)
                some[place] = line, RowError(FORGOTTEN_ROW)
            yield from some

    with path.open("rb") as stream:
        save_rows(kept(read_rows(stream, file)), target)
    return target, left_out


def copy_without_lines(texts: Texts, path: Path, rows: set[int], target: Path) -> bool:
    """Copy a file with those rows' lines left blank, which is far quicker than reading all rows.

    It does nothing, and says so, unless each row is one whole line and no other line holds a text.
    """
    if target.suffix.lower() not in _A_ROW_A_LINE:
        return False
    lines = path.read_bytes().splitlines(keepends=True)
    places = set(texts.places(lines))
    is_open = any(lines[place].count(b'"') % 2 for place in places)  # a quoted cell goes on in the next line
    if is_open or not places or {place + 1 for place in places} != rows:
        return False
    _write_blanked(lines, places, target)
    return True


def _log_without(texts: Texts, path: Path, target: Path) -> tuple[Path, list[int]]:
    lines = path.read_bytes().splitlines(keepends=True)
    places = holding(texts, lines)
    _write_blanked(lines, places, target)
    return target, sorted(place + 1 for place in places)


def _write_blanked(lines: list[bytes], places: set[int], target: Path) -> None:
    """Write the lines with those places blank, so that the others keep their numbers."""
    target.parent.mkdir(parents=True, exist_ok=True)
    target.write_bytes(b"".join(b"\n" if place in places else line for place, line in enumerate(lines)))
