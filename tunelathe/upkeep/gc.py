"""Finds what nothing needs, in a store and on this machine, and removes it."""

import contextlib
import functools
import re
import time
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from pathlib import Path

from tunelathe.environment import home
from tunelathe.errors import DamagedStoreError, TunelatheError
from tunelathe.files import files_under, remove_path, size_of
from tunelathe.pipeline.deployed import Deployed, InUse
from tunelathe.pipeline.handover import StoredRequest
from tunelathe.pipeline.records import EVALUATIONS, RunRecord, run_file, run_ids
from tunelathe.store import registry
from tunelathe.store.answers import ANSWERS
from tunelathe.store.blobs import DAMAGED, blob_name
from tunelathe.store.leases import apart_from_writers, live_holders
from tunelathe.store.storage import Stat
from tunelathe.store.store import Manifest, Store, manifest_file
from tunelathe.working_folders import abandoned_in

_UPLOAD = re.compile(r"/uploads/([0-9a-f]{64})")


@dataclass
class Roots:
    """What the registry, deployments, kept runs and running steps still need."""

    as_of: float
    leases: set[str] = field(default_factory=set)
    runs: set[str] = field(default_factory=set)
    open_runs: set[str] = field(default_factory=set)
    """Those that have not ended, whose steps may still be waiting on pools."""
    keys: set[str] = field(default_factory=set)
    unfinished_keys: set[str] = field(default_factory=set)
    running_keys: set[str] = field(default_factory=set)
    blobs: set[str] = field(default_factory=set)
    deployed: set[str] = field(default_factory=set)
    uploads: set[str] = field(default_factory=set)


def roots_of(store: Store, keep: int, days: float) -> Roots:
    """Find what is still needed. A record that cannot be read raises: what it names is unknown, not unneeded."""
    as_of, holders = time.time(), live_holders(store)
    roots = Roots(
        as_of, leases=set(holders), running_keys={name.split(".")[1] for name in holders if name.startswith("step.")}
    )
    versions = [v for name in registry.model_names(store) for v in registry.read_log(store, name).versions.values()]
    pinned = {name.removeprefix("run.") for name in holders} | {version.run for version in versions}
    folders = {digest for holder in holders.values() for digest in holder.folders}
    for record in _kept_runs(store, pinned, keep, days):
        roots.runs.add(record.run)
        roots.open_runs |= {record.run} if record.finished is None else set()
        roots.keys |= {*record.begun.values(), *(step.key for step in record.steps)}
        roots.uploads |= set(_UPLOAD.findall(record.model_dump_json(include={"pins"})))
        folders |= {digest for step in record.steps for digest in step.outputs.values()}
    roots.keys |= roots.running_keys
    manifests = store.read_all(Manifest, map(manifest_file, roots.keys))
    roots.unfinished_keys = {key for key in roots.keys if manifest_file(key) not in manifests} | roots.running_keys
    folders |= {digest for manifest in manifests.values() for digest in manifest.outputs.values()}
    registered = {digest for version in versions for digest in version.folders.values()}
    known_lost = set(store.storage.names(f"{DAMAGED}/blobs")) - registered
    for digest in folders | registered:
        roots.blobs.add(digest)
        try:
            roots.blobs |= {entry["sha256"] for entry in store.blobs.listing(digest).values()}
        except DamagedStoreError:
            if digest not in known_lost:
                raise
    for in_use in store.read_all(InUse, store.storage.walk("deployments")).values():
        roots.deployed |= set(in_use.digests)
    for deployed in store.read_all(Deployed, (f"deployed/{digest}.json" for digest in roots.deployed)).values():
        roots.uploads |= set(_UPLOAD.findall(deployed.model_dump_json()))
    return roots


def _kept_runs(store: Store, pinned: set[str | None], keep: int, days: float) -> list[RunRecord]:
    since, kept = datetime.now(UTC) - timedelta(days=min(days, 36500)), []
    seen: Counter[tuple[str, bool]] = Counter()
    names = [*map(run_file, run_ids(store)), *reversed(store.storage.walk(EVALUATIONS))]
    for record in store.read_all(RunRecord, names).values():
        seen[kind := (record.name, record.rejected)] += 1  # so that rejected runs never push real ones out
        if record.run in pinned or seen[kind] <= keep or datetime.fromisoformat(record.started) > since:
            kept.append(record)
    return kept


# In the order of removal: whatever names a thing goes before it, so a kill half-way leaves a whole store.
_KINDS = {
    "runs": "runs",
    EVALUATIONS: "evaluations",
    "reports": "reports",
    "requests": "requests to pools",
    "steps": "steps",
    "logs": "logs of steps",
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
        # Listed before the roots are, so that nothing written meanwhile is a candidate.
        files = {folder: store.storage.walk(folder) for folder in _KINDS}
        roots = roots_of(store, keep, days)
        garbage = [*_in_store(store, files, roots), *_abandoned_uploads(store, roots)]
        garbage += _on_this_machine(roots, set(files["blobs"]), whole_cache)
        for item in garbage if marker else ():
            if marker and not marker.is_safely_held:
                raise TunelatheError(f"gc could not keep its hold on {store.url}, and stopped. Run it again.")
            item.remove()
    return garbage


def _in_store(store: Store, files: dict[str, dict[str, Stat]], roots: Roots) -> Iterator[Garbage]:
    waiting = store.read_all(StoredRequest, files["requests"]) if roots.open_runs else {}
    wanted = {
        "runs": roots.runs,
        EVALUATIONS: roots.runs,
        "reports": roots.runs,
        "requests": {Path(name).stem for name, request in waiting.items() if request.run in roots.open_runs},
        "steps": roots.keys,
        "logs": roots.keys,
        "blobs": roots.blobs,
        "checkpoints": roots.unfinished_keys,
        "deployed": roots.deployed,
        "uploads": roots.uploads,
        "leases": roots.leases,
        DAMAGED: {digest for digest in roots.blobs if blob_name(digest) not in files["blobs"]},
    }
    for folder, kind in _KINDS.items():
        for name, stat in files[folder].items():
            parts = name.split("/")
            subject = parts[1] if folder in ("checkpoints", "uploads") else parts[-1]
            if re.sub(r"\.(json|html|txt)$", "", subject) not in wanted[folder]:
                yield Garbage(kind, name, stat.size, functools.partial(store.storage.delete, name))


def _abandoned_uploads(store: Store, roots: Roots) -> Iterator[Garbage]:
    """Find uploads that nobody will finish.

    Blobs are written only by those whom gc waits for, and checkpoints only by running steps.
    """
    for upload in store.storage.unfinished():
        folder, _, rest = upload.name.partition("/")
        is_old = time.time() - upload.stat.modified > _SMALL_WRITE_SECONDS
        if folder == "checkpoints":
            is_abandoned = rest.partition("/")[0] not in roots.running_keys and upload.stat.modified < roots.as_of
        else:
            is_abandoned = folder in ("blobs", "uploads") or (
                is_old and folder in (*_KINDS, ANSWERS, "recipes", "registry")
            )
        if is_abandoned:
            yield Garbage("abandoned uploads", upload.name, upload.stat.size, upload.discard)


def _on_this_machine(roots: Roots, stored: set[str], whole_cache: bool) -> Iterator[Garbage]:
    """Find garbage in TUNELATHE_HOME.

    The cache serves every store, so while any step is at work here only this store's own garbage leaves it.
    """
    scratch = home() / "scratch"
    abandoned = abandoned_in(scratch)
    is_idle = set(abandoned) >= set(scratch.glob("*"))
    found = dict.fromkeys(abandoned, "abandoned working folders")
    for name, path in files_under(home() / "cache").items():
        if name.startswith("blobs/") and path.name not in roots.blobs:
            found |= {path: "cached files"} if is_idle or name in stored else {}
        elif whole_cache and is_idle and not name.startswith("pins/"):
            found[path] = "cached files"
    kept = {digest[:8] for digest in roots.blobs}
    for path in (home() / "engines").glob("[!.]*"):
        ending = path.name.rpartition("-")[2]
        if ending not in kept and any(name.rpartition("/")[2].startswith(ending) for name in stored):
            found[path] = "engine folders"
    for path, kind in found.items():
        with contextlib.suppress(FileNotFoundError):
            yield Garbage(kind, str(path), size_of(path), functools.partial(remove_path, path))
