"""Where a request log's files are: a folder or a bucket. No server writes over what a file holds.

`add` returns once lines are stored. `append` returns as soon as they would outlive this process, and `settle` then
stores all that was appended before the last `seal`.
"""

import contextlib
import os
import secrets
from collections.abc import Callable
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from tunelathe.data.erasing.logs import held
from tunelathe.destinations import local_path
from tunelathe.environment import home, make_folder
from tunelathe.errors import InputError, TransientError
from tunelathe.files import sha256

_FULL_BYTES = 2**20
_WRITE_SECONDS = 5
_LEAST_BYTES_PER_SECOND = 2**17
_UNNOTICED = getattr(os, "O_NOATIME", 0)

Stamp = tuple[int, ...]
"""Changes when someone else reads, edits or replaces a file."""


def open_place(location: str) -> "Place":
    if location.startswith("s3://"):
        return _Bucket(location)
    if "://" in location:
        raise InputError(f"The log {location} is neither a folder nor an s3://BUCKET/PREFIX address.")
    return _Folder(local_path(location))


class _Unsettled:
    """The names of the files that were appended to, and are not stored yet."""

    def __init__(self) -> None:
        self._open: set[str] = set()
        self._sealed: set[str] = set()

    def seal(self) -> None:
        """Call it between two appends."""
        self._sealed |= self._open
        self._open = set()


class _Folder(_Unsettled):
    """Appends to its files, which are their owner's alone."""

    def __init__(self, root: Path) -> None:
        super().__init__()
        self.url = str(root)
        self._root = root

    def read(self, name: str) -> bytes:
        """A file's content, which is empty if it is absent."""
        with contextlib.suppress(FileNotFoundError):
            try:
                descriptor = os.open(self._root / name, os.O_RDONLY | _UNNOTICED)  # so that its stamp stays
            except PermissionError:  # only the owner may read so
                descriptor = os.open(self._root / name, os.O_RDONLY)
            with os.fdopen(descriptor, "rb") as file:
                return file.read()
        return b""

    def add(self, name: str, lines: bytes) -> None:
        """Store lines, whole or not at all, in a file that is new or has a stamp."""
        self.write(name, lines, syncs=True)

    def append(self, name: str, lines: bytes) -> None:
        self.write(name, lines, syncs=False)
        self._open.add(name)

    def settle(self) -> None:
        while self._sealed:
            with contextlib.suppress(FileNotFoundError):
                descriptor = os.open(self._root / self._sealed.pop(), os.O_WRONLY)
                try:
                    os.fsync(descriptor)
                finally:
                    os.close(descriptor)

    def close(self) -> None:
        pass

    def write(self, name: str, lines: bytes, *, syncs: bool) -> None:
        self._root.mkdir(0o700, parents=True, exist_ok=True)
        with held(self._root / name, os.O_WRONLY | os.O_APPEND | os.O_CREAT) as descriptor:
            size = os.fstat(descriptor).st_size
            try:
                while lines:
                    lines = lines[os.write(descriptor, lines) :]
                if syncs:
                    os.fsync(descriptor)
            except OSError:
                os.ftruncate(descriptor, size)  # a full disk must leave no half line
                raise

    def stamp(self, name: str) -> Stamp | None:
        """The state of a file that more can be added to."""
        try:
            found = (self._root / name).stat()
        except OSError:
            return None
        return (
            (found.st_ino, found.st_size, found.st_mtime_ns, found.st_atime_ns) if found.st_size < _FULL_BYTES else None
        )


class _Bucket(_Unsettled):
    """Writes each file once, since S3 cannot append. It gives up within seconds, for `/health` to say so.

    What is appended waits in an outbox on this machine. The next server sends what a dead one has left there.
    """

    def __init__(self, url: str) -> None:
        from tunelathe.store.s3 import S3Storage
        from tunelathe.store.s3_client import S3Client

        super().__init__()
        S3Storage(url).check()
        self.url = url.rstrip("/")
        self._bucket, _, self._prefix = f"{self.url}/".removeprefix("s3://").partition("/")
        self._client = S3Client(self._bucket)
        outboxes = make_folder(home() / "outbox" / sha256(f"{self._client.server} {self.url}".encode())[:16])
        self._waiting = outboxes / secrets.token_hex(8)
        self._outbox = _Folder(self._waiting)
        self._lock = _lock_of(self._waiting)
        self._lock.acquire()
        self._waiting.mkdir(0o700)
        for other in outboxes.glob("*/"):
            with contextlib.suppress(Timeout, FileNotFoundError), _lock_of(other):
                self._take_over(other)

    def _take_over(self, outbox: Path) -> None:
        for path in outbox.iterdir():
            path.rename(self._waiting / path.name)
            self._sealed.add(path.name)
        _remove(outbox)

    def read(self, name: str) -> bytes:
        if waiting := self._outbox.read(name):
            return waiting
        try:  # without max_concurrency, s3fs first asks for the size
            return bytes(self._call(name, lambda s3, path: s3.cat_file(path, max_concurrency=1)))
        except FileNotFoundError:
            return b""

    def add(self, name: str, lines: bytes) -> None:
        # The client's own limits do not cover sending, so a server that has frozen would be waited for without end.
        seconds = _WRITE_SECONDS + len(lines) / _LEAST_BYTES_PER_SECOND
        self._call(name, lambda s3, path: s3.pipe_file(path, lines, timeout=seconds))

    def append(self, name: str, lines: bytes) -> None:
        self._outbox.write(name, lines, syncs=False)
        self._open.add(name)

    def settle(self) -> None:
        for name in sorted(self._sealed):
            # Held until it is gone, so that `forget` finds its lines either here or in the bucket.
            with contextlib.ExitStack() as stack:
                with contextlib.suppress(FileNotFoundError):
                    stack.enter_context(held(self._waiting / name, os.O_RDONLY))
                if lines := self._outbox.read(name):
                    self.add(name, lines)
                (self._waiting / name).unlink(missing_ok=True)
            self._sealed.remove(name)

    def close(self) -> None:
        with contextlib.suppress(OSError):  # it still holds files
            _remove(self._waiting)
        self._lock.release()

    def stamp(self, name: str) -> Stamp | None:
        return self._outbox.stamp(name) if name in self._open else None

    def _call(self, name: str, request: Callable[[Any, str], Any]) -> Any:
        key = self._prefix + name

        def attempt() -> Any:
            return self._client.call(key, lambda s3: request(s3, f"{self._bucket}/{key}"), "quick")

        with contextlib.suppress(TransientError):  # such as a kept connection that the server has closed
            return attempt()
        return attempt()


def _lock_of(outbox: Path) -> FileLock:
    return FileLock(outbox.with_suffix(".lock"), timeout=0, thread_local=False)


def _remove(outbox: Path) -> None:
    outbox.rmdir()
    outbox.with_suffix(".lock").unlink(missing_ok=True)


Place = _Folder | _Bucket
