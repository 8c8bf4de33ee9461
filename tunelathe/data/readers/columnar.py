"""Parquet and Arrow files, with what `datasets` adds to them undone: class numbers, JSON columns, padded structs."""

import json
from collections.abc import Callable, Iterator
from typing import IO, Any

import pyarrow as pa
import pyarrow.parquet

from tunelathe.data.example import RowError
from tunelathe.data.readers.text import File, Row
from tunelathe.data.values import MOST_CHARACTERS, TOO_LONG, structure
from tunelathe.errors import InputError

_ROWS_AT_ONCE = 512

Convert = Callable[[Any], Any]


def columnar_rows(stream: IO[bytes], file: File, magic: bytes) -> Iterator[Row]:
    number = 0
    try:
        for batch in _batches(stream, magic):
            names, converters = batch.schema.names, _converters(batch.schema)
            if twice := next((name for name in names if names.count(name) > 1 and file.names_columns([name])), None):
                raise InputError(f"{file.name} has two columns called '{twice}'. Rename one.")
            for start in range(0, len(batch), _ROWS_AT_ONCE):
                part = batch.slice(start, _ROWS_AT_ONCE)
                is_large = part.nbytes > MOST_CHARACTERS
                for index, row in enumerate(_as_dicts(part)):
                    number += 1
                    try:
                        if is_large and part.slice(index, 1).nbytes > MOST_CHARACTERS < len(str(row)):
                            raise RowError(TOO_LONG)
                        yield (
                            number,
                            row
                            | {
                                name: convert(row[name])
                                for name, convert in converters.items()
                                if type(row[name]) is not RowError
                            },
                        )
                    except RowError as error:
                        yield number, error
    except (pa.ArrowException, OSError, UnicodeError) as error:
        if isinstance(error, OSError) and type(error) is not OSError:
            raise  # the disk or the network
        raise InputError(f"{file.name} is not a sound Parquet or Arrow file ({error}). Save it again.") from None


def _as_dicts(part: pa.RecordBatch) -> list[dict[str, Any]]:
    """A date past Python's last spoils only the rows that read its column."""

    def values(name: str, column: pa.Array) -> list[Any]:
        try:
            return list(column.to_pylist())
        except OverflowError:
            return [RowError(f"'{name}' holds a date that is out of range")] * len(column)

    names = part.schema.names
    return [dict(zip(names, row, strict=True)) for row in zip(*map(values, names, part.columns), strict=True)]


def _batches(stream: IO[bytes], magic: bytes) -> Iterator[pa.RecordBatch]:
    if magic.startswith(b"PAR1"):
        table = pyarrow.parquet.ParquetFile(stream, buffer_size=2**20, pre_buffer=False)
        yield from table.iter_batches(_ROWS_AT_ONCE, use_threads=False)
    elif magic.startswith(b"ARROW1"):
        reader = pa.ipc.open_file(stream)
        yield from map(reader.get_batch, range(reader.num_record_batches))
    else:
        yield from pa.ipc.open_stream(stream)


def _converters(schema: pa.Schema) -> dict[str, Convert]:
    converters = {column.name: convert for column in schema if (convert := _converter(column.type))}
    described = json.loads((schema.metadata or {}).get(b"huggingface", "{}"))
    for name, feature in described.get("info", {}).get("features", {}).items():
        if name in schema.names and isinstance(feature, dict) and feature.get("_type") == "ClassLabel":
            converters[name] = dict(enumerate(feature["names"])).get
    return converters


def _converter(kind: pa.DataType) -> Convert | None:
    """None where the value can stay as it is."""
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
