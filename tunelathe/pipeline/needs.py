"""Works out what in a store is still needed: by the registry, deployments, kept runs and running steps."""

import re
import time
from collections import Counter
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta

from tunelathe.errors import DamagedStoreError
from tunelathe.pipeline.deployed import Deployed, InUse
from tunelathe.pipeline.records import RunRecord, run_file, run_ids
from tunelathe.store import registry
from tunelathe.store.blobs import DAMAGED
from tunelathe.store.leases import live_holders
from tunelathe.store.store import Manifest, Store, manifest_file

_UPLOAD = re.compile(r"/uploads/([0-9a-f]{64})")


@dataclass
class Needs:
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


def needs_of(store: Store, keep: int, days: float) -> Needs:
    """A record that cannot be read raises: what it names is unknown, not unneeded."""
    as_of, holders = time.time(), live_holders(store)
    needs = Needs(
        as_of, leases=set(holders), running_keys={name.split(".")[1] for name in holders if name.startswith("step.")}
    )
    versions = [v for name in registry.model_names(store) for v in registry.read_log(store, name).versions.values()]
    pinned = {name.removeprefix("run.") for name in holders} | {version.run for version in versions}
    folders = {digest for holder in holders.values() for digest in holder.folders}
    for record in _kept_runs(store, pinned, keep, days):
        needs.runs.add(record.run)
        needs.open_runs |= {record.run} if record.finished is None else set()
        needs.keys |= {*record.begun.values(), *(step.key for step in record.steps)}
        needs.uploads |= set(_UPLOAD.findall(record.model_dump_json(include={"pins"})))
        folders |= {digest for step in record.steps for digest in step.outputs.values()}
    needs.keys |= needs.running_keys
    manifests = store.read_all(Manifest, map(manifest_file, needs.keys))
    needs.unfinished_keys = {key for key in needs.keys if manifest_file(key) not in manifests} | needs.running_keys
    folders |= {digest for manifest in manifests.values() for digest in manifest.outputs.values()}
    registered = {digest for version in versions for digest in version.folders.values()}
    known_lost = set(store.backend.names(f"{DAMAGED}/blobs")) - registered
    for digest in folders | registered:
        needs.blobs.add(digest)
        try:
            needs.blobs |= {entry["sha256"] for entry in store.blobs.listing(digest).values()}
        except DamagedStoreError:
            if digest not in known_lost:
                raise
    for in_use in store.read_all(InUse, store.backend.walk("deployments")).values():
        needs.deployed |= set(in_use.digests)
    for deployed in store.read_all(Deployed, (f"deployed/{digest}.json" for digest in needs.deployed)).values():
        needs.uploads |= set(_UPLOAD.findall(deployed.model_dump_json()))
    return needs


def _kept_runs(store: Store, pinned: set[str | None], keep: int, days: float) -> list[RunRecord]:
    since, kept = datetime.now(UTC) - timedelta(days=min(days, 36500)), []
    seen: Counter[str] = Counter()
    for record in store.read_all(RunRecord, map(run_file, run_ids(store))).values():
        seen[record.name] += 1
        if record.run in pinned or seen[record.name] <= keep or datetime.fromisoformat(record.started) > since:
            kept.append(record)
    return kept
