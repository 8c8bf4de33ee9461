"""Opens a store, and keeps its manifests: a step is done exactly when its manifest exists."""

import contextlib
import json
import os
import re
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel

from tunelathe.environment import home
from tunelathe.errors import DamagedStoreError, InputError
from tunelathe.files import sha256
from tunelathe.site.model import Site, load_site
from tunelathe.store.blobs import DAMAGED, Blobs
from tunelathe.store.storage import LocalStorage, Storage

FORMAT = 1
_FORMAT_FILE = "tunelathe.json"
_CHECKED = re.compile(rb'\{"check":"(.{64})",(.*)', re.DOTALL)


class Record(BaseModel):
    """A JSON file in the store. Unknown fields are passed over, so adding one needs no new format."""

    format: int = FORMAT


class Manifest(Record):
    key: str
    identity: dict[str, Any]
    """The JSON that was hashed into the key: stage, version, settings and input digests."""
    outputs: dict[str, str]
    metrics: dict[str, Any]
    notices: list[str] = []
    tools: dict[str, str]
    created: str
    seconds: float
    run: str | None = None
    """The run that did the work."""


R = TypeVar("R", bound=Record)


class Store:
    def __init__(self, storage: Storage) -> None:
        self.storage = storage
        self.url = storage.url
        self.blobs = Blobs(storage, home() / "cache")

    def read(self, kind: type[R], name: str) -> R | None:
        content = self.storage.read(name)
        if content is None:
            return None
        try:
            values = json.loads(content)
            if values["format"] > FORMAT:
                raise InputError(
                    f"{self.url}/{name} has store format {values['format']}, and this release reads up to {FORMAT}. "
                    "Upgrade tunelathe."
                )
            if (checked := _CHECKED.fullmatch(content)) and checked[1].decode() != sha256(checked[2]):
                raise ValueError("its checksum differs")
            return kind.model_validate(values)
        except (ValueError, KeyError, TypeError) as error:  # pydantic's is a ValueError
            raise DamagedStoreError(f"{self.url}/{name} is damaged. Run `tunelathe verify --repair`.") from error

    def read_if_whole(self, kind: type[R], name: str) -> R | None:
        """Read a record that the caller can do without, so that a damaged one counts as absent."""
        with contextlib.suppress(DamagedStoreError):
            return self.read(kind, name)
        return None

    def read_all(self, kind: type[R], names: Iterable[str]) -> dict[str, R]:
        """Read the records that exist, by name."""
        with ThreadPoolExecutor(8) as pool:
            return {name: found for name, found in pool.map(lambda n: (n, self.read(kind, n)), names) if found}

    def mark_format(self) -> None:
        """Write the format's number, before any other write. A release that changes the layout raises it."""
        if not self.storage.exists(_FORMAT_FILE):
            self.create(_FORMAT_FILE, Record())

    def set_aside(self, name: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            self.storage.move(name, f"{DAMAGED}/{name}")

    def write(self, name: str, record: Record) -> None:
        self.storage.write(name, _with_checksum(record))

    def create(self, name: str, record: R) -> R:
        """Write `record` unless one is there, and return the one that is: whoever loses a race adopts the winner's."""
        if self.storage.create(name, _with_checksum(record)):
            return record
        return self.read(type(record), name) or self.create(name, record)

    def manifest(self, key: str) -> Manifest | None:
        return self.read(Manifest, manifest_file(key))

    def finished(self, key: str) -> Manifest | None:
        """The step's manifest, unless it or one of its files is known to be damaged."""
        with contextlib.suppress(DamagedStoreError):
            manifest = self.manifest(key)
            if not (manifest and self.blobs.has_lost(manifest.outputs.values())):
                return manifest
        self.set_aside(manifest_file(key))
        return None

    def commit(self, manifest: Manifest, *, replace: bool = False) -> Manifest:
        """Write a step's manifest, which marks it as done. Call only once all its outputs are stored."""
        name = manifest_file(manifest.key)
        if replace:
            self.write(name, manifest)
            return manifest
        return self.create(name, manifest)


def manifest_file(key: str) -> str:
    return f"steps/{key}.json"


def _with_checksum(record: Record) -> bytes:
    """A record as JSON whose first field is the SHA-256 of the bytes after it."""
    rest = record.model_dump_json(indent=1).encode().removeprefix(b"{")
    return b'{"check":"%s",%s' % (sha256(rest).encode(), rest)


def open_storage(location: str) -> Storage:
    if location.startswith("s3://"):
        from tunelathe.store.s3 import S3Storage

        return S3Storage(location)
    if "://" in location:
        raise InputError(f"The store {location} is neither a folder nor an s3://BUCKET/PREFIX address.")
    return LocalStorage(Path(location).expanduser().absolute())


def open_store(url: str | os.PathLike[str] | None = None, site: Site | None = None) -> Store:
    """The store at `url`, else TUNELATHE_STORE, else the site's, else under TUNELATHE_HOME. Opening writes nothing."""
    location = os.fspath(url or os.environ.get("TUNELATHE_STORE") or (site or load_site()).store or home() / "store")
    storage = open_storage(location)
    storage.check()
    store = Store(storage)
    try:
        store.read(Record, _FORMAT_FILE)
    except DamagedStoreError:
        raise DamagedStoreError(
            f"{store.url}/{_FORMAT_FILE} is damaged, so the store's format is unknown. If no newer release of "
            "tunelathe has used the store, delete that file."
        ) from None
    return store
