"""Parquet and Arrow files, with what `datasets` adds to them undone: class numbers, JSON columns, padded structs."""

import io
import json
from collections.abc import Callable, Iterator
from typing import IO, Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet

from tunelathe.data.column_names import unique_names
from tunelathe.data.example import RowError
from tunelathe.data.readers.text import File, Row
from tunelathe.data.values import MOST_CHARACTERS, TOO_LONG, structure
from tunelathe.download.archives import Budget
from tunelathe.errors import InputError

_ROWS_AT_ONCE = 512
_MOST_BYTES_PER_CHARACTER = 4

Converter = Callable[[Any], Any]


def columnar_rows(stream: IO[bytes], file: File) -> Iterator[Row]:
    number = 0
    budget = Budget(file.name, stream.seek(0, io.SEEK_END))
    try:
        for batch in _batches(stream, budget):
            names = unique_names(batch.schema.names)
            converters = _converters(batch.schema, names)
            budget.spend(_decoded_bytes(*batch.columns))
            for row in (row for part in _parts(batch) for row in _as_dicts(part, names)):
                number += 1
                try:
                    if isinstance(row, RowError):
                        raise row
                    usable = {name: convert for name, convert in converters.items() if type(row[name]) is not RowError}
                    yield number, row | {name: convert(row[name]) for name, convert in usable.items()}
                except RowError as error:
                    yield number, error
    except (pa.ArrowException, OSError, UnicodeError) as error:
        if isinstance(error, OSError) and type(error) is not OSError:
            raise  # the disk or the network
        raise InputError(f"{file.name} is not a sound Parquet or Arrow file ({error}). Save it again.") from None


def _decoded_bytes(*arrays: pa.Array) -> int:
    """Estimate the size of values in Python, where each use of a dictionary's entry is a copy."""
    total = 0
    for array in arrays:
        kind = array.type
        if pa.types.is_dictionary(kind) and (
            pa.types.is_string(kind.value_type) or pa.types.is_binary(kind.value_type)
        ):
            total += pc.sum(pc.binary_length(array.dictionary).take(array.indices)).as_py() or 0
        elif pa.types.is_struct(kind):
            total += _decoded_bytes(*array.flatten())
        elif hasattr(kind, "value_field"):
            total += _decoded_bytes(array.flatten())
        else:
            total += array.nbytes
    return total


def _parts(batch: pa.RecordBatch) -> Iterator[pa.RecordBatch]:
    """Slices that are single rows, or no larger than one row may be."""
    if len(batch) > 1 and (len(batch) > _ROWS_AT_ONCE or _decoded_bytes(*batch.columns) > MOST_CHARACTERS):
        yield from _parts(batch.slice(0, len(batch) // 2))
        yield from _parts(batch.slice(len(batch) // 2))
    else:
        yield batch


def _as_dicts(part: pa.RecordBatch, names: list[str]) -> list[dict[str, Any] | RowError]:
    """Turn a batch into rows. A date past Python's last spoils only the rows that read its column."""
    size = _decoded_bytes(*part.columns) if len(part) == 1 else 0
    if size > _MOST_BYTES_PER_CHARACTER * MOST_CHARACTERS:
        return [RowError(TOO_LONG)]

    def values(name: str, column: pa.Array) -> list[Any]:
        try:
            return list(column.to_pylist())
        except OverflowError:
            return [RowError(f"'{name}' holds a date that is out of range")] * len(column)

    rows = [dict(zip(names, row, strict=True)) for row in zip(*map(values, names, part.columns), strict=True)]
    return [RowError(TOO_LONG) if size > MOST_CHARACTERS < len(str(row)) else row for row in rows]


def open_batches(stream: IO[bytes]) -> tuple[pa.Schema, Iterator[pa.RecordBatch]]:
    """A Parquet or Arrow file's schema, and its rows as it has them."""
    stream.seek(0)
    magic = stream.read(8)
    stream.seek(0)
    if magic.startswith(b"PAR1"):
        table = pyarrow.parquet.ParquetFile(stream, pre_buffer=False)
        return table.schema_arrow, table.iter_batches(_ROWS_AT_ONCE, use_threads=False)
    if magic.startswith(b"ARROW1"):
        reader = pa.ipc.open_file(stream)
        return reader.schema, map(reader.get_batch, range(reader.num_record_batches))
    reader = pa.ipc.open_stream(stream)
    return reader.schema, iter(reader)


def _batches(stream: IO[bytes], budget: Budget) -> Iterator[pa.RecordBatch]:
    """A file's rows, in batches that take little more memory than they do in the file."""
    stream.seek(0)
    if stream.read(4) != b"PAR1":
        yield from open_batches(stream)[1]
        return
    metadata = pyarrow.parquet.read_metadata(stream)
    for number in range(metadata.num_row_groups):
        group = metadata.row_group(number)
        budget.expect(group.total_byte_size)
        # Rows that share a long text are mostly a dictionary's entries, and stay so until their size is known.
        chunks = map(group.column, range(group.num_columns))
        shared = [at for at, c in enumerate(chunks) if c.has_dictionary_page and c.physical_type == "BYTE_ARRAY"]
        options = {"metadata": metadata, "read_dictionary": shared, "buffer_size": 2**20, "pre_buffer": False}
        table = pyarrow.parquet.ParquetFile(stream, **options)
        yield from table.iter_batches(_ROWS_AT_ONCE, [number], use_threads=False)


def _converters(schema: pa.Schema, names: list[str]) -> dict[str, Converter]:
    found = zip(names, map(_converter, schema.types), strict=True)
    converters = {name: convert for name, convert in found if convert}
    described = json.loads((schema.metadata or {}).get(b"huggingface", "{}"))
    for name, feature in described.get("info", {}).get("features", {}).items():
        if name in schema.names and (convert := _class_names(feature)):
            converters[name] = convert
    return converters


def _class_names(feature: Any) -> Converter | None:
    """The function that names the numbers of a Hugging Face ClassLabel, or those of a list of them."""
    if not isinstance(feature, dict):
        return None
    if feature.get("_type") == "ClassLabel":
        return dict(enumerate(feature["names"])).get
    name_of = _class_names(feature.get("feature"))
    return (lambda numbers: numbers and list(map(name_of, numbers))) if name_of else None


def _converter(kind: pa.DataType) -> Converter | None:
    """The function that makes a column's values plain, or None where they can stay as they are."""
    if getattr(kind, "extension_name", None) == "arrow.json":
        return lambda value: structure(value, "a JSON column")
    if pa.types.is_map(kind):
        return lambda pairs: pairs and dict(pairs)
    if pa.types.is_float32(kind):  # 0.1, not 0.10000000149011612
        return lambda value: value and float(pa.scalar(value, kind).cast(pa.string()).as_py())
    if pa.types.is_struct(kind):  # every row has every row's keys, so a null is a key that this row lacked
        fields = {field.name: _converter(field.type) or (lambda value: value) for field in kind}
        return lambda value: value and {key: fields[key](item) for key, item in value.items() if item is not None}
    if hasattr(kind, "value_field") and (inner := _converter(kind.value_type)):
        return lambda items: items and [inner(item) for item in items]
    return None
