"""Takes lines out of a request log, in a folder or on S3, while servers go on writing to it.

A server holds a shared lock on a local file while it adds to it or sends it, and an edit waits for that. A file on S3
is written only once, so no edit can collide with a server there.
"""

import contextlib
import fcntl
import json
import os
import shutil
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta
from pathlib import Path, PurePosixPath

from tunelathe.data.erasing.texts import Texts
from tunelathe.data.log_files import FEEDBACK, REQUESTS, is_log
from tunelathe.store.storage import LocalStorage, Storage
from tunelathe.working_folders import remove_leftovers, staged_in

Unwanted = Callable[[Sequence[bytes]], set[int]]
"""Gives the places of those of a file's lines that are to go."""

_OUR_FIGURES = ("time", "usage", "seconds", "confidence")


@contextlib.contextmanager
def held(path: Path, flags: int, lock: int = fcntl.LOCK_SH) -> Iterator[int]:
    """Open and lock the file that has this name, which is another one if an edit has replaced it meanwhile."""
    while True:
        descriptor = os.open(path, flags, 0o600)
        try:
            with contextlib.suppress(OSError):  # a file system without locks
                fcntl.flock(descriptor, lock)
            if _is_at(descriptor, path):
                yield descriptor
                return
        finally:
            os.close(descriptor)


def _is_at(descriptor: int, path: Path) -> bool:
    with contextlib.suppress(FileNotFoundError):
        return os.path.samestat(os.fstat(descriptor), path.stat())
    return False


def holding(texts: Texts, lines: Sequence[bytes]) -> set[int]:
    """The places of the lines that hold a text, other than in a time or a count."""

    def holds(line: bytes) -> bool:
        record = _parsed(line)
        return not record or texts.are_in_value([value for key, value in record.items() if key not in _OUR_FIGURES])

    return {place for place in texts.places(lines) if holds(lines[place])}


class LogFiles:
    """The files of one log, or of the outboxes in which lines wait for S3."""

    def __init__(self, storage: Storage) -> None:
        self._storage = storage
        self.url = storage.url
        found = [name for name in (each.lstrip("/") for each in storage.walk("")) if is_log(name)]
        self.names = [name for name in found if name.endswith((REQUESTS, FEEDBACK)) and not name.startswith(".")]
        self.packed = [name for name in found if not name.endswith((REQUESTS, FEEDBACK))]
        """Those that someone has compressed, which cannot be edited."""
        self._newest = max(self.names, default="")
        """It stays even when it is empty, since it marks the place as a log."""

    def count(self, unwanted: Unwanted) -> dict[str, int]:
        """How many unwanted lines each file has, of those that have any."""
        with ThreadPoolExecutor(8) as pool:
            counts = pool.map(lambda name: len(unwanted(self._lines(name))), self.names)
            return {name: count for name, count in zip(self.names, counts, strict=True) if count}

    def remove(self, unwanted: Unwanted) -> dict[str, int]:
        """Take the unwanted lines out, and count them by file."""
        if isinstance(self._storage, LocalStorage):
            remove_leftovers(self._storage.root)
        counts = self.count(unwanted)
        for name in counts:
            with contextlib.suppress(FileNotFoundError), self._locked(name):
                lines = self._lines(name)
                places = unwanted(lines)
                self._replace(name, b"".join(line for place, line in enumerate(lines) if place not in places))
        return counts

    def expire(self, days: float) -> None:
        """Remove the lines that are older than so many days. A file's name says when it was begun."""
        oldest = datetime.now(UTC) - timedelta(days=min(days, 36500))
        self.names = [name for name in self.names if PurePosixPath(name).name < f"{oldest:%Y%m%d-%H%M%S}~"]
        self.remove(lambda lines: {n for n, line in enumerate(lines) if _time_of(line) < oldest.isoformat()})

    def _lines(self, name: str) -> list[bytes]:
        return (self._storage.read(name) or b"").splitlines(keepends=True)

    def _locked(self, name: str) -> contextlib.AbstractContextManager[object]:
        if isinstance(self._storage, LocalStorage):
            return held(self._storage.root / name, os.O_RDWR, fcntl.LOCK_EX)
        return contextlib.nullcontext()

    def _replace(self, name: str, content: bytes) -> None:
        if not content and name != self._newest:
            self._storage.delete(name)
        elif isinstance(self._storage, LocalStorage):
            _rewrite(self._storage.root, name, content)
        else:
            self._storage.write(name, content)


def _rewrite(root: Path, name: str, content: bytes) -> None:
    """Replace a local file with one that has its owner and its permissions, so that its server can still add to it."""
    path = root / name
    with staged_in(root) as partial:
        with partial.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        shutil.copymode(path, partial)
        with contextlib.suppress(PermissionError):
            os.chown(partial, path.stat().st_uid, path.stat().st_gid)
        partial.replace(path)


def _parsed(line: bytes) -> dict[str, object]:
    """A line's record, which is empty if an edit has left something else."""
    with contextlib.suppress(ValueError, RecursionError):
        if isinstance(record := json.loads(line), dict):
            return record
    return {}


def _time_of(line: bytes) -> str:
    return str(_parsed(line).get("time", ""))
