"""Where a request log's files are: a folder or a bucket. Neither ever writes over what a file holds."""

import contextlib
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from tunelathe.destinations import local_path
from tunelathe.errors import InputError, TransientError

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


class _Folder:
    """Appends to its files, which are their owner's alone."""

    def __init__(self, root: Path) -> None:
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
        self._root.mkdir(0o700, parents=True, exist_ok=True)
        descriptor = os.open(self._root / name, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)
        try:
            size = os.fstat(descriptor).st_size
            try:
                while lines:
                    lines = lines[os.write(descriptor, lines) :]
                os.fsync(descriptor)
            except OSError:
                os.ftruncate(descriptor, size)  # a full disk must leave no half line
                raise
        finally:
            os.close(descriptor)

    def stamp(self, name: str) -> Stamp | None:
        """The state of a file that more can be added to."""
        try:
            found = (self._root / name).stat()
        except OSError:
            return None
        return (
            (found.st_ino, found.st_size, found.st_mtime_ns, found.st_atime_ns) if found.st_size < _FULL_BYTES else None
        )


class _Bucket:
    """Writes each file once, since S3 cannot append. It gives up within seconds, for `/health` to say so."""

    def __init__(self, url: str) -> None:
        from tunelathe.store.s3 import S3Storage
        from tunelathe.store.s3_client import S3Client

        S3Storage(url).check()
        self.url = url.rstrip("/")
        self._bucket, _, self._prefix = f"{self.url}/".removeprefix("s3://").partition("/")
        self._client = S3Client(self._bucket)

    def read(self, name: str) -> bytes:
        try:  # without max_concurrency, s3fs first asks for the size
            return bytes(self._call(name, lambda s3, path: s3.cat_file(path, max_concurrency=1)))
        except FileNotFoundError:
            return b""

    def add(self, name: str, lines: bytes) -> None:
        # The client's own limits do not cover sending, so a server that has frozen would be waited for without end.
        seconds = _WRITE_SECONDS + len(lines) / _LEAST_BYTES_PER_SECOND
        self._call(name, lambda s3, path: s3.pipe_file(path, lines, timeout=seconds))

    def stamp(self, name: str) -> Stamp | None:
        return None

    def _call(self, name: str, request: Callable[[Any, str], Any]) -> Any:
        key = self._prefix + name

        def attempt() -> Any:
            return self._client.call(key, lambda s3: request(s3, f"{self._bucket}/{key}"), "quick")

        with contextlib.suppress(TransientError):  # such as a kept connection that the server has closed
            return attempt()
        return attempt()


Place = _Folder | _Bucket
