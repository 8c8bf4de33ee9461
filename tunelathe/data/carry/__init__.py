"""Writes a user's table out again with columns added, and nothing else changed.

A file that stays in its format is copied. Otherwise its cells keep their places in a table, or their names in JSON.
"""

import collections
import contextlib
from collections.abc import Iterator, Sequence
from pathlib import Path, PurePosixPath
from typing import IO, Any

from tunelathe.data.carry.added import Added, lines_with, read_layout
from tunelathe.data.carry.columnar import copy_columnar, write_parquet
from tunelathe.data.carry.delimited import copy_delimited
from tunelathe.data.column_names import unique_names
from tunelathe.data.example import RowError
from tunelathe.data.readers import File, Format, file_format, open_records, read_rows
from tunelathe.data.rows import source_rows
from tunelathe.data.values import Repeated
from tunelathe.data.writers import DELIMITERS, GRID_SUFFIXES, Line, Rows, write_grid, write_json_rows
from tunelathe.recipe.data import Source

__all__ = ["Added", "carry", "write_table"]


def carry(paths: dict[str, Path], source: Source, added: Added, target: Path, suffix: str) -> None:
    """Write the rows of a source's files to `target`, in the format that `suffix` names."""
    name, path = next(iter(paths.items()), ("", None))
    file = File(name, source, is_carried=True)
    if path and len(paths) == 1:
        with path.open("rb") as stream:
            kind = file_format(stream, file)
            if kind in ("delimited", "workbook") and suffix in GRID_SUFFIXES:
                return _carry_table(stream, file, kind, added, target, suffix)
            if kind == "columnar" and suffix == ".parquet":
                return copy_columnar(stream, added, target)
            if kind == "json" and suffix == ".json":
                collections.deque(read_rows(stream, file), maxlen=0)  # its wrapper ends after its last row
    return _carry_objects(paths, file, added, target, suffix)


def _carry_table(stream: IO[bytes], file: File, kind: Format, added: Added, target: Path, suffix: str) -> None:
    with open_records(stream, file, kind) as records:
        layout = read_layout(records, file, added)
    if kind == "delimited" and suffix in DELIMITERS and copy_delimited(stream, file, layout, added, target, suffix):
        return None
    if kind == "workbook" and suffix == PurePosixPath(file.name).suffix.lower():
        from tunelathe.data.carry.workbook import copy_workbook

        return copy_workbook(stream, file, layout, added, target)

    def lines() -> Iterator[Line]:
        with open_records(stream, file, kind) as records:
            for cells, more in lines_with(records, layout, added):
                if more:
                    yield Line((cells + [""] * layout.filled_width)[: layout.filled_width], more)
                elif not (cells and str(cells[0]).startswith("sep=")):  # the separator may be another now
                    yield Line(cells, more)

    return write_grid(target, suffix, lines, was_text=kind == "workbook")


def _carry_objects(paths: dict[str, Path], file: File, added: Added, target: Path, suffix: str) -> None:
    def given() -> Iterator[tuple[dict[str, Any], dict[str, Any]]]:
        with contextlib.closing(source_rows(paths, file.source, [], is_carried=True)) as rows:
            for more, (_, _, row) in zip(added.rows(), rows, strict=False):  # `max_samples` leaves rows over
                yield _as_object(row), more

    renamed = added.renames({name for row, _ in given() for name in row})

    def rows() -> Iterator[dict[str, Any]]:
        for row, more in given():
            yield {renamed.get(name, name): getattr(cell, "typed", cell) for name, cell in row.items()} | more

    if suffix in (".jsonl", ".json"):
        return write_json_rows(target, rows, file.wrapper if suffix == ".json" else None)
    names = [name for name in dict.fromkeys(name for row in rows() for name in row) if name not in added.names]
    return write_table(target, suffix, rows, names, added.names)


def write_table(target: Path, suffix: str, rows: Rows, names: list[str], added: Sequence[str] = ()) -> None:
    """Write rows in the format that `suffix` names. The columns `added` hold a model's text, and come last."""
    if suffix in (".jsonl", ".json"):
        return write_json_rows(target, rows, ("", "") if suffix == ".json" else None)
    if suffix == ".parquet":
        return write_parquet(target, rows, [*names, *added])

    def lines() -> Iterator[Line]:
        yield Line(names, list(added))
        for row in rows():
            yield Line([row.get(name) for name in names], [row.get(name) for name in added])

    return write_grid(target, suffix, lines)


def _as_object(row: Any) -> dict[str, Any]:
    if isinstance(row, Repeated):
        names = unique_names([name for name, _ in row.pairs])
        return {name: value for name, (_, value) in zip(names, row.pairs, strict=True)}
    if isinstance(row, dict):
        return row
    return {} if isinstance(row, RowError) else {"messages" if isinstance(row, list) else "value": row}
