"""Opens a store, and keeps its manifests: a step is done exactly when its manifest exists."""

import json
import os
from pathlib import Path
from typing import Any, TypeVar

import pydantic
from pydantic import BaseModel

from tunelathe.environment import home
from tunelathe.errors import InputError
from tunelathe.site.model import Site, load_site
from tunelathe.store.backend import Backend, LocalBackend
from tunelathe.store.blobs import Blobs, DamagedStoreError

FORMAT = 1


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


R = TypeVar("R", bound=Record)


class Store:
    def __init__(self, backend: Backend) -> None:
        self.backend = backend
        self.url = backend.url
        self.blobs = Blobs(backend, home() / "cache")

    def read(self, kind: type[R], name: str) -> R | None:
        content = self.backend.read(name)
        if content is None:
            return None
        try:
            values = json.loads(content)
            if values["format"] > FORMAT:
                raise InputError(
                    f"{self.url}/{name} has store format {values['format']}, and this release reads up to {FORMAT}. "
                    "Upgrade tunelathe."
                )
            return kind.model_validate(values)
        except (ValueError, KeyError, TypeError, pydantic.ValidationError) as error:
            raise DamagedStoreError(
                f"{self.url}/{name} is damaged. Delete it; a run makes again what it needs."
            ) from error

    def write(self, name: str, record: Record) -> None:
        self.backend.write(name, record.model_dump_json(indent=1).encode())

    def create(self, name: str, record: R) -> R:
        """Write `record` unless one is there, and return the one that is: whoever loses a race adopts the winner's."""
        if self.backend.create(name, record.model_dump_json(indent=1).encode()):
            return record
        return self.read(type(record), name) or self.create(name, record)

    def manifest(self, key: str) -> Manifest | None:
        return self.read(Manifest, f"steps/{key}.json")

    def commit(self, manifest: Manifest, *, replace: bool = False) -> Manifest:
        """Call only once all the outputs are stored."""
        name = f"steps/{manifest.key}.json"
        if replace:
            self.write(name, manifest)
            return manifest
        return self.create(name, manifest)


def open_store(url: str | os.PathLike[str] | None = None, site: Site | None = None) -> Store:
    """The store at `url`, else TUNELATHE_STORE, else the site's, else under TUNELATHE_HOME. Opening writes nothing."""
    location = os.fspath(url or os.environ.get("TUNELATHE_STORE") or (site or load_site()).store or home() / "store")
    backend: Backend
    if location.startswith("s3://"):
        from tunelathe.store.s3 import S3Backend

        backend = S3Backend(location)
    elif "://" in location:
        raise InputError(f"The store {location} is neither a folder nor an s3://BUCKET/PREFIX address.")
    else:
        backend = LocalBackend(Path(location).expanduser().absolute())
    backend.check()
    return Store(backend)
