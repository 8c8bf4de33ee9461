"""Writes Parquet: rows by name, or a Parquet or Arrow file with columns added, whose own keep their types."""

import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import pyarrow as pa
import pyarrow.parquet as pq

from tunelathe.data.carry.added import Added
from tunelathe.data.readers.columnar import open_batches
from tunelathe.data.values import NAN, JsonNumber, shown_json
from tunelathe.data.writers import Rows, cell_text

_ROWS_AT_ONCE = 1024


def copy_columnar(stream: IO[bytes], added: Added, target: Path) -> None:
    schema, batches = open_batches(stream)
    renamed = added.renames(schema.names)
    types = _column_types(added.rows(), added.names)
    fields = [field.with_name(renamed.get(field.name, field.name)) for field in schema]
    wider = pa.schema([*fields, *types.items()], schema.metadata)
    waiting = added.rows()
    with pq.ParquetWriter(target, wider) as file:
        for batch in batches:
            rows = list(itertools.islice(waiting, len(batch)))
            if len(batch) and not rows:  # `max_samples` leaves the rest out
                break
            columns = [_arrow_column(rows, name, kind) for name, kind in types.items()]
            file.write_batch(pa.record_batch([*batch.slice(0, len(rows)).columns, *columns], schema=wider))


def write_parquet(path: Path, rows: Rows, names: list[str]) -> None:
    types = _column_types(rows(), names)
    waiting = rows()
    with pq.ParquetWriter(path, pa.schema(types)) as file:
        while batch := list(itertools.islice(waiting, _ROWS_AT_ONCE)):
            file.write_table(pa.table({name: _arrow_column(batch, name, kind) for name, kind in types.items()}))


def _column_types(rows: Iterator[dict[str, Any]], names: list[str]) -> dict[str, Any]:
    """Each column's Arrow type. One whose values are not all truth values, or all numbers, is text."""
    found: dict[str, set[str]] = {name: set() for name in names}
    for row in rows:
        for name, cell in row.items():
            value = shown_json(cell) if isinstance(cell, JsonNumber) else cell
            bits = abs(value).bit_length() if type(value) is int else 0
            if value is not None and value is not NAN:
                found[name].add("text" if bits > 63 else "long" if bits > 53 else type(value).__name__)
    fitting = [({"bool"}, pa.bool_()), ({"int", "long"}, pa.int64()), ({"int", "float"}, pa.float64())]
    return {
        name: next((kind for held, kind in fitting if kinds and kinds <= held), pa.string())
        for name, kinds in found.items()
    }


def _arrow_column(rows: list[dict[str, Any]], name: str, kind: Any) -> Any:
    cells = [row.get(name) for row in rows]
    if kind == pa.string():
        cells = [None if cell is None or cell is NAN else str(cell_text(cell)) for cell in cells]
    return pa.array(shown_json(cells), kind)
