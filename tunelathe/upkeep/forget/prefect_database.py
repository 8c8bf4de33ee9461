"""Takes texts out of the database of `tunelathe up`, whether or not its server is running.

Prefect's API cannot delete a log's line or an event, and SQLite keeps what is deleted until it is told otherwise.
"""

import contextlib
import json
import sqlite3
from collections.abc import Iterator
from pathlib import Path

from tunelathe.data.erasing.texts import Texts
from tunelathe.environment import home
from tunelathe.errors import TunelatheError
from tunelathe.upkeep.forget.redaction import redacted_value

_QUOTING = {
    "artifact": ("data", "description", "metadata_"),
    "artifact_collection": ("data", "description", "metadata_"),
    "log": ("message",),
    "flow_run": ("parameters",),
    "flow_run_state": ("message", "data"),
    "task_run_state": ("message", "data"),
    "events": ("payload", "resource", "related"),
    "event_resources": ("resource",),
    "automation_event_follower": ("follower",),
    "composite_trigger_child_firing": ("child_firing",),
    "automation_bucket": ("last_event",),
}
"""By table, the columns that can quote a row."""
_PATIENCE_SECONDS = 60


def database_file() -> Path:
    return home() / "server" / "prefect.db"


def erase_from_database(texts: Texts, *, remove: bool) -> int:
    """Count the cells that hold a text, and replace each such string with a mark if asked to `remove` them."""
    path = database_file()
    if not path.exists():
        return 0
    try:
        with contextlib.closing(sqlite3.connect(path, _PATIENCE_SECONDS, isolation_level=None)) as database:
            cells = list(_cells_holding(database, texts))
            if remove:
                for table, column, row, value in cells:
                    update = f"UPDATE {table} SET {column} = ? WHERE rowid = ? AND {column} = ?"
                    database.execute(update, (_redacted(texts, value), row, value))
                _wipe_free_space(database)
    except sqlite3.Error as error:
        raise TunelatheError(f"Cannot erase from {path} ({error}). Stop `tunelathe up`, and try again.") from error
    return len(cells)


def _cells_holding(database: sqlite3.Connection, texts: Texts) -> Iterator[tuple[str, str, int, str]]:
    for table, columns in _QUOTING.items():
        present = {name for _, name, *_ in database.execute(f"PRAGMA table_info({table})")}
        for column in present.intersection(columns):
            cursor = database.execute(f"SELECT rowid, {column} FROM {table} WHERE typeof({column}) = 'text'")
            while rows := cursor.fetchmany(1000):
                for place in texts.places([f"{value}\0" for _, value in rows]):
                    row, value = rows[place]
                    yield table, column, row, value


def _redacted(texts: Texts, cell: str) -> str:
    """A cell that is JSON stays so, since Prefect parses it."""
    try:
        value = redacted_value(texts, json.loads(cell))
    except ValueError:
        return texts.redacted(cell)
    return json.dumps({} if texts.are_in_value(value) and isinstance(value, dict) else value)


def _wipe_free_space(database: sqlite3.Connection) -> None:
    """Earlier states of a page lie in free space and in the write-ahead log, even if no cell holds a text now."""
    database.execute("VACUUM")
    is_busy, *_ = database.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchone()
    if is_busy:
        raise sqlite3.OperationalError("it is busy")
