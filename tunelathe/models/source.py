"""A model's files where they lie, on disk, on S3, on the Hub or in the store, read in parts and never all fetched."""

import functools
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from tunelathe.errors import InputError, suggestion
from tunelathe.models import hub
from tunelathe.models.folder import ADAPTER_FILES
from tunelathe.recipe.engines import Gguf
from tunelathe.store.blobs import blob_name
from tunelathe.store.registry import find_version, is_reference
from tunelathe.store.sources import open_bucket, pin_files
from tunelathe.store.storage import LocalStorage
from tunelathe.store.store import Store
from tunelathe.work.kinds import FetchModel, HubCommit

_LARGEST_WHOLE_BYTES = 128 * 2**20


@dataclass(frozen=True)
class ModelFile:
    name: str
    size: Callable[[], int]
    read_range: Callable[[int, int], bytes]
    """From a start, up to a length."""
    path: Callable[[], Path | None] = lambda: None
    """Where it is on this machine. A small Hub file is downloaded for this, into the Hub's cache."""

    def read(self) -> bytes:
        """Read a whole small file, such as settings or a tokenizer."""
        path = self.path()
        size = path.stat().st_size if path else self.size()
        if size > _LARGEST_WHOLE_BYTES:
            raise InputError(f"{self.name} has {size:,} bytes, too many for what it should be. Download it again.")
        return path.read_bytes() if path else self.read_range(0, size) if size else b""

    def copy_to(self, target: Path) -> None:
        target.parent.mkdir(exist_ok=True)
        if path := self.path():
            shutil.copyfile(path, target)
        else:
            target.write_bytes(self.read())


ModelFiles = dict[str, ModelFile]


def pinned_files(pin: FetchModel, store: Store | None) -> ModelFiles:
    """A pinned model's files. Of an adapter's, only those of its tokenizer are among them."""
    if pin.adapter:
        own = {name: file for name, file in pinned_files(pin.adapter, store).items() if name not in ADAPTER_FILES}
        return pinned_files(pin.model_copy(update={"adapter": None}), store) | own
    if pin.stored:
        assert store is not None
        return stored_files(store, pin.stored)
    if pin.hub:
        return hub_files(pin.hub)
    return {name: _located(name, file.location, file.size) for name, file in pin.files.items()}


def named_files(name: str, revision: str | None, store: Callable[[], Store], notices: list[str]) -> ModelFiles:
    """Find a model's files by any name that a person might give, a single file on the Hub included."""
    path = Path(name).expanduser()
    if is_reference(name.partition("/")[0]) and not path.exists():
        opened, (owner, _, part) = store(), name.partition("/")
        version = find_version(opened, owner)[1]
        is_gguf = isinstance(version.engine_settings, Gguf) and part != "model"
        return stored_files(opened, version.digest if is_gguf else version.folders.get("model", version.digest))
    if "://" in name.removeprefix("hf://"):
        return files_at(name)
    if path.exists() or name.startswith((".", "/", "~")):
        return files_at(str(path))
    parts = name.removeprefix("hf://").split("/", 2)
    repository = "/".join(parts[:2])
    commit, names = hub.pin_commit(repository, revision, "model", notices)
    if parts[2:] and parts[2] not in names:
        raise InputError(f"{repository} has no file {parts[2]}. {suggestion(parts[2], names)}")
    return hub_files(HubCommit(repository=repository, commit=commit, files=parts[2:] or names))


def files_at(location: str) -> ModelFiles:
    """A file, or those directly in a folder. Unlike pinning, this hashes nothing."""
    path = Path(location)
    if "://" in location or not path.exists():
        pinned = pin_files(location, lambda names: [name for name in names if "/" not in name])
        return {name: _located(name, file.location, file.size) for name, file in pinned.items()}
    paths = sorted(path.iterdir()) if path.is_dir() else [path]
    return {each.name: _located(each.name, str(each), each.stat().st_size) for each in paths if each.is_file()}


def stored_files(store: Store, digest: str) -> ModelFiles:
    def file(name: str, blob: str, size: int) -> ModelFile:
        def read_range(start: int, length: int) -> bytes:
            if (start, length) == (0, size):
                return store.blobs.read_file(digest, name)
            return store.storage.read_range(blob_name(blob), start, length)

        return ModelFile(name, lambda: size, read_range)

    return {name: file(name, entry["sha256"], entry["size"]) for name, entry in store.blobs.listing(digest).items()}


def hub_files(pin: HubCommit) -> ModelFiles:
    def file(name: str) -> ModelFile:
        if cached := hub.cached(pin, name):
            return _located(name, str(cached), cached.stat().st_size)
        size = functools.cache(lambda: hub.size_of(pin, name))
        is_large = name.endswith((".safetensors", ".bin", ".gguf"))
        read_range = functools.partial(hub.read_range, pin, name)
        return ModelFile(name, size, read_range, lambda: None if is_large else hub.download(pin, name))

    return {name: file(name) for name in pin.files}


def _located(name: str, location: str, size: int) -> ModelFile:
    if location.startswith("s3://"):
        bucket = functools.cache(lambda: open_bucket(location))
        return ModelFile(name, lambda: size, lambda start, length: bucket()[0].read_range(bucket()[1], start, length))
    path = Path(location)
    return ModelFile(
        name, lambda: size, functools.partial(LocalStorage(path.parent).read_range, path.name), lambda: path
    )
