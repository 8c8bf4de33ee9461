"""Files under their SHA-256, and folders as lists of them. Whatever is read is checked against its name first."""

import contextlib
import json
import math
import shutil
import time
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path, PurePosixPath
from typing import TypedDict

from tunelathe.errors import DamagedStoreError, DroppedError, InputError
from tunelathe.files import canonical_json, file_sha256, files_under, link_or_copy, replacing, sha256
from tunelathe.store.scratch import scratch_folder
from tunelathe.store.storage import LocalStorage, Storage

DAMAGED = "damaged"
DROPPED = "dropped"
"""Has an empty file for each blob that was removed on purpose while a record names it, which is no damage."""

# Smaller files are the ones that get edited, and an edit through a hard link would damage the blob.
_LINK_FROM_BYTES = 32 * 2**20
_FILES_AT_ONCE = 3
_TRUSTED_SECONDS = 3600


class Entry(TypedDict):
    sha256: str
    size: int


def blob_name(digest: str) -> str:
    return f"blobs/{digest[:2]}/{digest}"


class Blobs:
    def __init__(self, storage: Storage, cache: Path) -> None:
        self._storage = storage
        self._remote = not isinstance(storage, LocalStorage)
        self._local = storage if isinstance(storage, LocalStorage) else LocalStorage(cache)
        self._hashed: dict[tuple[object, ...], float] = {}
        """When each blob was last found whole, by its digest and its file's state then."""

    def put_folder(self, folder: Path) -> str:
        """Store a folder that nobody will write to again, and return its digest."""
        return self.put_files(files_under(folder), {})

    def put_files(self, files: Mapping[str, Path], stored: Mapping[str, Entry]) -> str:
        """Store a folder that has these new files beside some that are stored already, and return its digest."""
        with ThreadPoolExecutor(_FILES_AT_ONCE) as pool:
            entries = list(pool.map(self._put_file, files.values()))
        listing = canonical_json({"files": {**stored, **dict(zip(files, entries, strict=True))}})
        self._storage.write(blob_name(sha256(listing)), listing)
        return sha256(listing)

    def listing(self, digest: str) -> dict[str, Entry]:
        content = self._storage.read(blob_name(digest))
        if content is None or sha256(content) != digest:
            raise self._damage(digest, "a folder's listing", missing=content is None)
        files: dict[str, Entry] = json.loads(content)["files"]
        for name in files:
            if PurePosixPath(name).is_absolute() or ".." in PurePosixPath(name).parts:
                raise DamagedStoreError(f"The folder {digest} in {self._storage.url} names a file outside itself.")
        return files

    def get_folder(self, digest: str, target: Path, *, editable: bool = False) -> Path:
        """Put a stored folder's files in `target`. Unless `editable`, large ones are read-only links to the blobs."""

        def place(item: tuple[str, Entry]) -> None:
            name, entry = item
            blob = self.verified(entry["sha256"], name)
            (target / name).parent.mkdir(parents=True, exist_ok=True)
            if editable or entry["size"] < _LINK_FROM_BYTES:
                shutil.copyfile(blob, target / name)
            else:
                link_or_copy(blob, target / name)

        target.mkdir(parents=True, exist_ok=True)
        with ThreadPoolExecutor(_FILES_AT_ONCE) as pool:
            list(pool.map(place, self.listing(digest).items()))
        return target

    def is_local(self, digest: str) -> bool:
        """Whether getting this folder would download nothing."""
        return all(self._local.exists(blob_name(entry["sha256"])) for entry in self.listing(digest).values())

    def read_file(self, digest: str, name: str) -> bytes:
        """One small file of a stored folder."""
        return self.verified(self.listing(digest)[name]["sha256"], name).read_bytes()

    def has_lost(self, folders: Iterable[str]) -> bool:
        """Whether a blob of these folders has been found damaged, and has not been made again since."""
        flagged = set(self._storage.names(f"{DAMAGED}/blobs"))
        try:
            for digest in folders if flagged else ():
                suspects = flagged & {entry["sha256"] for entry in self.listing(digest).values()}
                if not all(self._storage.exists(blob_name(suspect)) for suspect in suspects):
                    return True
        except DamagedStoreError:
            return True
        return False

    def set_aside(self, digest: str) -> None:
        """Move a damaged blob away, so that a good copy can take its place and its steps no longer count as done."""
        try:
            self._storage.move(blob_name(digest), f"{DAMAGED}/blobs/{digest}")
        except FileNotFoundError:
            self._storage.create(f"{DAMAGED}/blobs/{digest}", b"")

    def stored_sha256(self, digest: str) -> str:
        """Hash the store's own copy, whatever the cache has."""
        if not self._remote:
            return file_sha256(self._local.root / blob_name(digest))
        with scratch_folder() as scratch:
            self._storage.download(blob_name(digest), scratch / digest)
            return file_sha256(scratch / digest)

    def restore_from_cache(self, digest: str) -> bool:
        path = self._local.root / blob_name(digest)
        if whole := self._remote and path.exists() and file_sha256(path) == digest:
            self._storage.upload(path, blob_name(digest))
        return whole

    def _put_file(self, path: Path) -> Entry:
        state, digest = _state(path), file_sha256(path)
        name = blob_name(digest)
        self._hashed[digest, *state] = time.monotonic()
        path.chmod(0o444)
        self._local.upload(path, name)  # always: a link is free, and it mends a damaged copy
        if self._remote and not self._storage.exists(name):
            self._storage.upload(path, name)
        return {"sha256": digest, "size": path.stat().st_size}

    def _is_whole(self, path: Path, digest: str) -> bool:
        """Most of a run's steps read the same weights, so a large file that is unchanged is hashed once an hour."""
        seen = (digest, *_state(path))
        if (
            path.stat().st_size >= _LINK_FROM_BYTES
            and time.monotonic() - self._hashed.get(seen, -math.inf) < _TRUSTED_SECONDS
        ):
            return True
        if is_whole := file_sha256(path) == digest:
            self._hashed[seen] = time.monotonic()
        return is_whole

    def verified(self, digest: str, file_name: str) -> Path:
        """Where a blob can be read on this machine."""
        path = self._local.root / blob_name(digest)
        if path.exists() and self._is_whole(path, digest):
            return path
        if not self._remote:
            raise self._damage(digest, file_name, missing=not path.exists())
        with replacing(path) as partial:
            for _ in range(2):  # once may be the network's fault
                try:
                    self._storage.download(blob_name(digest), partial)
                except FileNotFoundError:
                    raise self._damage(digest, file_name, missing=True) from None
                if file_sha256(partial) == digest:
                    break
            else:
                raise self._damage(digest, file_name, missing=False)
            partial.chmod(0o444)
        return path

    def _damage(self, digest: str, what: str, *, missing: bool) -> DamagedStoreError:
        if missing and self._storage.exists(f"{DROPPED}/{digest}"):
            return DroppedError(
                f"Files that this needs were dropped from {self._storage.url} by `gc`, `remove` or `forget`. "
                "Run their recipe to make them again."
            )
        with contextlib.suppress(InputError, PermissionError):  # a reader may not be allowed to write
            self.set_aside(digest)
        fault = "is missing" if missing else "does not match its SHA-256"
        return DamagedStoreError(
            f"{self._storage.url}/{blob_name(digest)} ({what}) {fault}. "
            "Run its recipe to make it again; `tunelathe verify` checks the rest."
        )


def _state(path: Path) -> tuple[int, ...]:
    found = path.stat()
    return found.st_dev, found.st_ino, found.st_size, found.st_mtime_ns
