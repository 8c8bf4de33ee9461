"""Opens an export wherever it is: in a folder, in an archive, or on S3."""

import contextlib
import os
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from tunelathe.destinations import local_path
from tunelathe.download.archives import Budget, is_bundle, unpack
from tunelathe.errors import InputError
from tunelathe.pipeline.records import LATEST
from tunelathe.registry.export_format import EDITABLE, MANIFEST, MEASURED, Manifest, read_manifest
from tunelathe.registry.reference import ResolvedReference, resolve
from tunelathe.site.model import Site
from tunelathe.store.registry import is_reference
from tunelathe.store.scratch import scratch_folder
from tunelathe.store.sources import fetch_files, pin_files
from tunelathe.store.storage import LocalStorage
from tunelathe.store.store import Store, open_store
from tunelathe.store.version import Version
from tunelathe.work.base import Context

_Place = str | os.PathLike[str]
_ENGINE_FILES = ("model.onnx", "model.gguf", "rank0.engine")


@dataclass(frozen=True)
class Export:
    """An export on this machine that has been found whole."""

    folder: Path
    manifest: Manifest

    @property
    def resolved(self) -> ResolvedReference:
        manifest = self.manifest
        return ResolvedReference(manifest.reference, manifest.version, manifest.name, self.folder, manifest.exported_as)

    def stored_in(self, store: Store, source: str) -> Version:
        """Copy it into a store, as a version that no name has yet. Call inside `apart_from_gc`."""
        names = [*self.manifest.files, MANIFEST, *(name for name in EDITABLE if (self.folder / name).is_file())]
        with scratch_folder() as copy:  # since storing would link the user's files, and make them read-only
            for name in names:
                (copy / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(self.folder / name, copy / name)
            whole = store.blobs.put_folder(copy)
            measured = store.blobs.put_folder(copy / MEASURED)
        version = self.manifest.version
        folders = {"engine" if version.engine else "model": whole, "tokenizer": measured, "constraint": measured}
        return version.model_copy(update={"source": source, "folders": folders})


def is_place(reference: str) -> bool:
    """Whether a REF is meant as files. A bare name is, if it is an archive's, or a folder's that holds a model."""
    if "://" in reference or reference.startswith(("/", ".", "~")) or is_bundle(reference):
        return True
    owner = reference.partition("/")[0]
    if is_reference(owner) or owner.partition(":")[0] == LATEST or not Path(reference).is_dir():
        return False
    top = _top_folder(Path(reference))
    return any((top / name).exists() for name in (MANIFEST, "config.json", *_ENGINE_FILES))


@contextlib.contextmanager
def export_at(place: str) -> Iterator[Export | None]:
    """The export that a place holds, until the block ends. None if it holds something else, or is no place."""
    if not is_place(place) or ("://" in place and not place.startswith("s3://")):
        yield None
        return
    with scratch_folder() as scratch:
        folder = _top_folder(_on_this_machine(place, scratch))
        if (folder / MANIFEST).is_file():
            yield Export(folder, read_manifest(folder, place))
        elif any((folder / name).exists() for name in _ENGINE_FILES) and not (folder / "config.json").exists():
            raise InputError(
                f"{place} has an engine, but no {MANIFEST}. It was lost, or release 0.1.0 wrote this export. "
                "Make it again from its store, with `tunelathe export`. `tunelathe import` also takes a .gguf file."
            )
        else:
            yield None


@contextlib.contextmanager
def required_export(place: str) -> Iterator[Export]:
    with export_at(place) as export:
        if export is None and "://" not in place and not local_path(place).exists():
            raise InputError(f"{place} does not exist. Check the name.")
        if export is None:
            raise InputError(
                f"{place} is no export: it has no {MANIFEST}. Name what `tunelathe export` wrote, as a folder, "
                "an archive or an s3:// address. For another model, use `tunelathe import` first."
            )
        yield export


@contextlib.contextmanager
def store_or_export(reference: _Place, store: _Place | None, site: Site) -> Iterator[tuple[Store, Export | None]]:
    """Open where a REF is kept. An export comes with an empty store, so that the user's is never touched."""
    if isinstance(reference, str) and not is_place(reference):
        yield open_store(store, site), None
        return
    place = reference if isinstance(reference, str) else str(local_path(reference))
    with required_export(place) as export, scratch_folder() as empty:
        yield Store(LocalStorage(empty)), export


@contextlib.contextmanager
def found(reference: _Place, store: _Place | None, site: Site) -> Iterator[tuple[Store, ResolvedReference]]:
    """What any REF names, with the store to load it from."""
    with store_or_export(reference, store, site) as (opened, export):
        yield opened, export.resolved if export else resolve(opened, str(reference))


def _on_this_machine(place: str, scratch: Path) -> Path:
    """A place's files, downloaded and unpacked as needed. A local folder is used where it is."""
    if place.startswith("s3://"):
        files = pin_files(place, lambda names: names if MANIFEST in names else [])
        path = scratch / "downloaded"
        if MANIFEST in files or is_bundle(place):
            fetch_files(files, path, Context(scratch))
        path = path / place.rpartition("/")[2] if is_bundle(place) else path
    else:
        path = local_path(place)
    if not (is_bundle(path.name) and path.is_file()):
        return path
    unpack(path, scratch / "unpacked", Budget(place, path.stat().st_size))
    return scratch / "unpacked"


def _top_folder(folder: Path) -> Path:
    """Go down through the folders that only wrap another, past what macOS adds to an archive."""
    entries = [each for each in folder.glob("[!.]*") if each.name != "__MACOSX"]
    return _top_folder(entries[0]) if len(entries) == 1 and entries[0].is_dir() else folder
