"""Finds what nothing needs, in a store and on this machine, and removes it."""

import contextlib
import functools
import shutil
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from tunelathe.environment import home
from tunelathe.errors import TunelatheError
from tunelathe.files import files_under, size_of
from tunelathe.pipeline.handover import StoredRequest
from tunelathe.pipeline.needs import Needs, needs_of
from tunelathe.store.backend import Stat
from tunelathe.store.blobs import DAMAGED, blob_name
from tunelathe.store.leases import apart_from_writers
from tunelathe.store.scratch import abandoned_folders
from tunelathe.store.store import Store

# In the order of removal: whatever names a thing goes before it, so a kill half-way leaves a whole store.
_KINDS = {
    "runs": "runs",
    "reports": "reports",
    "requests": "requests to pools",
    "steps": "steps",
    "blobs": "blobs",
    "checkpoints": "checkpoints",
    "deployed": "old deployments",
    "uploads": "deployed files",
    "leases": "expired leases",
    DAMAGED: "damaged files",
}
_SMALL_WRITE_SECONDS = 3600


@dataclass(frozen=True)
class Garbage:
    kind: str
    name: str
    bytes: int
    remove: Callable[[], None]


def collect(store: Store, keep: int, days: float, *, whole_cache: bool, remove: bool) -> list[Garbage]:
    with apart_from_writers(store) if remove else contextlib.nullcontext() as marker:
        # Listed before the needs are, so that nothing written meanwhile is a candidate.
        files = {folder: store.backend.walk(folder) for folder in _KINDS}
        needs = needs_of(store, keep, days)
        garbage = [*_in_store(store, files, needs), *_abandoned_uploads(store, needs)]
        garbage += _on_this_machine(needs, set(files["blobs"]), whole_cache)
        for item in garbage if marker else ():
            if marker and not marker.is_safely_held:
                raise TunelatheError(f"gc could not keep its hold on {store.url}, and stopped. Run it again.")
            item.remove()
    return garbage


def _in_store(store: Store, files: dict[str, dict[str, Stat]], needs: Needs) -> Iterator[Garbage]:
    waiting = store.read_all(StoredRequest, files["requests"]) if needs.open_runs else {}
    wanted = {
        "runs": needs.runs,
        "reports": needs.runs,
        "requests": {Path(name).stem for name, request in waiting.items() if request.run in needs.open_runs},
        "steps": needs.keys,
        "blobs": needs.blobs,
        "checkpoints": needs.unfinished_keys,
        "deployed": needs.deployed,
        "uploads": needs.uploads,
        "leases": needs.leases,
        DAMAGED: {digest for digest in needs.blobs if blob_name(digest) not in files["blobs"]},
    }
    for folder, kind in _KINDS.items():
        for name, stat in files[folder].items():
            parts = name.split("/")
            subject = parts[1] if folder in ("checkpoints", "uploads") else parts[-1]
            if subject.removesuffix(".json").removesuffix(".html") not in wanted[folder]:
                yield Garbage(kind, name, stat.size, functools.partial(store.backend.delete, name))


def _abandoned_uploads(store: Store, needs: Needs) -> Iterator[Garbage]:
    """Blobs are written only by those whom gc waits for, and checkpoints only by running steps."""
    for upload in store.backend.unfinished():
        folder, _, rest = upload.name.partition("/")
        is_old = time.time() - upload.stat.modified > _SMALL_WRITE_SECONDS
        if folder == "checkpoints":
            is_abandoned = rest.partition("/")[0] not in needs.running_keys and upload.stat.modified < needs.as_of
        else:
            is_abandoned = folder in ("blobs", "uploads") or (is_old and folder in (*_KINDS, "recipes", "registry"))
        if is_abandoned:
            yield Garbage("abandoned uploads", upload.name, upload.stat.size, upload.discard)


def _on_this_machine(needs: Needs, stored: set[str], whole_cache: bool) -> Iterator[Garbage]:
    """The cache serves every store, so while any step is at work here only this store's own garbage leaves it."""
    abandoned, cache = abandoned_folders(), home() / "cache"
    is_idle = set(abandoned) >= set((home() / "scratch").glob("*"))
    found = dict.fromkeys(abandoned, "abandoned working folders")
    for name, path in files_under(cache).items():
        if name.startswith("blobs/") and path.name not in needs.blobs:
            found |= {path: "cached files"} if is_idle or name in stored else {}
        elif whole_cache and is_idle and not name.startswith("pins/"):
            found[path] = "cached files"
    kept = {digest[:8] for digest in needs.blobs}
    for path in (home() / "engines").glob("[!.]*"):
        ending = path.name.rpartition("-")[2]
        if ending not in kept and any(name.rpartition("/")[2].startswith(ending) for name in stored):
            found[path] = "engine folders"
    for path, kind in found.items():
        with contextlib.suppress(FileNotFoundError):
            yield Garbage(kind, str(path), size_of(path), functools.partial(_remove, path))


def _remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path, ignore_errors=True)
    else:
        path.unlink(missing_ok=True)
