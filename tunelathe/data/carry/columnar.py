"""Copies a Parquet or Arrow file to Parquet with columns added. Its own columns keep their types."""

import itertools
from pathlib import Path
from typing import IO

import pyarrow as pa
import pyarrow.parquet as pq

from tunelathe.data.carry.added import Added
from tunelathe.data.readers.columnar import open_batches
from tunelathe.data.writers import arrow_column, column_types


def copy_columnar(stream: IO[bytes], added: Added, target: Path) -> None:
    schema, batches = open_batches(stream)
    renamed = added.renames(schema.names)
    types = column_types(added.rows(), added.names)
    fields = [field.with_name(renamed.get(field.name, field.name)) for field in schema]
    wider = pa.schema([*fields, *types.items()], schema.metadata)
    waiting = added.rows()
    with pq.ParquetWriter(target, wider) as file:
        for batch in batches:
            rows = list(itertools.islice(waiting, len(batch)))
            if len(batch) and not rows:  # `max_samples` leaves the rest out
                break
            columns = [arrow_column(rows, name, kind) for name, kind in types.items()]
            file.write_batch(pa.record_batch([*batch.slice(0, len(rows)).columns, *columns], schema=wider))
